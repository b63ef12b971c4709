"""Embeds the same texts with spurdog and sentence-transformers, in turns, on the same number of threads.

    python benchmarks/embeddings.py --peer /path/to/python --threads 2

`--peer` is an interpreter that has sentence-transformers. Both sides' times include tokenizing.
"""

import argparse
import json
import random
import statistics
import subprocess
import time

import numpy as np

import spurdog

PEER = """
import json, sys, time, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads(int(sys.argv[2]))
model = SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    calls = json.loads(line)
    start = time.perf_counter()
    rows = [model.encode(texts, show_progress_bar=False) for texts in calls]
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, [row.tolist() for part in rows for row in part]]), flush=True)
"""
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--weights")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    command = [args.peer, "-c", PEER, args.model, str(args.threads)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
        spurdog.LLM(args.model, threads=args.threads, weights=args.weights) as llm,
    ):

        def ours(calls):
            start = time.perf_counter()
            rows = [llm.embed(texts, truncate=True) for texts in calls]
            return time.perf_counter() - start, np.vstack(rows)

        def theirs(calls):
            print(json.dumps(calls), file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise SystemExit(f"{args.peer} failed. Check that it has sentence-transformers.")
            seconds, rows = json.loads(line)
            return seconds, np.array(rows)

        for side in (theirs, ours):
            side([SENTENCES])
        print(llm.info)
        print(f"{'Texts a second':24}{'spurdog':>10}{'peer':>10}{'ratio':>8}{'least cosine':>14}")
        for name, calls in workloads().items():
            times, units = {ours: [], theirs: []}, {}
            for side in (ours, theirs) * args.rounds:
                time.sleep(SETTLE_SECONDS)
                seconds, rows = side(calls)
                times[side].append(seconds)
                units[side] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
            us, them = (len(rows) / statistics.median(times[side]) for side in (ours, theirs))
            cosine = (units[ours] * units[theirs]).sum(axis=1).min()
            print(f"{name:24}{us:10.1f}{them:10.1f}{us / them:8.2f}{cosine:14.5f}")


if __name__ == "__main__":
    main()
