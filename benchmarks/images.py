"""Measures the time to the first token with one image, through HTTP, taking the servers in turn.

    python benchmarks/images.py spurdog=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080

Each round has a new picture, and then a second question about it. Servers that cut a picture into different
crops do different work, so the prompts' lengths are shown too.
"""

import base64
import io
import json
import statistics
import time
from collections import defaultdict

import numpy as np
from PIL import Image
from serving import in_turn, make_parser, run

from spurdog.bench.load import table
from spurdog.bench.remote import Remote

QUESTIONS = {
    "A new image, ms": "What is in this picture?",
    "A second question, ms": "Which colour is commonest?",
}


def new_picture(width: int, height: int) -> str:
    file, colours = io.BytesIO(), np.random.default_rng().integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((width, height)).save(file, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


async def ask(server: Remote, url: str, question: str) -> tuple[float, int]:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    fields = {"model": server.model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start = time.perf_counter()
    reply = json.loads(await (await server.open("/chat/completions", fields)).body())
    return 1000 * (time.perf_counter() - start), reply["usage"]["prompt_tokens"]


async def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", nargs=2, type=int, default=[1024, 768], metavar=("WIDTH", "HEIGHT"))
    args = parser.parse_args()
    servers = [await Remote(name, url).connect() for name, url in args.servers]
    times, tokens = defaultdict(list), {}
    for repeat in range(-1, args.repeats):
        url = new_picture(*args.size)
        for server in in_turn(servers, repeat):
            for label, question in QUESTIONS.items():
                milliseconds, tokens[server.name] = await ask(server, url, question)
                times[label, server.name] += [milliseconds] * (repeat >= 0)  # The first round warms up.
    lines = [["", *(server.name for server in servers), "Against the best"]]
    for label in QUESTIONS:
        ours, *others = row = [statistics.median(times[label, server.name]) for server in servers]
        lines.append(
            [label, *(f"{each:,.0f}" for each in row), f"{min(others) / ours:.2f}x" if others else ""]
        )
    print(table([*lines, ["Prompt tokens", *(str(tokens[server.name]) for server in servers), ""]]))


if __name__ == "__main__":
    run(main)
