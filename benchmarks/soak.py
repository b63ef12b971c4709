"""Soaks a server of its own in chat, embeddings, bad input and disconnects.

    python benchmarks/soak.py [--seconds 600]

It fails on a 5xx or any other wrong reply, on memory that grows, or on a pool that isn't empty at the end.
"""

import argparse
import asyncio
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

CHAT = "/v1/chat/completions"
POOL_TOKENS = 2048
WORDS = ["shark", "reef", "tide", "cold", "deep", "the", "of", "swims", "why", "é", "海", "🦈", "42", "?"]


class Soak:
    def __init__(self, client, chat_model, embedding_model):
        self.client, self.chat_model, self.embedding_model = client, chat_model, embedding_model
        self.statuses, self.wrong = Counter(), []

    def note(self, kind, reply, expected=(200,)):
        self.statuses[kind, reply.status_code] += 1
        if reply.status_code not in expected:
            self.wrong.append(f"{kind}: {reply.status_code}")

    def question(self, dice, **options):
        system = {"role": "system", "content": f"You are guide {dice.randrange(3)} to the sea. Be brief."}
        messages = [system, {"role": "user", "content": words(dice, 60)}]
        return {"model": self.chat_model, "messages": messages, "max_tokens": dice.randint(1, 48)} | options

    async def chat(self, dice):
        schema = {"type": "object", "properties": {"n": {"enum": [dice.randrange(20)]}}, "required": ["n"]}
        shaped = {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}
        options = dice.choice([{}, {"n": 2}, {"logprobs": True, "top_logprobs": 3}, {"stop": "."}, shaped])
        self.note("chat", await self.client.post(CHAT, json=self.question(dice, **options)))

    async def stream(self, dice):
        reply = await self.client.post(CHAT, json=self.question(dice, stream=True))
        self.note("stream", reply)
        if 'data: {"error"' in reply.text or not reply.text.endswith("data: [DONE]\n\n"):
            self.wrong.append(f"stream: ended with {reply.text[-200:]!r}")

    async def embed(self, dice):
        texts = [words(dice, 40) for _ in range(dice.randint(1, 6))]
        encoding = dice.choice(["float", "base64"])
        body = {"model": self.embedding_model, "input": texts, "encoding_format": encoding}
        reply = await self.client.post("/v1/embeddings", json=body)
        self.note("embeddings", reply)
        if reply.is_success and len(reply.json()["data"]) != len(texts):
            self.wrong.append("embeddings: not one for each text")

    async def bad(self, dice):
        route, body = dice.choice(
            [
                (CHAT, b'{"messages": ['),
                (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'),
                (CHAT, dice.randbytes(200)),
                (CHAT, self.question(dice, temperature=-1)),
                (CHAT, self.question(dice, messages=[])),
                (CHAT, self.question(dice, model="absent")),
                (CHAT, self.question(dice, model=self.embedding_model)),
                (CHAT, self.question(dice, messages=[{"role": "user", "content": "sea " * 10_000}])),
                (CHAT, self.question(dice, structured_outputs={"regex": "("})),
                ("/v1/embeddings", {"model": self.embedding_model, "input": []}),
                ("/v1/embeddings", {"model": self.chat_model, "input": "sea"}),
            ]
        )
        sent = {"content" if isinstance(body, bytes) else "json": body}
        self.note("bad input", await self.client.post(route, **sent), expected=(400, 404))

    async def leave(self, dice):
        """At any moment: queued, in prefill or in mid-reply."""
        body = self.question(dice, stream=dice.random() < 0.5, max_tokens=1000, ignore_eos=True)
        try:
            async with asyncio.timeout(dice.uniform(0.01, 1)):
                self.note("disconnect", await self.client.post(CHAT, json=body))
        except TimeoutError:
            self.statuses["disconnect", "left"] += 1

    async def user(self, seed, end):
        dice = random.Random(seed)
        while time.monotonic() < end:
            action = dice.choice([self.chat, self.stream, self.embed, self.bad, self.leave])
            try:
                await action(dice)
            except httpx.TransportError as error:
                self.wrong.append(f"{action.__name__}: {error!r}")
                await asyncio.sleep(1)

    async def metric(self, name):
        """Summed over the models."""
        text = (await self.client.get("/metrics")).text
        values = re.findall(rf"^spurdog_{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)
        if not values:
            sys.exit(f"The server has no metric spurdog_{name}.")
        return int(sum(map(float, values)))

    async def held(self):
        return {
            name: await self.metric(name)
            for name in ("kv_pages_used", "requests_running", "requests_waiting")
        }


def words(dice, most):
    return " ".join(dice.choices(WORDS, k=dice.randint(1, most)))


async def run(url, process, options):
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
        soak = Soak(client, options.chat_model, options.embedding_model)
        # Pages cost memory when first written, which is no leak. So write them all before measuring.
        for token in (10, 11):
            body = {"model": options.chat_model, "prompt": [token] * (POOL_TOKENS - 8), "max_tokens": 1}
            soak.note("filling the pool", await client.post("/v1/completions", json=body))

        end, memory = time.monotonic() + options.seconds, []
        users = asyncio.gather(*(soak.user(seed, end) for seed in range(options.users)))
        while not users.done():
            memory.append(process.memory_info().rss / 2**20)
            await asyncio.wait([users], timeout=0.5)
        await users
        patience = time.monotonic() + 10
        while any((held := await soak.held()).values()) and time.monotonic() < patience:
            await asyncio.sleep(0.1)
        tokens = await soak.metric("generation_tokens_total")

    for (kind, status), count in sorted(soak.statuses.items(), key=str):
        print(f"{kind:<18}{status:<6}{count:>8,}")
    errors = sum(count for (_, status), count in soak.statuses.items() if str(status).startswith("5"))
    print(f"{soak.statuses.total():,} requests and {tokens:,} tokens in {options.seconds:g} s; 5xx: {errors}")
    fifths = [statistics.median(memory[len(memory) * n // 5 :][: len(memory) // 5 + 1]) for n in range(5)]
    growth = fifths[-1] - fifths[1]  # The first fifth warms up allocators and caches.
    print(f"Resident MiB, the median of each fifth: {', '.join(f'{each:.1f}' for each in fifths)}")
    print(f"Growth from the second fifth to the last: {growth:+.1f} MiB")
    print(f"At the end: {held}")
    if growth > options.growth:
        soak.wrong.append(f"memory grew by more than {options.growth:g} MiB")
    if any(held.values()):
        soak.wrong.append("the pool is not empty")
    return soak.wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--growth", type=float, default=16, help="the MiB that still count as flat")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()

    command = [sys.executable, "-m", "spurdog", "serve", options.chat_model, options.embedding_model]
    command += ["--port=0", f"--kv-cache-tokens={POOL_TOKENS}"]
    with tempfile.NamedTemporaryFile() as output, subprocess.Popen(command, stderr=output) as server:
        log = Path(output.name)
        try:
            while not (ready := re.search(r"Serving on (\S+)\n", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            wrong = asyncio.run(run(ready[1], psutil.Process(server.pid), options))
        finally:
            server.terminate()
        if status := server.wait():
            wrong.append(f"the server ended with status {status}")
        # A failure after a client has left shows only here.
        if (start := (text := log.read_text()).find("Traceback")) >= 0:
            wrong.append(f"the server logged {text[start : start + 3000]}")
    for problem, count in Counter(wrong).most_common(20):
        print(f"FAILED, {count} times: {problem}")
    sys.exit(1 if wrong else print("Passed"))


if __name__ == "__main__":
    main()
