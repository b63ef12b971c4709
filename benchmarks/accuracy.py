"""Mean KL divergence from transformers in fp32, on real text.

    python benchmarks/accuracy.py reference MODEL FILE      # needs torch and transformers
    python benchmarks/accuracy.py compare MODEL FILE
    llama-perplexity -m MODEL.gguf -c 1024 --kl-divergence --kl-divergence-base FILE

FILE is in llama-perplexity's format, so both are scored against the same numbers in the same way: on the
second half of each window, leaving out tokens less likely than exp(-16).
"""

import argparse
import struct
from pathlib import Path

import numpy as np

WINDOW, WINDOWS = 1024, 4
SCORED = range(WINDOW // 2, WINDOW - 1)
FLOOR = 16
HEADER = struct.Struct("<8s3i")


def row_type(vocab_size: int) -> np.dtype:
    return np.dtype([("step", "<f4"), ("least", "<f4"), ("levels", "<u2", vocab_size + vocab_size % 2)])


def default_text() -> str:
    """Chapters of the Python language reference, which every Python has."""
    from pydoc_data.topics import topics

    words = " ".join(topics[name] for name in ("objects", "execmodel", "types")).split()
    return " ".join(word for word in words if word.strip("*=-"))


def reference(args: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = args.text.read_text() if args.text else default_text()
    tokens = AutoTokenizer.from_pretrained(args.model)(text, add_special_tokens=False).input_ids
    if len(tokens) < WINDOW * WINDOWS:
        raise SystemExit(f"The text has {len(tokens):,} tokens, and {WINDOW * WINDOWS:,} are needed.")
    windows = np.array(tokens[: WINDOW * WINDOWS], "<i4").reshape(WINDOWS, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    vocab_size = model.config.vocab_size
    with args.file.open("wb") as file, torch.no_grad():
        file.write(HEADER.pack(b"_logits_", WINDOW, vocab_size, WINDOWS) + windows.tobytes())
        for window in torch.from_numpy(windows).long():
            logprobs = model(window[None]).logits[0, SCORED].log_softmax(-1).numpy()
            rows = np.zeros(len(SCORED), row_type(vocab_size))
            rows["step"], rows["least"] = FLOOR / 65535, logprobs.max(1) - FLOOR
            rows["levels"][:, :vocab_size] = np.rint(
                (logprobs - rows["least"][:, None]).clip(0) * 65535 / FLOOR
            )
            rows.tofile(file)


def compare(args: argparse.Namespace) -> None:
    from spurdog.compiler.targets import TARGETS
    from spurdog.core.config import EngineConfig
    from spurdog.core.step import KvCacheGroup, ScoringSpec, Span, StepBatch
    from spurdog.runtime.devices.cpu import Cpu
    from spurdog.runtime.executor import BundleExecutor
    from spurdog.store.prepare import prepare

    target = {t.name: t for t in TARGETS}[args.target] if args.target else None
    bundle = prepare(args.model, args.weights, target, kv_cache_dtype=args.kv_cache_dtype)
    pages = list(range(WINDOW // bundle.program.interface.page_tokens))
    groups = [KvCacheGroup(len(pages))] * len(bundle.model.spec.cache_groups)
    executor = BundleExecutor(bundle, Cpu(), EngineConfig(), groups, WINDOW)
    divergences, agreements = [], []
    with args.file.open("rb") as file:
        *_, vocab_size, count = HEADER.unpack(file.read(HEADER.size))
        for window in np.fromfile(file, "<i4", count * WINDOW).reshape(count, WINDOW).tolist():
            spans = [
                Span(window[at : at + 64], at, [pages] * len(groups), [ScoringSpec(0)] * 64)
                for at in range(0, WINDOW, 64)
            ]
            logits = np.concatenate([executor.logits(StepBatch([span])) for span in spans])[SCORED]
            for row, ours in zip(np.fromfile(file, row_type(vocab_size), len(SCORED)), logits, strict=True):
                theirs = row["levels"][:vocab_size] * np.float64(row["step"]) + row["least"]
                ours = ours - np.logaddexp.reduce(ours.astype(np.float64))
                divergences.append((np.exp(theirs) * (theirs - ours))[theirs > -FLOOR].sum())
                agreements.append(theirs.argmax() == ours.argmax())
    print(
        f"{bundle.model.weight_format} on {bundle.program.target}: mean KL {np.mean(divergences):.5f}, "
        f"same best token {np.mean(agreements):.1%}, over {len(divergences):,} tokens"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["reference", "compare"])
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--text", type=Path, help="for reference: a text of your own")
    parser.add_argument("--weights", help="for compare: the weight format")
    parser.add_argument("--target", help="for compare: the kernel set")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto", help="for compare")
    arguments = parser.parse_args()
    {"reference": reference, "compare": compare}[arguments.action](arguments)
