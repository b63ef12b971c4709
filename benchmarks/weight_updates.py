"""How long `update_weights` takes, from a folder and from arrays, and whether the bits are a fresh load's."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
import psutil
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

import spurdog


def bits(llm):
    result = llm.generate("The spurdog is a small shark that", max_tokens=16, seed=0, ignore_eos=True)
    return result.token_ids, result.logprobs, result.system_fingerprint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="bf16")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    old = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors"]))
    arrays = {
        name: (each * 1.01).astype(each.dtype) for name, each in load_file(old / "model.safetensors").items()
    }
    with tempfile.TemporaryDirectory() as new, spurdog.LLM(arguments.model, weights=arguments.weights) as llm:
        for path in old.glob("*.json"):
            shutil.copy(path, new)
        save_file(arrays, Path(new, "model.safetensors"))
        floats = {name: each.astype(np.float32) for name, each in arrays.items()}
        found = [bits(llm)]
        for name, source in {"a folder": new, "its own arrays": arrays, "float32 arrays": floats}.items():
            seconds = []
            for _ in range(arguments.repeats):
                time.sleep(3)  # As a trainer would. A hypervisor may take freed pages back meanwhile.
                start = time.perf_counter()
                llm.update_weights(source)
                seconds.append(time.perf_counter() - start)
                found.append(bits(llm))
            memory = psutil.Process().memory_info().rss / 2**20
            times = (
                f"median {statistics.median(seconds):.2f} s, of {', '.join(map('{:.2f}'.format, seconds))}"
            )
            print(f"From {name}: {times}, {memory:,.0f} MiB resident")
        with spurdog.LLM(new, weights=arguments.weights) as fresh:
            expected = bits(fresh)
    same = found[0] != expected and all(each == expected for each in found[1:])
    print(f"The bits are {'those' if same else 'NOT those'} of a fresh load.")


if __name__ == "__main__":
    main()
