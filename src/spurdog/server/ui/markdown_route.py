"""The route that parses a reply's Markdown for the page, without holding up other requests."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import read_body, to_json
from spurdog.server.ui import markdown

MAX_BYTES = 128 * 2**10
MAX_PENDING = 16


def add_route(app: FastAPI) -> None:
    # The parser is Python and holds the GIL, so more threads would only take more time from the engine.
    thread = ThreadPoolExecutor(1, "spurdog-markdown")
    slots = asyncio.Semaphore(MAX_PENDING)
    rest_until = 0.0

    def parse_after_a_rest(body: bytes) -> str:
        """Rests for as long as the last text took, which leaves the GIL free at least half of the time."""
        nonlocal rest_until
        time.sleep(max(0.0, rest_until - time.monotonic()))
        start = time.thread_time()
        try:
            return to_json(markdown.parse(body.decode(errors="replace")))
        except markdown.TooComplexError as error:
            message = f"The Markdown {error}. Show it as plain text."
            raise APIError(422, message, code="markdown_too_complex") from None
        finally:
            rest_until = time.monotonic() + time.thread_time() - start

    @app.post("/static/markdown", include_in_schema=False)
    async def page_markdown(request: Request) -> Response:
        body = await read_body(request)
        if len(body) > MAX_BYTES:
            message = (
                f"The text has {len(body):,} bytes but the limit is {MAX_BYTES:,}. Show it as plain text."
            )
            raise APIError(413, message, code="body_too_large")
        if slots.locked():
            message = f"{MAX_PENDING} texts are already waiting to be parsed. Try again."
            raise APIError(429, message, code="queue_full", headers={"Retry-After": "1"})
        async with slots:
            document = await asyncio.get_running_loop().run_in_executor(thread, parse_after_a_rest, body)
        return Response(document, media_type="application/json")
