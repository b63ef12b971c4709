"""Renders and sends a large reply a piece at a time, so that it neither stalls others nor sits in memory."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from spurdog.server.http.wire import to_json

PIECE_CHARS, MAX_PIECE_CHARS = 2**16, 2**20
"""Past the first, a piece ends with its event. Only past the second is an event, or a JSON reply, cut."""
_SLICE_SECONDS = 0.002
"""After rendering for this long, a writer rests for as long, since the engine needs the GIL too."""
_SLICE_ITEMS = 4096


@dataclass(frozen=True, slots=True)
class Encoded:
    """JSON that is already text."""

    text: str


def json_parts(value: object) -> Iterator[str]:
    """Encodes JSON in which an iterator stands for a list, whose items are made only as they are needed."""
    if isinstance(value, Encoded):
        yield value.text
        return
    try:
        whole = to_json(value)
    except TypeError:
        if not isinstance(value, dict | list | Iterator):
            raise
    else:
        yield whole
        return
    if isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{to_json(key)}:"
            yield from json_parts(item)
        yield "}"
    else:
        yield "["
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from json_parts(item)
        yield "]"


def in_slices(items: Iterable[object], size: int = _SLICE_ITEMS) -> Iterator[Encoded]:
    """Stands for a long list in `json_parts`, which would encode each item by itself."""
    rest = iter(items)
    while some := list(islice(rest, size)):
        yield Encoded(to_json(some)[1:-1])


class BodyWriter:
    """Sends a response. Its head goes with the first piece, so a body of one piece has a Content-Length."""

    def __init__(self, send: Send, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.writes = 0
        self._is_writing = False
        self._send = send
        self._head: Message | None = {"type": "http.response.start", "status": status, "headers": headers}
        self._parts: Iterator[str] = iter(())
        self._unsent: list[str] = []

    async def send_head(self) -> None:
        if head := self._head:
            self._head = None
            await self._deliver(head)

    async def write(self, parts: Iterable[str], *, last: bool = False) -> None:
        """What a cancelled call left is sent first, so that an error never lands inside an event."""
        self._parts = chain(self._parts, parts) if self._is_writing else iter(parts)
        self._is_writing, unsent = True, self._unsent
        size, since = sum(map(len, unsent)), time.perf_counter()
        for part in self._parts:
            size += len(part)
            unsent.append(part)
            if (busy := time.perf_counter() - since) > _SLICE_SECONDS:
                await asyncio.sleep(min(busy, _SLICE_SECONDS))
                since = time.perf_counter()
            if size > (PIECE_CHARS if part.endswith("\n\n") else MAX_PIECE_CHARS):
                await self._send_piece(last=False)
                size = 0
        if unsent or last:
            await self._send_piece(last)
        self._is_writing = False

    async def _send_piece(self, last: bool) -> None:
        self._unsent[:] = ["".join(self._unsent)]  # Many small strings take several times the memory.
        body = self._unsent[0].encode()
        if self._head and last:
            self._head["headers"].append((b"content-length", str(len(body)).encode()))
        await self.send_head()
        self.writes += 1
        await self._deliver({"type": "http.response.body", "body": body, "more_body": not last})
        self._unsent.clear()

    async def _deliver(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:  # How some ASGI servers say that the client has gone.
            raise ClientDisconnect from None


class LargeJsonResponse(Response):
    """Its value is anything that `json_parts` takes."""

    media_type = "application/json"

    def __init__(self, value: object) -> None:
        super().__init__()
        del self.headers["content-length"]
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Most servers ignore writes to a client that has gone, so watch for that.
        gone = asyncio.ensure_future(wait_for_disconnect(receive))
        try:
            parts = takewhile(lambda _: not gone.done(), json_parts(self._value))
            with suppress(ClientDisconnect):
                await BodyWriter(send, self.status_code, self.raw_headers).write(parts, last=True)
        finally:
            gone.cancel()


async def wait_for_disconnect(receive: Receive) -> None:
    # A blocking receive, since `Request.is_disconnected` never sees it behind a BaseHTTPMiddleware.
    while (await receive())["type"] != "http.disconnect":
        pass
