"""Tokens a second for one kind of work: as bare steps, through `LLM`, and through HTTP."""

import asyncio
import json
import random
import re
import statistics
import time
from itertools import accumulate
from typing import NamedTuple

from spurdog import LLM
from spurdog.core.step import SamplingSpec, Span, StepBatch

_STEP_TOKENS, _TIMED_STEPS, _PROMPTS = 2048, 128, 9
_OPTIONS = {"temperature": 0, "ignore_eos": True}


class Work(NamedTuple):
    """A step takes `new` tokens of each stream, after `depth` cached ones."""

    streams: int
    depth: int
    new: int = 1

    def __str__(self) -> str:
        if self.new > 1:
            return f"A {self.new:,}-token prompt"
        return f"{self.streams} stream{'s' * (self.streams > 1)} at depth {self.depth:,}"

    @property
    def ramp(self) -> int:
        """The steps between the first stream's start and the last one's."""
        return (self.streams - 1) * self.depth // _STEP_TOKENS

    @property
    def max_tokens(self) -> int:
        return 1 if self.new > 1 else _TIMED_STEPS + self.ramp

    def prompts(self) -> list[list[int]]:
        """While all the streams run, their mean depth is `depth`."""
        length = self.new if self.new > 1 else self.depth - self.max_tokens // 2
        return [random.choices(range(256, 99_999), k=length) for _ in range(self.streams)]


def bare(llm: LLM, work: Work) -> float:
    """With two steps in flight, and no scheduler or tokenizer. It overwrites the KV cache."""
    executor, pages = llm._engine._executor, (work.depth + work.new) // llm.info.kv_page_tokens + 1
    request = [SamplingSpec((0, 0, 0), llm.info.vocab_size)]
    spans = [
        Span(
            random.choices(range(99_999), k=work.new),
            work.depth,
            [range(n * pages, (n + 1) * pages)],
            request,
        )
        for n in range(work.streams)
    ]
    earlier, ends = None, []
    for _ in range(40):
        step = executor.submit(StepBatch(spans))
        if earlier:
            earlier.result()
            ends.append(time.perf_counter())
        step.sample({})
        earlier = step
    step.result()
    return work.streams * work.new * (len(ends) - 5) / (ends[-1] - ends[4])


def through_llm(llm: LLM, work: Work) -> float:
    if work.new > 1:
        return _prompt_rate(work, lambda prompts: llm.generate(prompts, max_tokens=1, **_OPTIONS))
    arrivals = [[] for _ in range(work.streams)]
    with llm.submit(work.prompts(), max_tokens=work.max_tokens, **_OPTIONS) as handle:
        for outputs in handle:
            now = time.perf_counter()
            for number, output in outputs.items():
                arrivals[number].append((now, len(output.generated_ids)))
    return _decode_rate(arrivals)


def through_http(port: int, work: Work) -> float:
    """Each stream has its own client."""

    async def clients(prompts: list[list[int]]) -> list[list[tuple[float, bytes]]]:
        return await asyncio.gather(*(_stream(port, prompt, work.max_tokens) for prompt in prompts))

    if work.new > 1:
        return _prompt_rate(work, lambda prompts: asyncio.run(clients(prompts)))
    # Each of the random bundles' words starts with a space.
    words = re.compile(rb'"text":"((?: [a-z]{4})*)')
    return _decode_rate(
        [
            [(at, b"".join(words.findall(data)).count(b" ")) for at, data in reads]
            for reads in asyncio.run(clients(work.prompts()))
        ]
    )


async def _stream(port: int, prompt: list[int], max_tokens: int) -> list[tuple[float, bytes]]:
    """It parses nothing as it reads, so that the client is never the limit."""
    body = json.dumps({"prompt": prompt, "max_tokens": max_tokens, "stream": True, **_OPTIONS})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    reads = []
    while data := await reader.read(2**16):
        reads.append((time.perf_counter(), data))
    writer.close()
    if b'"finish_reason":"length"' not in (reply := b"".join(data for _, data in reads)):
        raise RuntimeError(f"The server's reply did not finish: {reply[-300:]!r}")
    return reads


def _prompt_rate(work: Work, run) -> float:
    times = []
    for _ in range(_PROMPTS):
        prompts, started = work.prompts(), time.perf_counter()
        run(prompts)
        times.append(time.perf_counter() - started)
    return work.new / statistics.median(times)


def _decode_rate(arrivals: list[list[tuple[float, int]]]) -> float:
    """From when each stream got how many tokens. Only the time in which all were running counts."""
    arrivals = [[each for each in stream if each[1]] for stream in arrivals]
    running = [stream for stream in arrivals if len(stream) > 2]
    start, end = max(stream[2][0] for stream in running), min(stream[-1][0] for stream in running)
    rate = 0.0
    for stream in running:
        times, counts = zip(*stream, strict=True)
        inside = [
            (at, total) for at, total in zip(times, accumulate(counts), strict=True) if start <= at <= end
        ]
        if len(inside) > 1:
            rate += (inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0])
    return rate
