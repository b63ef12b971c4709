"""The response bodies of /v1/responses. Its errors are those of OpenAI's other routes."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from spurdog.server.protocols.bodies import Provenance

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputItem(TypedDict):
    id: str
    status: ItemStatus


class OutputMessage(OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText | ReasoningText]


class OutputReasoning(OutputItem):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[OutputText | ReasoningText]


class NamedCall(OutputItem):
    call_id: str
    name: str
    namespace: NotRequired[str]


class OutputCall(NamedCall):
    type: Literal["function_call"]
    arguments: str


class OutputCustomCall(NamedCall):
    type: Literal["custom_tool_call"]
    input: str


class OutputSearchCall(OutputItem):
    type: Literal["tool_search_call"]
    call_id: str
    execution: Literal["client"]
    arguments: dict[str, Any]


Call = OutputCall | OutputCustomCall | OutputSearchCall
Item = OutputMessage | OutputReasoning | Call


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseObject(Provenance):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Item]
    usage: NotRequired[ResponseUsage]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    stop_reason: NotRequired[str | int | None]
    # The rest repeats the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: Any
    parallel_tool_calls: bool
    text: dict[str, Any]
    metadata: dict[str, Any]
    store: bool
    previous_response_id: str | None


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ResponseEvent(TypedDict):
    type: str
    sequence_number: int
