"""How requests, and news of them, reach the engine's thread."""

from collections.abc import Iterator
from queue import SimpleQueue

from spurdog.core.fingerprint import Fingerprint
from spurdog.engine.output.stream import Stream
from spurdog.engine.request import RequestState


class Inbox:
    """The engine's lock guards all but `post`."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        """Of the weights that new requests get. It changes only while they are held."""
        self.arriving: dict[Stream, RequestState] = {}
        self.held: dict[Stream, RequestState] = {}
        """Those that came during a hold."""
        self._holders: set[object] = set()
        self._news: SimpleQueue[Stream] = SimpleQueue()

    def add(self, request: RequestState) -> None:
        request.bind(self.fingerprint)
        (self.held if self._holders else self.arriving)[request.stream] = request
        self.post(request.stream)

    def post(self, stream: Stream) -> None:
        """A stream is posted when it arrives, is stopped or dropped, or has its backlog read."""
        self._news.put(stream)

    def take(self) -> Iterator[tuple[Stream, RequestState | None]]:
        """Each posted stream, with its request if that is new. A held one comes only once it has ended."""
        while not self._news.empty():
            stream = self._news.get()
            has_ended = stream.dropped or stream.ended
            yield stream, self.arriving.pop(stream, self.held.pop(stream, None) if has_ended else None)

    def take_all(self) -> list[RequestState]:
        requests = [*self.arriving.values(), *self.held.values()]
        self.arriving, self.held = {}, {}
        return requests

    def hold(self, holder: object) -> None:
        self._holders.add(holder)

    def is_held_by(self, holder: object) -> bool:
        return holder in self._holders

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            requests, self.held = self.held, {}
            for request in requests.values():
                self.add(request)
