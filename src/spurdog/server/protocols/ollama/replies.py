"""Ollama's response bodies."""

from datetime import UTC, datetime
from typing import Any, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import json_response
from spurdog.server.protocols.bodies import Provenance


class OllamaReplyMessage(TypedDict):
    role: str
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]


class OllamaReply(Provenance, total=False):
    """A chat's has `message`, and otherwise it has `response`. The durations are in nanoseconds."""

    model: str
    created_at: str
    message: OllamaReplyMessage
    response: str
    thinking: str
    logprobs: list[dict[str, Any]]
    done: bool
    done_reason: str
    context: list[int]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class OllamaEmbeddings(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaEmbedding(TypedDict):
    embedding: list[float]


class OllamaModel(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: dict[str, Any]
    capabilities: list[str]
    expires_at: NotRequired[str]
    size_vram: NotRequired[int]
    context_length: NotRequired[int]


class OllamaModelList(TypedDict):
    models: list[OllamaModel]


class OllamaShown(TypedDict):
    modified_at: str
    details: dict[str, Any]
    model_info: dict[str, Any]
    capabilities: list[str]


class OllamaVersion(TypedDict):
    version: str
    spurdog_version: str


class OllamaStatus(TypedDict):
    status: str


class OllamaError(TypedDict):
    error: str


def error_response(error: APIError) -> Response:
    return json_response(OllamaError(error=str(error)), error.status, error.headers)


def timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


def nanoseconds(seconds: float | None) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(1e9 * (seconds or 0)))
