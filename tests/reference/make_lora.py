"""Writes lora.npz, what PEFT computes in fp32, and adapters.tar.xz, what llama.cpp's converter makes.

python tests/reference/make_lora.py PATH/TO/llama.cpp    # needs torch, transformers and peft
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from adapters import CASES, IN_GGUFS, write_adapter, write_base  # noqa: E402

tokens, out = torch.tensor(np.load(HERE / "logits.npz")["tokens"][None, :20].astype(np.int64)), {}
with tempfile.TemporaryDirectory() as scratch, tarfile.open(HERE / "adapters.tar.xz", "w:xz") as archive:
    for number, (name, (_, config)) in enumerate(CASES.items()):
        base = write_base(Path(scratch, str(number)), name)
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
        adapted = PeftModel.from_pretrained(model, write_adapter(base / "adapter", base, config))
        with torch.no_grad():
            out[name] = adapted(tokens).logits[0, -1].log_softmax(-1).numpy()
        if name in IN_GGUFS:
            fields = json.loads((base / "config.json").read_text()) | {"architectures": [IN_GGUFS[name]]}
            fields["mtp_num_hidden_layers"] = 1  # The converter insists on it for Qwen3.5.
            (base / "config.json").write_text(json.dumps(fields))
            adapted.save_pretrained(base / "saved")
            converter, path = Path(sys.argv[1], "convert_lora_to_gguf.py"), base / "adapter.gguf"
            options = ["--base", base, "--outtype", "f16", "--outfile", path, base / "saved"]
            subprocess.run([sys.executable, converter, *options], check=True, stdout=subprocess.DEVNULL)
            archive.add(
                path,
                f"{name}.gguf",
                filter=lambda info: info.replace(mtime=0, uname="", gname="", deep=False),
            )
np.savez_compressed(HERE / "lora.npz", **out)
