"""Tracks in-flight requests by id, for cancellation, timeouts and graceful shutdown."""

import asyncio
import math
import re
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager

from spurdog import ConfigError, GenerationHandle
from spurdog.server.http.errors import APIError

FLUSH_SECONDS = 2.0
"""How long a client has to read the rest of its reply after a deadline or the drain."""
MAX_ID_CHARS = 256
CLIENT_ID = re.compile(rf"[ -~]{{1,{MAX_ID_CHARS}}}")


def check_timeout(seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ConfigError(f"The request timeout must be a positive number of seconds, not {seconds!r}.")


class InFlightRequest:
    """One HTTP request. It can be stopped or dropped before it has handles, while its prompts are encoded."""

    def __init__(self, response_id: str, client_id: str | None) -> None:
        self.response_id = response_id
        self.request_id = client_id or response_id
        self.ids: dict[str, int | None] = {response_id: None, self.request_id: None}
        """For each id, the index of the handle that it stops, or None for all of them."""
        self._handles: Sequence[GenerationHandle] = ()
        self._stopped: set[int | None] = set()
        self._dropped = False

    def attach(self, handles: Sequence[GenerationHandle]) -> None:
        # This runs on another thread. Each side writes before it reads, so one of them sees the other.
        self._handles = handles
        if self._dropped:
            self.drop()
        for handle_index in self._stopped.copy():
            self.stop(handle_index)

    def stop(self, handle_index: int | None = None) -> None:
        """Stops every handle, or one. The client still gets the output so far."""
        self._stopped.add(handle_index)
        for handle in (
            self._handles if handle_index is None else self._handles[handle_index : handle_index + 1]
        ):
            handle.stop()

    def drop(self) -> None:
        """Aborts the request and discards its output."""
        self._dropped = True
        for handle in self._handles:
            handle.drop()


class RequestTracker:
    """Only the event loop's thread uses it."""

    def __init__(self, timeout: float | None = None) -> None:
        check_timeout(timeout)
        self.timeout = timeout
        self._by_id: dict[str, InFlightRequest] = {}
        self._accepting, self._count = True, 0

    def __len__(self) -> int:
        return self._count

    @contextmanager
    def track(self, prefix: str, client_id: str | None) -> Iterator[InFlightRequest]:
        """Registers a request. When the block exits, its remaining work is aborted and its ids released."""
        self.check_accepting()
        if client_id and not CLIENT_ID.fullmatch(client_id):
            message = f"X-Request-Id must be 1 to {MAX_ID_CHARS} printable ASCII characters."
            raise APIError(400, message, code="invalid_request_id")
        if client_id:
            self._check_free(client_id)
        in_flight = InFlightRequest(prefix + secrets.token_hex(16), client_id)
        self._by_id.update(dict.fromkeys(in_flight.ids, in_flight))
        self._count += 1
        try:
            yield in_flight
        finally:
            self._count -= 1
            in_flight.drop()
            for name in in_flight.ids:
                del self._by_id[name]

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Interrupts the block with a 504 once the request timeout has passed."""
        try:
            async with asyncio.timeout(self.timeout) as timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            message = (
                f"The request took more than this server's limit of {self.timeout:g} s. "
                "Ask for less, or start it with a larger --request-timeout."
            )
            raise APIError(504, message, code="deadline_exceeded") from None

    def add_ids(self, in_flight: InFlightRequest, ids: Mapping[str, int | None]) -> None:
        """Registers ids from the request's body. Each can cancel the request, or one of its handles."""
        for name, handle_index in ids.items():
            if name not in in_flight.ids:
                self._check_free(name)
                in_flight.ids[name] = handle_index
                self._by_id[name] = in_flight

    def stop(self, name: str) -> None:
        if name not in self._by_id:
            message = f"No request with the id {name[:MAX_ID_CHARS]!r} is in flight. It may have ended."
            raise APIError(404, message, code="request_not_found")
        in_flight = self._by_id[name]
        in_flight.stop(in_flight.ids[name])

    def check_accepting(self) -> None:
        if not self._accepting:
            raise APIError(503, "The server is shutting down. Try another, or later.", code="shutting_down")

    def start_draining(self) -> None:
        self._accepting = False

    def stop_all(self) -> None:
        for in_flight in set(self._by_id.values()):
            in_flight.stop()

    def _check_free(self, name: str) -> None:
        if name in self._by_id:
            message = f"A request with the id {name!r} is in flight. Use a new id, or cancel that one."
            raise APIError(409, message, code="request_id_in_use")
