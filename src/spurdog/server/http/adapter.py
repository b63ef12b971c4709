"""What a protocol supplies to the request handler."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from starlette.responses import Response

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.http.errors import APIError


class ProtocolAdapter(ABC):
    """Translates one request from a protocol to the Python API, and its outputs back."""

    id_prefix: ClassVar[str]
    keep_alive: ClassVar[str | None] = ": keep-alive\n\n"
    """The event to send on an idle stream, or None if the protocol has none."""
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    task: ClassVar[str] = "generate"
    """Chooses the model of a request that names none."""
    stream: bool
    keep_loaded: float | None = None
    """How long a model that was loaded on demand should stay, in seconds, if the request says."""
    load_seconds: float = 0.0
    """How long the request waited for its model. The handler sets it."""

    @abstractmethod
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        """Validates the request. This and `submit` run off the event loop."""

    def ids(self) -> Mapping[str, int | None]:
        """Request ids from the body, each with the index of the handle that it cancels, or None for all."""
        return {}

    @abstractmethod
    def submit(self) -> Sequence[GenerationHandle]:
        """Submits every prompt or none. Outputs are numbered consecutively across the handles."""

    async def read_all(self, handles: Sequence[GenerationHandle]) -> Sequence[GenerationOutput]:
        """The outputs of a request that doesn't stream."""
        return [output for handle in handles for output in await handle.aread_all()]

    @abstractmethod
    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        """The response to a request that doesn't stream."""

    @abstractmethod
    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterable[str]:
        """The events for the latest outputs, in parts of any size. There may be none."""

    @abstractmethod
    def render_final_events(self, failure: APIError | None) -> str:
        """The events that end a stream, normally or with an error."""

    @staticmethod
    @abstractmethod
    def render_error(error: APIError) -> Response:
        """The response to a request that failed before any headers were sent."""
