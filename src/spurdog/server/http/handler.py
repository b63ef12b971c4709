"""The request handler that every protocol shares: parsing, submitting, streaming and disconnects."""

import asyncio
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spurdog import GenerationHandle, HandleDroppedError
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError
from spurdog.server.http.in_flight import FLUSH_SECONDS, InFlightRequest, RequestTracker
from spurdog.server.http.merge import merged_reads
from spurdog.server.http.registry import Found, ModelRegistry
from spurdog.server.http.request_log import add_log_fields, metric_fields
from spurdog.server.http.threads import RequestThreads
from spurdog.server.http.wire import connection_of, parse_object, read_body
from spurdog.server.http.writing import BodyWriter, wait_for_disconnect

KEEP_ALIVE_SECONDS = 1.0
"""An idle stream gets a keep-alive this often, since a proxy notices a lost client only when it writes."""
MAX_UNREAD = 2**13
"""In tokens and logprobs. A stream pauses while its client is this far behind."""
MAX_REPLY = 2**23
"""In the same unit, for a reply that doesn't stream."""
MANY_REQUESTS, CHUNK_SECONDS = 32, 0.00015
"""Among more requests than this, a stream rests this long for each between its chunks, so its tokens merge.

A GPU makes tokens faster than they can be sent one by one, and sending takes the GIL from the engine.
"""


class RequestHandler(Response):
    """Runs one generation request. As a `Response` it gets the connection, so it sees a disconnect."""

    def __init__(
        self,
        models: ModelRegistry,
        tracker: RequestTracker,
        threads: RequestThreads,
        adapter_class: type[ProtocolAdapter],
    ) -> None:
        super().__init__()
        self._models, self._tracker, self._threads = models, tracker, threads
        self._adapter_class = adapter_class

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, timeout = asyncio.get_running_loop(), self._tracker.timeout
        deadline = timeout and loop.time() + timeout
        # The last bytes are sent after the request id is released, so the client can reuse the id at once.
        send_the_rest = await self._generate(scope, receive, send)
        try:
            async with asyncio.timeout_at(deadline and max(deadline, loop.time()) + FLUSH_SECONDS):
                await send_the_rest()
        except ClientDisconnect:
            pass
        except TimeoutError:
            add_log_fields(scope, error="deadline_exceeded")
            if connection := connection_of(scope):
                connection.abort()
                await wait_for_disconnect(receive)

    async def _generate(self, scope: Scope, receive: Receive, send: Send) -> Callable[[], Awaitable[None]]:
        """Returns what sends the rest of the response."""
        request = Request(scope, receive)
        in_flight = events = None
        try:
            client_id = request.headers.get("x-request-id")
            with self._tracker.track(self._adapter_class.id_prefix, client_id) as in_flight:
                async with (
                    self._tracker.deadline(),
                    self._submitted(request, in_flight) as (adapter, handles),
                ):
                    if adapter.stream:
                        events = _EventStream(send, adapter.stream_type, in_flight.request_id, self._tracker)
                        await events.send_outputs(adapter, handles)
                        return partial(events.finish, adapter.render_final_events(None))
                    response = adapter.render_response(await adapter.read_all(handles))
        except (ClientDisconnect, HandleDroppedError):
            add_log_fields(scope, error="client_left")
            if events:
                return partial(events.finish, "")
            # Nobody will read it, but middleware fails if there is no response at all.
            response = Response(status_code=499)
        except Exception as error:
            api_error = APIError.of(error)
            add_log_fields(scope, error=api_error.code or "invalid_request")
            if events:
                return partial(events.finish, adapter.render_final_events(api_error))
            response = self._adapter_class.render_error(api_error)
        if in_flight is not None:
            response.headers["X-Request-Id"] = in_flight.request_id
        return partial(response, scope, receive, send)

    @asynccontextmanager
    async def _submitted(
        self, request: Request, in_flight: InFlightRequest
    ) -> AsyncIterator[tuple[ProtocolAdapter, Sequence[GenerationHandle]]]:
        """Submits the request. Within the block its model stays loaded, and its client is watched."""
        body = await read_body(request)
        offload = partial(self._threads.run, len(body))
        with background_task(_drop_on_disconnect(request.receive, in_flight)) as client_gone:
            fields, found = await offload(partial(self._parse, body))
            del body
            add_log_fields(request.scope, model=found.name)
            asked_at = time.monotonic()
            async with self._models.using(found, client_gone) as in_use:
                load_seconds = time.monotonic() - asked_at
                adapter = await offload(
                    partial(self._adapter_class, in_use.llm, in_flight.response_id, fields)
                )
                del fields
                adapter.load_seconds, in_use.keep_loaded = load_seconds, adapter.keep_loaded
                self._tracker.add_ids(in_flight, adapter.ids())
                handles = await offload(partial(_submit, in_flight, adapter))
                try:
                    yield adapter, handles
                finally:
                    add_log_fields(request.scope, **metric_fields([each.get_metrics() for each in handles]))

    def _parse(self, body: bytes) -> tuple[dict[str, Any], Found]:
        fields = parse_object(body)
        return fields, self._models.find(fields.get("model"), self._adapter_class.task)


class _EventStream:
    """Events, unbuffered: while a slow client blocks a write, the handle merges its outputs."""

    def __init__(self, send: Send, media_type: str, request_id: str, tracker: RequestTracker) -> None:
        headers = [
            (b"content-type", media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", request_id.encode()),
        ]
        self._writer = BodyWriter(send, 200, headers)
        self._turn, self._tracker = asyncio.Lock(), tracker

    async def send_outputs(self, adapter: ProtocolAdapter, handles: Sequence[GenerationHandle]) -> None:
        await self._writer.send_head()
        with background_task(self._keep_alive(adapter.keep_alive)) if adapter.keep_alive else nullcontext():
            async with aclosing(merged_reads(handles)) as reads:
                async for outputs in reads:
                    async with self._turn:
                        await self._writer.write(adapter.render_events(outputs))
                    if (count := len(self._tracker)) > MANY_REQUESTS and not any(
                        each.finish_reason for each in outputs.values()
                    ):
                        await asyncio.sleep(count * CHUNK_SECONDS)

    async def finish(self, events: str) -> None:
        await self._writer.write([events], last=True)

    async def _keep_alive(self, text: str) -> None:
        # One slow timer a stream costs less than a time-out on every token.
        with suppress(ClientDisconnect):
            while True:
                writes = self._writer.writes
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if writes == self._writer.writes and not self._turn.locked():
                    async with self._turn:
                        await self._writer.write([text])


def _submit(in_flight: InFlightRequest, adapter: ProtocolAdapter) -> Sequence[GenerationHandle]:
    handles = adapter.submit()
    for handle in handles:
        handle.limit_unread(MAX_UNREAD // len(handles) if adapter.stream else MAX_REPLY)
    in_flight.attach(handles)
    return handles


async def _drop_on_disconnect(receive: Receive, in_flight: InFlightRequest) -> None:
    await wait_for_disconnect(receive)
    in_flight.drop()


@contextmanager
def background_task(work: Coroutine[None, None, None]) -> Iterator[asyncio.Task[None]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
