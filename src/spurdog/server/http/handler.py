"""The request handler that every protocol shares: parsing, submitting, streaming and disconnects."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spurdog import LLM, GenerationHandle, GenerationOutput, HandleDroppedError
from spurdog.server.http.errors import APIError
from spurdog.server.http.in_flight import FLUSH_SECONDS, InFlightRequest, RequestTracker
from spurdog.server.http.merge import merged_reads
from spurdog.server.http.request_log import add_log_fields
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


class ProtocolAdapter(ABC):
    """Translates one request from a protocol to the Python API, and its outputs back."""

    id_prefix: ClassVar[str]
    keep_alive: ClassVar[str | None] = ": keep-alive\n\n"
    """The event to send on an idle stream, or None if the protocol has none."""
    stream: bool

    @abstractmethod
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        """Validates the request. This and `submit` run off the event loop."""

    def ids(self) -> Mapping[str, int | None]:
        """Request ids from the body, each with the index of the handle that it cancels, or None for all."""
        return {}

    @abstractmethod
    def submit(self) -> Sequence[GenerationHandle]:
        """Submits every prompt or none. Outputs are numbered consecutively across the handles."""

    @abstractmethod
    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        """The response to a request that doesn't stream."""

    @abstractmethod
    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterable[str]:
        """The server-sent events for the latest outputs, in parts of any size. There may be none."""

    @abstractmethod
    def render_final_events(self, failure: APIError | None) -> str:
        """The events that end a stream, normally or with an error."""

    @staticmethod
    @abstractmethod
    def render_error(error: APIError) -> Response:
        """The response to a request that failed before any headers were sent."""


class RequestHandler(Response):
    """Runs one generation request. As a `Response` it gets the connection, so it sees a disconnect."""

    def __init__(
        self,
        find: Callable[[object], LLM],
        tracker: RequestTracker,
        threads: RequestThreads,
        adapter_class: type[ProtocolAdapter],
    ) -> None:
        super().__init__()
        self._find, self._tracker, self._threads, self._adapter_class = find, tracker, threads, adapter_class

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
            with self._tracker.track(
                self._adapter_class.id_prefix, request.headers.get("x-request-id")
            ) as in_flight:
                async with self._tracker.deadline():
                    body = await read_body(request)
                    offload = partial(self._threads.run, len(body))
                    with _background_task(_drop_on_disconnect(receive, in_flight)):
                        adapter = await offload(partial(self._parse_request, scope, in_flight, body))
                        del body
                        self._tracker.add_ids(in_flight, adapter.ids())
                        handles = await offload(partial(_submit, in_flight, adapter))
                        if adapter.stream:
                            events = _EventStream(send, in_flight.request_id, self._tracker)
                            await events.send_outputs(adapter, handles)
                            return partial(events.finish, adapter.render_final_events(None))
                        outputs = [output for handle in handles for output in await handle.aread_all()]
                        response = adapter.render_response(outputs)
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

    def _parse_request(self, scope: Scope, in_flight: InFlightRequest, body: bytes) -> ProtocolAdapter:
        fields = parse_object(body)
        llm = self._find(fields.get("model"))
        add_log_fields(scope, model=llm.name)
        return self._adapter_class(llm, in_flight.response_id, fields)


class _EventStream:
    """Server-sent events, unbuffered: while a slow client blocks a write, the handle merges its outputs."""

    def __init__(self, send: Send, request_id: str, tracker: RequestTracker) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", request_id.encode()),
        ]
        self._writer = BodyWriter(send, 200, headers)
        self._turn, self._tracker = asyncio.Lock(), tracker

    async def send_outputs(self, adapter: ProtocolAdapter, handles: Sequence[GenerationHandle]) -> None:
        await self._writer.send_head()
        with _background_task(self._keep_alive(adapter.keep_alive)) if adapter.keep_alive else nullcontext():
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
def _background_task(work: Coroutine[None, None, None]) -> Iterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
