"""Compares servers of Shortfin's /generate: their replies, and their tokens a second.

    python benchmarks/generate.py shortfin=http://127.0.0.1:8001 spurdog=http://127.0.0.1:8000

The servers take turns, so that they can share a machine. The prompts suit any English model, and are
chosen so that a reply is unlikely to end early.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

TOPICS = ["Rome", "chess", "the sea", "steam engines", "bread", "the Moon", "printing", "glass"]


def reply_to(url: str, tokens: int, number: int) -> str:
    # Shortfin 3.9 answers only with text, and only greedily.
    prompt = f"Chapter {number}. The long history of {TOPICS[number % len(TOPICS)]} begins with"
    body = {"text": prompt, "sampling_params": {"max_completion_tokens": tokens}}
    request = Request(f"{url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
        return json.load(response)["responses"][0]["responses"][0]["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=16, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    servers = dict(server.split("=", 1) for server in options.servers)
    first = next(iter(servers))

    for url in servers.values():
        reply_to(url, 2, 0)
    for clients in options.clients:
        speeds: dict[str, list[float]] = {name: [] for name in servers}
        replies: dict[str, list[str]] = {name: [] for name in servers}
        for turn in range(options.rounds):
            for name, url in servers.items():
                numbers = range(turn * clients, (turn + 1) * clients)
                with ThreadPoolExecutor(clients) as pool:
                    start = time.perf_counter()
                    replies[name] += pool.map(partial(reply_to, url, options.tokens), numbers)
                    speeds[name].append(clients * options.tokens / (time.perf_counter() - start))
        for name, each in speeds.items():
            same = sum(a == b for a, b in zip(replies[name], replies[first], strict=True))
            print(
                f"{name} x{clients}: {median(each):.1f} tokens/s ({min(each):.1f} to {max(each):.1f}),"
                f" {same} of {len(replies[name])} replies equal to {first}'s"
            )


if __name__ == "__main__":
    main()
