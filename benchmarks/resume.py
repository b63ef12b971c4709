"""How soon a long conversation resumes after a restart, with `kv_cache_dir` and without."""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import spurdog

WORDS = ["shark", "river", "stone", "cloud", "light", "north", "table", "green", "seven", "music"]


def conversation(llm, tokens):
    rng, messages = random.Random(0), []
    while not messages or len(llm.tokenize_chat(messages)) < tokens:
        messages += [
            {"role": role, "content": " ".join(rng.choices(WORDS, k=45))} for role in ("user", "assistant")
        ]
    return messages


def next_turn(model, messages, **options):
    """From a new start: the seconds to load and then to the first token, the reply's bits, and its hits."""
    start = time.perf_counter()
    with spurdog.LLM(model, **options) as llm:
        loaded = time.perf_counter()
        with llm.submit_chat(messages, max_tokens=16, seed=0, ignore_eos=True) as handle:
            handle.read()
            first = time.perf_counter()
            [output] = handle.read_all()
    return loaded - start, first - loaded, (output.generated_ids, output.generated_log_probs), output.usage


def drop_from_memory(folder):
    """So that the pages are read from the disk, as after a reboot."""
    for path in Path(folder).glob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with spurdog.LLM(arguments.model) as llm:
        history = conversation(llm, arguments.tokens)
    runs = {"cold": [], "resumed": [], "saving": []}
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as folder:
            runs["saving"].append(next_turn(arguments.model, history[:-1], kv_cache_dir=folder))
            size = sum(path.stat().st_size for path in Path(folder).glob("*.kv"))
            drop_from_memory(folder)
            messages = [*history, {"role": "user", "content": "Which word came first?"}]
            runs["resumed"].append(next_turn(arguments.model, messages, kv_cache_dir=folder))
            runs["cold"].append(next_turn(arguments.model, messages))
    for name, each in runs.items():
        load, first = (statistics.median(run[column] for run in each) for column in (0, 1))
        usage = each[0][3]
        hits = f"{usage.cached_tokens} of {usage.prompt_tokens} cached"
        print(f"{name:8} load {load:.2f} s, first token {first:.2f} s, {hits}")
    same = all(run[2] == runs["cold"][0][2] for run in runs["resumed"])
    print(f"{size / 1e6:,.0f} MB on disk. The bits are {'the same' if same else 'DIFFERENT'}.")


if __name__ == "__main__":
    main()
