"""Embeds the same texts with spurdog and its peers, in turns, on the same number of threads.

    python benchmarks/embeddings.py --python PYTHON onnxruntime=model.onnx openvino=model.onnx

PYTHON has the packages that `embeddings_peer.py` needs. Every time includes tokenizing. Cosines are to
the first peer's vectors, and the ratios are to the fastest peer whose cosines are all at least 0.999.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import spurdog
from spurdog.bench.load import table

LEAST_COSINE = 0.999
SENTENCES = [
    "The harbour master closed the port before the storm arrived.",
    "How do I reset my password?",
    "Interest rates rose for the third quarter in a row, and lending slowed.",
    "Spurdogs hunt in packs near the sea floor.",
    "Whisk the eggs with sugar until they are pale, then fold in the flour.",
    "The compiler reports an error on line 42.",
    "She won the final in straight sets.",
    "Patients who took the drug recovered about two days sooner than those who did not.",
]
SETTLE_SECONDS = 0.2
"""Each side's threads spin for a while after their work, which must not slow the other."""


def workloads():
    """For each, its calls' texts."""
    draw = random.Random(0)

    def texts(count, least, most):
        return [" ".join(draw.choices(SENTENCES, k=draw.randint(least, most))) for _ in range(count)]

    return {
        "queries, one at a time": [[text] for text in texts(32, 1, 1)],
        "sentences, in a batch": [texts(128, 1, 2)],
        "passages, in a batch": [texts(32, 6, 13)],
    }


def ours(llm, calls):
    start = time.perf_counter()
    rows = [llm.embed(texts, truncate=True) for texts in calls]
    return time.perf_counter() - start, np.vstack(rows)


def theirs(peer, calls):
    print(json.dumps(calls), file=peer.stdin, flush=True)
    if not (line := peer.stdout.readline()):
        raise SystemExit(f"{' '.join(peer.args)} failed. Check that it has the packages that it needs.")
    seconds, rows = json.loads(line)
    return seconds, np.array(rows)


def compare(own, peers, calls, rounds):
    """Yields a row for each side."""
    sides, times, units = own | peers, {}, {}
    for name in [*sides] * (rounds + 1):  # The first round warms each shape.
        time.sleep(SETTLE_SECONDS)
        seconds, rows = sides[name](calls)
        times.setdefault(name, []).append(seconds)
        units[name] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    rates = {name: len(rows) / statistics.median(times[name][1:]) for name in sides}
    cosines = {name: (units[name] * units[next(iter(peers))]).sum(axis=1).min() for name in sides}
    best = max(rates[name] for name in peers if cosines[name] >= LEAST_COSINE)
    for name in sides:
        yield [name, f"{rates[name]:.1f}", f"{cosines[name]:.5f}", f"{rates[name] / best:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="+", metavar="ENGINE=MODEL")
    parser.add_argument("--python", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with ExitStack() as stack:
        own, peers = {}, {}
        for weights in ("bf16", "int8"):
            llm = stack.enter_context(spurdog.LLM(args.model, threads=args.threads, weights=weights))
            own[f"spurdog {weights}"] = partial(ours, llm)
        for peer in args.peers:
            engine, path = peer.split("=", 1)
            script = str(Path(__file__).with_name("embeddings_peer.py"))
            command = [args.python, script, engine, path, args.model, str(args.threads)]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            peers[f"{engine} {Path(path).name}"] = partial(theirs, stack.enter_context(child))
        for name, calls in workloads().items():
            header = [name, "Texts a second", "Least cosine", "Ratio"]
            print(table([header, *compare(own, peers, calls, args.rounds)]), end="\n\n")


if __name__ == "__main__":
    main()
