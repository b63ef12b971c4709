"""Anthropic's response and error bodies."""

from typing import Any, Literal, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import json_response
from spurdog.server.protocols.bodies import Provenance

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock
StopReason = Literal["end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"]


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class StopFields(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None
    cancelled: NotRequired[bool]


class MessageReply(StopFields, Provenance):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class MessageEvent(TypedDict):
    type: str


class TokenCount(TypedDict):
    input_tokens: int


class MessageErrorDetail(TypedDict):
    type: str
    message: str
    param: str | None
    code: str | None


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail


def error_body(error: APIError) -> MessageError:
    kind, message = _ERROR_TYPES.get(error.status, "invalid_request_error"), str(error)
    if error.code == "context_length_exceeded" and error.param == "messages":
        message = f"prompt is too long: {message}"  # Anthropic has no error codes, so clients match this.
    return {
        "type": "error",
        "error": {"type": kind, "message": message, "param": error.param, "code": error.code},
    }


def error_response(error: APIError) -> Response:
    return json_response(error_body(error), error.status, error.headers)
