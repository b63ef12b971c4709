"""Adds this release's bundle and its output. Those of earlier releases are never written again."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import spurdog

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from checkpoints import TINY, write_checkpoint  # noqa: E402

SMALL = TINY | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
MESSAGE = "Does a bundle from an earlier release still open?"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        checkpoint = write_checkpoint(Path(scratch, "checkpoint"), SMALL)
        subprocess.run(
            [sys.executable, "-m", "spurdog", "compile", checkpoint, "-o", bundle, "--target=avx2"],
            check=True,
        )
        with spurdog.LLM(bundle, threads=1) as llm:
            reply = llm.chat(MESSAGE, max_tokens=0, prompt_logprobs=0)
        with tarfile.open(HERE / f"{spurdog.__version__}.tar.xz", "x:xz") as archive:
            for path in sorted(bundle.iterdir()):
                entry = tarfile.TarInfo(path.name)  # Without an owner or a time.
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))
    logprobs = [round(value, 4) for value in reply.prompt_logprobs]
    record = {
        "message": MESSAGE,
        "token_ids": reply.prompt_token_ids,
        "logprobs": logprobs,
        "kernels": "avx2",
    }
    (HERE / f"{spurdog.__version__}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
