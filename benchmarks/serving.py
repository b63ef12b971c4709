"""Measures OpenAI-compatible servers through HTTP, taking them in turn within one run.

    python benchmarks/serving.py spurdog=http://127.0.0.1:8000 llama=http://127.0.0.1:8080 \\
        --pid spurdog=1234 --pid llama=5678

A rate is tokens over the whole time from sending to the last byte. Memory needs --pid.
Each ratio says how many times better the first server is.
"""

import asyncio
import json
import statistics
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import client
from client import Exchange, Server

SHORT_PROMPT = 8


async def load(server: Server, args: Namespace, clients: int, tokens_in: int, tokens_out: int):
    """Runs requests at once. Returns the seconds that they took together, and the requests."""
    requests: list[Exchange] = await asyncio.gather(
        *(client.complete(server, args, tokens_in, tokens_out) for _ in range(clients))
    )
    await asyncio.gather(*(request.closed for request in requests))
    for request in requests:
        request.check_usage(tokens_in, tokens_out)
    seconds = max(request.event_times()[-1] for request in requests) - min(r.sent for r in requests)
    return seconds, requests


async def prompt(server: Server, args: Namespace) -> dict[str, float]:
    seconds, _ = await load(server, args, 1, args.prompt_tokens, 1)
    return {"prompt_tokens_per_s": args.prompt_tokens / seconds}


async def stream(server: Server, args: Namespace) -> dict[str, float]:
    seconds, _ = await load(server, args, 1, SHORT_PROMPT, args.tokens_out)
    return {"stream_tokens_per_s": args.tokens_out / seconds}


async def clients(server: Server, args: Namespace) -> dict[str, float]:
    work = asyncio.ensure_future(load(server, args, args.clients, args.tokens_in, args.tokens_out))
    memory = {}
    if server.process:
        family, peak = [server.process, *server.process.children(recursive=True)], 0
        while not work.done():
            await asyncio.wait([work], timeout=0.1)
            peak = max(peak, sum(process.memory_info().rss for process in family))
        memory = {"peak_resident_mib": peak / 2**20}
    seconds, requests = await work
    return {
        "clients_tokens_per_s": args.clients * args.tokens_out / seconds,
        "worst_gap_ms": 1000 * max(request.worst_gap() for request in requests),
        **memory,
    }


def table(medians: dict[str, dict[str, float]], args: Namespace) -> list[list[str]]:
    labels = {
        "prompt_tokens_per_s": f"A {args.prompt_tokens}-token prompt, uncached (tokens/s)",
        "stream_tokens_per_s": "One stream (tokens/s)",
        "clients_tokens_per_s": f"{args.clients} clients, {args.tokens_in} in and {args.tokens_out} out "
        "(output tokens/s)",
        "peak_resident_mib": "The same: peak resident memory (MiB)",
        "worst_gap_ms": "The same: worst gap between tokens (ms)",
    }
    first, *others = medians
    rows = [["Work", *medians, *(f"Against {name}" for name in others)]]
    for key, label in labels.items():
        values = [figures.get(key) for figures in medians.values()]
        if any(values):
            ours, power = medians[first].get(key), 1 if key.endswith("per_s") else -1
            ratios = [f"{(ours / value) ** power:.2f}x" if ours and value else "" for value in values[1:]]
            rows.append([label, *("" if value is None else f"{value:,.1f}" for value in values), *ratios])
    return rows


async def main() -> None:
    works = {work.__name__: work for work in (prompt, stream, clients)}
    parser = client.make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=works, default=list(works), help="the work to measure")
    for flag, default, what in [
        ("--prompt-tokens", 512, "the long prompt's length"),
        ("--clients", 16, "clients at once"),
        ("--tokens-in", 256, "each client's prompt length"),
        ("--tokens-out", 128, "each stream's length"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{what} (default {default})")
    args = parser.parse_args()
    servers = await client.connect(args)

    for server in servers:
        await load(server, args, 1, 64, 8)
        await load(server, args, args.clients, SHORT_PROMPT, 4)
    runs = {server.name: defaultdict(list) for server in servers}
    for repeat in range(args.repeats):
        for name in args.only:
            for server in client.in_turn(servers, repeat):
                await asyncio.sleep(0.3)  # The last server's threads may spin for a while after their work.
                for key, value in (await works[name](server, args)).items():
                    runs[server.name][key].append(value)
                    print(f"run {repeat + 1}: {server.name} {key} {value:,.1f}", file=sys.stderr)

    medians = {name: {key: statistics.median(row) for key, row in run.items()} for name, run in runs.items()}
    client.print_table(table(medians, args))
    if args.json:
        models = {server.name: server.model for server in servers}
        report = {"settings": vars(args), "models": models, "medians": medians, "runs": runs}
        Path(args.json).write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    client.run(main)
