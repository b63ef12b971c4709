"""A burst of requests, and its throughput, time to first token and inter-token latency (the "gap")."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol


class BenchError(Exception):
    """The target can't be measured, or didn't do the work that it was asked for."""


@dataclass(frozen=True)
class Load:
    clients: int
    tokens_in: int
    tokens_out: int
    temperature: float = 0.0
    top_p: float = 1.0
    vocab_size: int = 30_000
    shared: int = 0
    """How many of a prompt's tokens are always the same, and so can come from the prefix cache."""

    def prompts(self) -> list[list[int]]:
        """New random prompts, to miss the prefix cache. The lowest ids, often control tokens, are skipped."""
        ids = range(self.vocab_size // 30, self.vocab_size)
        start = random.Random(0).choices(ids, k=self.shared)
        return [start + random.choices(ids, k=self.tokens_in - self.shared) for _ in range(self.clients)]


@dataclass(frozen=True)
class Trace:
    """When a request was sent, and each time that tokens came."""

    sent: float
    arrivals: Sequence[float]


class BenchTarget(Protocol):
    name: str

    async def run(self, load: Load) -> list[Trace]:
        """Sends all the requests at once, and waits for them to finish."""


def figures(load: Load, traces: Sequence[Trace]) -> dict[str, float]:
    start, end = min(trace.sent for trace in traces), max(trace.arrivals[-1] for trace in traces)
    firsts = [trace.arrivals[0] - trace.sent for trace in traces]
    found = {
        "prompt_tokens_per_s": load.clients * load.tokens_in / (max(t.arrivals[0] for t in traces) - start),
        "output_tokens_per_s": load.clients * load.tokens_out / (end - start),
        "first_token_ms_median": 1000 * statistics.median(firsts),
        "first_token_ms_p99": 1000 * _p99(firsts),
    }
    if gaps := [after - before for trace in traces for before, after in pairwise(trace.arrivals)]:
        found |= {
            "decode_tokens_per_s": load.clients
            * (load.tokens_out - 1)
            / (end - min(t.arrivals[0] for t in traces)),
            "gap_ms_median": 1000 * statistics.median(gaps),
            "gap_ms_p99": 1000 * _p99(gaps),
            "gap_ms_worst": 1000 * max(gaps),
        }
    return found


def medians(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: statistics.median(run[key] for run in runs if key in run) for key in keys}


def table(rows: Sequence[Sequence[str]]) -> str:
    """In Markdown. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _p99(values: Sequence[float]) -> float:
    return sorted(values)[-(-99 * len(values) // 100) - 1]
