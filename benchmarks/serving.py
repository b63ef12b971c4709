"""Measures OpenAI-compatible servers through HTTP, taking them in turn within one run.

    python benchmarks/serving.py spurdog=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080 \\
        "OpenVINO=venv/bin/python benchmarks/openvino_peer.py FOLDER 2" --pid spurdog=1234

Each ratio says how many times better the first is than the best of the others. Memory needs --pid.
"""

import argparse
import asyncio
import json
import shlex
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import psutil

from spurdog.bench.load import BenchError, Load, Trace, figures, medians, table
from spurdog.bench.remote import Remote

# Each load, and the rows that it gives.
WORKS = {
    "stream": (Load(1, 8, 64), {"decode_tokens_per_s": "One stream"}),
    "prompt": (Load(1, 512, 1), {"prompt_tokens_per_s": "A 512-token prompt"}),
    "deep": (
        Load(1, 2048, 32),
        {"prompt_tokens_per_s": "A 2,048-token prompt", "decode_tokens_per_s": "One stream at depth 2,048"},
    ),
    "streams": (Load(16, 1, 32), {"output_tokens_per_s": "16 streams"}),
    "clients": (
        Load(16, 256, 128),
        {
            "output_tokens_per_s": "16 clients, 256 in and 128 out",
            "gap_ms_worst": "The same: worst gap, ms",
            "peak_mib": "The same: peak memory, MiB",
        },
    ),
    "turn": (
        Load(1, 6200, 1, shared=6000),
        {"first_token_ms_median": "An agent's turn, 6,000 cached and 200 new: first token, ms"},
    ),
    "deeper": (Load(1, 8000, 32, shared=7984), {"decode_tokens_per_s": "One stream at depth 8,000"}),
    "sampled": (Load(16, 1, 32, temperature=0.8, top_p=0.9), {"output_tokens_per_s": "16 streams, sampled"}),
    "crowd": (
        Load(160, 256, 128),
        {"output_tokens_per_s": "160 clients", "peak_mib": "160 clients: peak memory, MiB"},
    ),
}
USUAL = ["stream", "prompt", "deep", "streams", "clients"]


class Command:
    """A peer with no server."""

    def __init__(self, name: str, command: str) -> None:
        self.name, self._command = name, shlex.split(command)

    async def connect(self) -> "Command":
        pipe = asyncio.subprocess.PIPE
        self._child = await asyncio.create_subprocess_exec(
            *self._command, stdin=pipe, stdout=pipe, limit=2**24
        )
        return self

    async def run(self, load: Load) -> list[Trace]:
        if load.temperature:
            raise BenchError(f"{self.name} only decodes greedily.")
        self._child.stdin.write(json.dumps([load.prompts(), load.tokens_out]).encode() + b"\n")
        sent, arrivals = json.loads(await self._child.stdout.readline())
        return [Trace(sent, times) for times in arrivals]

    async def close(self) -> None:
        self._child.stdin.close()
        await self._child.wait()


def make_parser(description: str) -> argparse.ArgumentParser:
    def named(text: str) -> tuple[str, str]:
        name, value = text.split("=", 1)
        return name, value

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", type=named, metavar="NAME=URL")
    parser.add_argument("--pid", action="append", type=named, default=[], metavar="NAME=PID")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of (default 3)")
    return parser


def in_turn(subjects: list, repeat: int) -> list:
    """Each goes first in turn, so that a machine that drifts favours none."""
    return subjects[repeat % len(subjects) :] + subjects[: repeat % len(subjects)]


def run(main) -> None:
    try:
        asyncio.run(main())
    except BenchError as error:
        sys.exit(str(error))


async def measure(subject, load: Load, pid: str | None) -> dict[str, float]:
    work, memory = asyncio.ensure_future(subject.run(load)), {}
    while pid and load.clients > 1 and not work.done():
        await asyncio.wait([work], timeout=0.2)
        memory["peak_mib"] = max(
            memory.get("peak_mib", 0), psutil.Process(int(pid)).memory_info().rss / 2**20
        )
    return figures(load, await work) | memory


async def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=USUAL, help="the work to measure")
    parser.add_argument(
        "--once", nargs="+", default=[], metavar="NAME", help="slow peers, to run once on long work"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians here")
    args = parser.parse_args()
    subjects = [
        await (Remote if "://" in where else Command)(name, where).connect() for name, where in args.servers
    ]
    for subject in subjects:
        for name in args.only:
            # A peer may prepare for each shape the first time that it meets it.
            load = WORKS[name][0]
            if load.shared:
                await subject.run(replace(load, tokens_out=1))
            elif subject.name not in args.once or name == "stream":
                await subject.run(
                    replace(
                        load,
                        clients=min(load.clients, 16),
                        tokens_in=min(load.tokens_in, 512 // load.clients + 1),
                        tokens_out=3,
                    )
                )
    runs = defaultdict(list)
    for repeat in range(args.repeats):
        for name in args.only:
            for subject in in_turn(subjects, repeat):
                if not (repeat and subject.name in args.once and name != "stream"):
                    await asyncio.sleep(0.3)  # The last one's threads may spin for a while after their work.
                    found = await measure(subject, WORKS[name][0], dict(args.pid).get(subject.name))
                    runs[name, subject.name].append(found)
                    print(
                        name,
                        subject.name,
                        [round(found.get(key, 0), 1) for key in WORKS[name][1]],
                        file=sys.stderr,
                    )
    for subject in subjects:
        if isinstance(subject, Command):
            await subject.close()

    report, lines = {}, [["Work", *(subject.name for subject in subjects), "Against the best"]]
    for name in args.only:
        for key, label in WORKS[name][1].items():
            ours, *others = row = [medians(runs[name, subject.name]).get(key) for subject in subjects]
            report[label] = {s.name: round(value, 1) for s, value in zip(subjects, row, strict=True) if value}
            ratios = [
                (ours / other) ** (1 if key.endswith("per_s") else -1) for other in others if ours and other
            ]
            lines.append(
                [
                    label,
                    *(f"{value:,.1f}" if value else "" for value in row),
                    f"{min(ratios):.2f}x" if ratios else "",
                ]
            )
    print(table(lines))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    run(main)
