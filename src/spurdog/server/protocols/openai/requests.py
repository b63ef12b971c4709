"""The request bodies of chat and completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import BeforeValidator, Field, SkipValidation
from typing_extensions import TypedDict

from spurdog.server.protocols.bodies import (
    MAX_MESSAGES,
    SamplingFields,
    StrictModel,
    TemplateFields,
    read_limit,
    reasoning_variables,
    unsupported,
)

MAX_TOP_LOGPROBS = 100


class StreamOptions(StrictModel):
    include_usage: bool | None = Field(None, description="Ends the stream with a chunk that has `usage`.")
    continuous_usage_stats: bool | None = Field(None, description="Puts the usage so far in every chunk.")


class GenerationRequest(SamplingFields):
    hints: ClassVar[Mapping[str, str]] = {
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
        **{f"guided_{kind}": "Use structured_outputs." for kind in ("json", "regex", "choice", "grammar")},
    }

    max_tokens: int | None = Field(None, ge=-1, description="By default or with -1, up to the context's end.")
    n_predict: int | None = Field(None, ge=-1, description="llama.cpp's `max_tokens`.")
    max_completion_tokens: int | None = Field(None, ge=-1, description="Takes the place of `max_tokens`.")
    n: int = Field(1, ge=1, description="Choices for each prompt.")
    best_of: int | None = Field(None, description="Only 1 or the value of `n` is supported.")
    stop: SkipValidation[str | list[str] | None] = None
    response_format: dict[str, Any] | None = Field(None, examples=[{"type": "json_object"}])
    return_token_ids: bool = Field(False, description="Adds `prompt_token_ids` and `token_ids`.")
    return_tokens_as_token_ids: bool = Field(False, description="Logprobs name a token like `token_id:7`.")
    prompt_logprobs: int | None = Field(
        None, ge=0, le=MAX_TOP_LOGPROBS, description="Scores the prompt, with this many alternatives."
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] | None = (
        None
    )
    stream_options: StreamOptions | None = None

    def options(self) -> dict[str, Any]:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", self.best_of, "Ask for n choices with logprobs, and pick one.")
        limits = map(read_limit, (self.max_completion_tokens, self.max_tokens, self.n_predict))
        return {
            **self.sampling_options(),
            "max_tokens": next((each for each in limits if each is not None), None),
            "n": self.n,
            "stop": self.stop,
            "response_format": self.response_format,
            "prompt_logprobs": self.prompt_logprobs,
            "logprobs_mode": self.logprobs_mode,
        }


class CompletionRequest(GenerationRequest):
    # Skipped here because a union would report one error for each element of a long list.
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        examples=["Once upon a time"]
    )
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = Field(
        None, ge=0, le=MAX_TOP_LOGPROBS, description="Asks for logprobs, with this many alternatives."
    )
    suffix: str | None = Field(None, description="The reply fills the gap between the prompt and this.")
    echo: bool = Field(False, description="Starts each choice, and its logprobs, with the prompt.")
    add_special_tokens: bool = Field(True, description="Whether a text prompt gets the tokenizer's BOS.")


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict):
    url: str
    detail: NotRequired[Literal["auto", "low", "high"]]


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[TextPart | ImagePart] | None]
    name: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[dict[str, Any]] | None]
    tool_call_id: NotRequired[str | None]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    strict: NotRequired[bool]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class ChatPromptFields(TemplateFields):
    """The fields besides `messages` that affect a conversation's prompt."""

    tools: list[SkipValidation[Tool]] | None = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | dict[str, Any] | None] = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = Field(None, description="Given to the template. `none` stops thinking.")

    def prompt_options(self) -> dict[str, Any]:
        return {
            **self.template_options(**reasoning_variables(self.reasoning_effort)),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": self.add_generation_prompt,
        }


class ChatRequest(GenerationRequest, ChatPromptFields):
    messages: list[SkipValidation[Message]] = Field(
        max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "What is the capital of France?"}]]
    )
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="Needs `logprobs`.")
