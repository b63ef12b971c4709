"""Measures what LoRA adapters cost, beside the same model started without any, taking them in turn.

    python benchmarks/lora.py HuggingFaceTB/SmolLM2-135M-Instruct

The adapters are random, and change all seven linear layers of a Llama-like model's every block.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from serving import in_turn

import spurdog
from spurdog.bench.load import Load, table
from spurdog.models.common.decoder import LLAMA_TENSORS

LOADS = {
    "clients": ("16 clients, 256 in and 128 out", Load(16, 256, 128)),
    "streams": ("16 streams", Load(16, 1, 64)),
    "stream": ("One stream", Load(1, 1, 128)),
}


def write_adapter(folder: Path, llm: spurdog.LLM, rank: int) -> Path:
    tensors, random = {}, np.random.default_rng()
    for matrix in llm._bundle.model.spec.lora_matrices:
        for tensor in matrix.weights:
            module = "base_model.model.model." + LLAMA_TENSORS[tensor.role].format(tensor.layer)
            for side, shape in (("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank))):
                tensors[f"{module}.lora_{side}.weight"] = random.standard_normal(shape, np.float32) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def rate(llm: spurdog.LLM, loras: tuple[str | None, ...], load: Load) -> float:
    start, options = (
        time.perf_counter(),
        {"max_tokens": load.tokens_out, "temperature": 0, "ignore_eos": True},
    )
    handles = [
        llm.submit(each, lora=loras[n % len(loras)], **options) for n, each in enumerate(load.prompts())
    ]
    return sum(handle.read_all()[0].usage.completion_tokens for handle in handles) / (
        time.perf_counter() - start
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--adapters", type=int, default=8, help="how many (default 8)")
    parser.add_argument("--rank", type=int, default=16, help="of each (default 16)")
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS), help="the work to measure")
    parser.add_argument("--repeats", type=int, default=5, help="rounds to take the median of (default 5)")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    settings = {"threads": args.threads, "speculate": "off"}
    with (
        spurdog.LLM(args.model, **settings) as base,
        spurdog.LLM(args.model, enable_lora=True, **settings) as llm,
    ):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(args.adapters):
                llm.load_lora(str(number), write_adapter(Path(folder), llm, args.rank))
        print(llm.info)
        kinds = {
            "No adapters": (base, (None,)),
            "Adapters": (llm, llm.loras),
            "The base beside them": (llm, (None,)),
        }
        for kind in kinds.values():
            rate(*kind, Load(16, 32, 8))
        lines = [["Tokens a second, and the share kept", *kinds]]
        for label, load in map(LOADS.get, args.only):
            rates = {name: [] for name in kinds}
            for repeat in range(args.repeats):
                for name in in_turn(list(kinds), repeat):
                    rates[name].append(rate(*kinds[name], load))
            kept = {name: np.median(np.divide(runs, rates["No adapters"])) for name, runs in rates.items()}
            lines.append(
                [label, *(f"{statistics.median(rates[name]):,.1f} ({kept[name]:.0%})" for name in kinds)]
            )
    print(table(lines))


if __name__ == "__main__":
    main()
