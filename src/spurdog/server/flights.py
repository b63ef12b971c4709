"""The requests in flight, by id: what cancelling and draining act on."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from spurdog import GenerationHandle
from spurdog.server.refusals import Refusal

MAX_ID_CHARS = 256
_CLIENT_ID = re.compile(rf"[ -~]{{1,{MAX_ID_CHARS}}}")


class Flight:
    """One HTTP request. It can be stopped or dropped before it has a handle, while its prompt is encoded."""

    def __init__(self, response_id: str, client_id: str | None) -> None:
        self.response_id = response_id
        self.request_id = client_id or response_id
        self._handle: GenerationHandle | None = None
        self._stopped = False
        self._dropped = False

    def attach(self, handle: GenerationHandle) -> None:
        # This runs on another thread. Each side writes before it reads, so one of them sees the other.
        self._handle = handle
        if self._dropped:
            handle.drop()
        elif self._stopped:
            handle.stop()

    def stop(self) -> None:
        """Ends the work. The client gets what there is."""
        self._stopped = True
        if self._handle is not None:
            self._handle.stop()

    def drop(self) -> None:
        """Ends the work, with nobody left to read it."""
        self._dropped = True
        if self._handle is not None:
            self._handle.drop()


class Flights:
    """Only the event loop's thread uses it."""

    def __init__(self) -> None:
        self._by_id: dict[str, Flight] = {}
        self._admitting = True

    def __bool__(self) -> bool:
        return bool(self._by_id)

    @contextmanager
    def open(self, prefix: str, client_id: str | None) -> Iterator[Flight]:
        """However the block is left, the work ends and the ids are free again."""
        self.check_admitting()
        if client_id and not _CLIENT_ID.fullmatch(client_id):
            message = f"X-Request-Id must be 1 to {MAX_ID_CHARS} printable ASCII characters."
            raise Refusal(400, message, code="invalid_request_id")
        if client_id in self._by_id:
            message = f"A request with the id {client_id!r} is in flight. Use a new id, or cancel that one."
            raise Refusal(409, message, code="request_id_in_use")
        flight = Flight(prefix + secrets.token_hex(16), client_id)
        ids = {flight.response_id, flight.request_id}
        self._by_id.update(dict.fromkeys(ids, flight))
        try:
            yield flight
        finally:
            flight.drop()
            for name in ids:
                del self._by_id[name]

    def find(self, name: str) -> Flight:
        if name not in self._by_id:
            message = f"No request with the id {name[:MAX_ID_CHARS]!r} is in flight. It may have ended."
            raise Refusal(404, message, code="request_not_found")
        return self._by_id[name]

    def check_admitting(self) -> None:
        if not self._admitting:
            raise Refusal(503, "The server is shutting down. Try another, or later.", code="shutting_down")

    def admit_no_more(self) -> None:
        self._admitting = False

    def stop_all(self) -> None:
        for flight in self._by_id.values():
            flight.stop()
