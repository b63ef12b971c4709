"""Measures how long a server goes on working after its client's socket closes.

    python benchmarks/disconnect.py spurdog=http://127.0.0.1:8000 llama=http://127.0.0.1:8080 \\
        --pid spurdog=1234 --pid llama=5678

Idle is read from the process's CPU clock, which is good to about 10 ms. That is the same for any server,
and unlike polling a status route it can't change when the server notices.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from argparse import Namespace
from collections import deque
from pathlib import Path

import client
from client import BenchmarkError, Exchange, Server

QUIET_SECONDS = 0.3
CLOCK_TICK = 0.011


async def seconds_to_idle(server: Server) -> float:
    """The time until the first quiet spell, in which the CPU clock moves by at most one tick."""
    start = time.perf_counter()
    samples: deque[tuple[float, float]] = deque()
    while (now := time.perf_counter() - start) < 600:
        used = sum(server.process.cpu_times()[:2])
        samples.append((now, used))
        while used - samples[0][1] > CLOCK_TICK:
            samples.popleft()
        if now - samples[0][0] >= QUIET_SECONDS:
            return samples[0][0]
        await asyncio.sleep(0.005)
    raise BenchmarkError(f"{server.name} was still busy after ten minutes.")


async def in_decode(server: Server, args: Namespace) -> Exchange:
    request = await client.complete(server, args, 8, args.tokens)
    while len(request.event_times()) < 8 and not request.closed.done():
        await asyncio.sleep(0.01)
    await asyncio.sleep(random.uniform(0, 0.05))
    return request


async def in_prefill(server: Server, args: Namespace) -> Exchange:
    request = await client.complete(server, args, args.tokens, 16)
    await asyncio.sleep(random.uniform(0.2, 0.5))  # So that runs fall at different points of a step.
    if request.event_times():
        raise BenchmarkError(f"{server.name} had read the prompt before the socket closed. Raise --tokens.")
    return request


async def main() -> None:
    parser = client.make_parser(__doc__)
    parser.add_argument(
        "--tokens", type=int, default=4000, help="the long prompt's or reply's (default 4000)"
    )
    args = parser.parse_args()
    servers = await client.connect(args)
    for server in servers:
        if not server.process:
            raise BenchmarkError(f"This benchmark watches a process. Add --pid {server.name}=PID.")
        warm_up = await client.complete(server, args, 64, 8)
        await warm_up.closed
        warm_up.check_usage(64, 8)

    phases = {"decode": in_decode, "prefill": in_prefill}
    runs = {phase: {server.name: [] for server in servers} for phase in phases}
    for repeat in range(args.repeats):
        for phase, start in phases.items():
            for server in client.in_turn(servers, repeat):
                request = await start(server, args)
                if request.closed.done():
                    raise BenchmarkError(
                        f"{server.name} ended before the socket closed: {request.body()[-300:]}"
                    )
                request.transport.close()
                milliseconds = 1000 * await seconds_to_idle(server)
                runs[phase][server.name].append(milliseconds)
                print(f"run {repeat + 1}: {server.name} in {phase} {milliseconds:,.0f} ms", file=sys.stderr)

    rows = [["Closed socket to idle, ms: median (worst)", *(server.name for server in servers)]]
    for phase, by_server in runs.items():
        cells = [f"{statistics.median(times):,.0f} ({max(times):,.0f})" for times in by_server.values()]
        rows.append([f"In {phase} of {args.tokens:,} tokens", *cells])
    client.print_table(rows)
    if args.json:
        Path(args.json).write_text(json.dumps({"settings": vars(args), "runs_ms": runs}, indent=2) + "\n")


if __name__ == "__main__":
    client.run(main)
