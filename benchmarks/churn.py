"""Mixed requests on a small pool, a third dropped at random points. Exits with 1 if a check fails.

    python benchmarks/churn.py [MODEL] [--requests 2000]

Requests are drawn from a set of distinct ones. Each of those is first run alone, on a newly loaded model
with an empty cache, and every survivor must match that run's tokens, logprobs and text exactly.
"""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from spurdog import LLM, GenerationStatus

WORDS = ["the", "a", "shark", "reef", "tide", "swims", "hunts", "deep", "cold", "under", "and", "because"]
SAMPLING = [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.05}, {"stop": [".", " the"]}]
LONGEST_PROMPT, LONGEST_REPLY = 240, 48
MEMORY_SLACK_MIB = 16


def make_requests(llm, rng, count):
    """Short and long prompts, half of them starting with one of a few shared stems."""

    def words(tokens):
        return llm.tokenize(" ".join(rng.choices(WORDS, k=tokens)))[:tokens]

    stems = [words(LONGEST_PROMPT * 2 // 3) for _ in range(3)]
    for seed in range(count):
        length = rng.randint(1, rng.choice([LONGEST_PROMPT // 6, LONGEST_PROMPT]))
        stem = rng.choice(stems)[: length - 1] if rng.random() < 0.5 else []
        options = {"max_tokens": rng.randint(2, LONGEST_REPLY), "seed": seed, "ignore_eos": seed % 2 == 0}
        yield stem + words(length - len(stem)), options | rng.choice(SAMPLING)


def reply(handle):
    """All of it but the usage, whose cached tokens depend on the neighbours."""
    return replace(handle.read_all()[0], usage=None)


def drop_somewhere(handle, rng, tokens):
    """Drops at once, when it starts to run, or partway through its reply. Says where that fell."""
    point = rng.randrange(3)
    while point == 1 and handle.get_status() is GenerationStatus.QUEUED:
        time.sleep(0.005)
    if point == 2:
        wanted = rng.randint(1, max(1, tokens - 1))
        while (outputs := handle.read()) and outputs[0].usage.completion_tokens < wanted:
            pass
    status, decoding = handle.get_status(), bool(handle.back())
    handle.drop()
    if status is GenerationStatus.RUNNING:
        return "dropped in decode" if decoding else "dropped in prefill"
    return "dropped in the queue" if status is GenerationStatus.QUEUED else "dropped after the end"


def churn(llm, requests, solo, args):
    """Counts the outcomes, and samples the resident MiB after each request."""

    def play(number):
        rng = random.Random(f"{args.seed} {number}")
        index = rng.randrange(len(requests))
        prompt, options = requests[index]
        handle = llm.submit(prompt, **options)
        if number % 3 == 2:
            return drop_somewhere(handle, rng, len(solo[index].generated_ids))
        return "matched" if reply(handle) == solo[index] else "differed"

    outcomes, memory, process = Counter(), [], psutil.Process()
    with ThreadPoolExecutor(args.clients) as pool:
        for outcome in pool.map(play, range(args.requests)):
            outcomes[outcome] += 1
            memory.append(process.memory_info().rss / 2**20)
    return outcomes, memory


def settled(done):
    """A last drop takes a step to be seen, and a joined thread a moment to leave the kernel's list."""
    deadline = time.monotonic() + 10
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)
    return done()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--distinct", type=int, default=200)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--kv-cache-tokens", type=int, default=1024)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.requests, args.distinct, args.clients) < 4:
        parser.error("--requests, --distinct and --clients must each be at least 4")

    def load():
        return LLM(args.model, threads=args.threads, kv_cache_tokens=args.kv_cache_tokens)

    with load() as llm:
        print(llm.info, flush=True)
        requests = list(make_requests(llm, random.Random(args.seed), min(args.distinct, args.requests)))
    solo = []
    for prompt, options in requests:
        with load() as llm:
            solo.append(reply(llm.submit(prompt, **options)))

    count_threads = psutil.Process().num_threads
    threads = count_threads()
    with load() as llm:
        start = time.monotonic()
        outcomes, memory = churn(llm, requests, solo, args)
        seconds = time.monotonic() - start
        settled(lambda: llm.stats().running + llm.stats().waiting == 0)
        stats = llm.stats()
    threads_returned = settled(lambda: count_threads() <= threads)

    # The first quarter touches the weights and the pool for the first time.
    quarters = [max(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]) for n in range(4)]
    print(f"{args.requests:,} requests ({len(requests)} distinct), {args.clients} clients, {seconds:.1f} s")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items())))
    print(
        f"{stats.steps:,} steps, {stats.generated_tokens:,} tokens generated, {stats.preemptions:,} "
        f"preemptions, {stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens cached"
    )
    print(f"Pages in use afterwards: {stats.kv_pages_used} of {stats.kv_pages_total}")
    print(f"Threads: {threads} before, {count_threads()} after")
    print("Peak resident MiB by quarter:", ", ".join(f"{peak:.1f}" for peak in quarters))
    checks = {
        "every survivor equals its solo run": not outcomes["differed"],
        "there were preemptions and prefix hits": stats.preemptions and stats.cached_tokens,
        "no page leaked": stats.kv_pages_used == stats.running == stats.waiting == 0,
        "no thread leaked": threads_returned,
        f"memory grew under {MEMORY_SLACK_MIB} MiB": quarters[-1] - quarters[0] < MEMORY_SLACK_MIB,
    }
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
