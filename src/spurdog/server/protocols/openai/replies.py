"""OpenAI's response bodies. They type-check the code that builds them, and give the OpenAPI schema."""

from collections.abc import Iterable
from typing import Generic, Literal, NotRequired, TypeVar

from starlette.responses import Response
from typing_extensions import TypedDict

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import json_response
from spurdog.server.protocols.bodies import Provenance

_Choice = TypeVar("_Choice")


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class ChoiceBase(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int]]


class TextLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: list[float | None]
    top_logprobs: Iterable[dict[str, float] | None]
    text_offset: Iterable[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = Iterable[dict[str, RankedLogprob] | None]
"""For each token of the prompt, itself and its alternatives by id. The first has none."""


class TextChoice(ChoiceBase):
    text: str
    logprobs: TextLogprobs | None
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    seed: NotRequired[int]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: Iterable[ChosenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class Call(TypedDict, total=False):
    """In a stream it has an `index`, and only its first piece has its id, type and name."""

    index: int
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Call]]


class ChatChoice(ChoiceBase):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class Delta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[Call]


class DeltaChoice(ChoiceBase):
    delta: Delta
    logprobs: ChatLogprobs | None


class Reply(Provenance, Generic[_Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[_Choice]
    usage: NotRequired[Usage | None]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Reply[TextChoice]):
    pass


class ChatCompletion(Reply[ChatChoice]):
    pass


class ChatCompletionChunk(Reply[DeltaChoice]):
    pass


class Model(TypedDict):
    """It has both OpenAI's fields and Anthropic's, since the two share the route."""

    id: str
    object: Literal["model"]
    created: int
    parent: str | None
    owned_by: str
    max_model_len: int
    task: Literal["generate", "embed", "rerank"]
    input_modalities: list[Literal["text", "image"]]
    type: Literal["model"]
    lifecycle: Literal["active"]
    display_name: str
    created_at: str
    max_input_tokens: int
    max_tokens: int
    system_fingerprint: str | None
    fingerprint: dict[str, object] | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    first_id: str | None
    last_id: str | None


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


def error_body(error: APIError) -> Error:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    if error.status >= 500:
        kind = "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: APIError) -> Response:
    return json_response(error_body(error), error.status, error.headers)
