"""What the HTTP benchmarks share: naming servers, and a client light enough to share their cores."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from itertools import pairwise
from urllib.parse import urlsplit

import psutil


class BenchmarkError(Exception):
    """A server can't be measured, or did other work than it was asked for."""


@dataclass
class Server:
    name: str
    host: str
    port: int
    base: str
    process: psutil.Process | None
    model: str = ""


class Exchange(asyncio.Protocol):
    """One request. While the server works it only notes what arrived when, and parses it afterwards."""

    def __init__(self) -> None:
        self.reads: list[tuple[float, bytes]] = []
        self.closed = asyncio.get_running_loop().create_future()

    @classmethod
    async def open(cls, server: Server, path: str, body: dict | None = None) -> "Exchange":
        data = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} {server.base}{path} HTTP/1.1\r\n"
            f"Host: {server.host}:{server.port}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        try:
            transport, self = await asyncio.get_running_loop().create_connection(
                cls, server.host, server.port
            )
        except OSError as error:
            raise BenchmarkError(f"Can't reach {server.name}: {error}") from None
        self.server, self.transport, self.sent = server, transport, time.perf_counter()
        transport.write(head.encode() + data)
        return self

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.perf_counter(), data))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def body(self) -> bytes:
        head, _, body = b"".join(data for _, data in self.reads).partition(b"\r\n\r\n")
        if b"transfer-encoding: chunked" in head.lower():
            body = _unchunk(body)
        if head.split(b" ")[1:2] != [b"200"]:
            raise BenchmarkError(f"{self.server.name} answered {head.splitlines()[:1]}: {body[:300]!r}")
        return body

    def event_times(self) -> list[float]:
        return [when for when, data in self.reads if b"data:" in data]

    def worst_gap(self) -> float:
        return max((after - before for before, after in pairwise(self.event_times())), default=0.0)

    def check_usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        events = [json.loads(line[5:]) for line in self.body().splitlines() if line.startswith(b"data: {")]
        usage = next((event["usage"] for event in reversed(events) if event.get("usage")), {})
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        # Two random prompts may start with the same token by chance.
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if counts != (prompt_tokens, completion_tokens) or cached > 1:
            raise BenchmarkError(
                f"{self.server.name} was asked for {prompt_tokens} new tokens in and {completion_tokens} "
                f"out, but ended with {usage or events[-1:]}. Is its context long enough?"
            )


async def complete(server: Server, args: argparse.Namespace, tokens_in: int, tokens_out: int) -> Exchange:
    """Starts a streamed completion of a fresh random prompt, which no cache can hold."""
    body = {
        "model": server.model,
        "prompt": random.choices(range(*args.token_ids), k=tokens_in),
        "max_tokens": tokens_out,
        "temperature": args.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if args.top_p is not None:
        body["top_p"] = args.top_p
    return await Exchange.open(server, "/completions", body)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("servers", nargs="+", metavar="NAME=URL", help="such as spurdog=http://127.0.0.1:8000")
    add("--pid", action="append", default=[], metavar="NAME=PID", help="a server's process on this machine")
    add("--repeats", type=_positive, default=3, help="runs to take the median of (default 3)")
    add("--temperature", type=float, default=0.0, help="default 0, which is greedy")
    add("--top-p", type=float, help="default: the server's own")
    add(
        "--token-ids",
        type=int,
        nargs=2,
        default=[1000, 30000],
        metavar=("LOW", "HIGH"),
        help="the range that prompts are drawn from (default 1000 30000)",
    )
    add("--json", metavar="FILE", help="also write every run's figures here")
    return parser


async def connect(args: argparse.Namespace) -> list[Server]:
    pids = dict(map(_named, args.pid))
    servers = []
    for name, url in map(_named, args.servers):
        if any(server.name == name for server in servers):
            raise BenchmarkError(f"Two servers are called {name}. Give each its own name.")
        try:
            parts = urlsplit(url)
            if parts.scheme != "http" or not parts.hostname:
                raise ValueError("its URL must start with http://")
            process = psutil.Process(int(pids.pop(name))) if name in pids else None
            base = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
            server = Server(name, parts.hostname, parts.port or 80, base, process)
        except (ValueError, psutil.Error) as error:
            raise BenchmarkError(f"{name}: {error}") from None
        models = await Exchange.open(server, "/models")
        await models.closed
        server.model = json.loads(models.body())["data"][0]["id"]
        servers.append(server)
    if pids:
        raise BenchmarkError(f"--pid names {', '.join(pids)}, which is not among the servers.")
    return servers


def in_turn(servers: Sequence[Server], repeat: int) -> Sequence[Server]:
    """Each goes first in turn, so that a machine that drifts favours none."""
    first = repeat % len(servers)
    return [*servers[first:], *servers[:first]]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def run(main: Callable[[], Coroutine]) -> None:
    try:
        asyncio.run(main())
    except BenchmarkError as error:
        sys.exit(str(error))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _named(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BenchmarkError(f"{text!r} needs a name: write NAME={text}")
    return name, value


def _unchunk(data: bytes) -> bytes:
    chunks, at = [], 0
    while (end := data.find(b"\r\n", at)) > at and (size := int(data[at:end], 16)):
        chunks.append(data[end + 2 : end + 2 + size])
        at = end + size + 4
    return b"".join(chunks)
