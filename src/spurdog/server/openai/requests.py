"""What OpenAI's clients may send. The values of generating options are checked by the Python API."""

from collections.abc import Mapping
from reprlib import repr as brief
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation
from typing_extensions import TypedDict

from spurdog.server.refusals import Refusal

MAX_MESSAGES = 16384
MAX_TOP_LOGPROBS = 100

# Options of OpenAI, vLLM and llama.cpp that would change the reply, with the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(["n", "best_of", "num_beams"], (1,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_tokens", "mirostat", "priority"], (0,)),
    **dict.fromkeys(["repetition_penalty", "repeat_penalty", "length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["logit_bias", "chat_template_kwargs", "structured_outputs"], ({},)),
    **dict.fromkeys(["tools", "functions", "documents", "stop_token_ids", "bad_words"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["echo", "store", "use_beam_search", "return_token_ids"], (False,)),
    **dict.fromkeys(["continue_final_message", "include_stop_str_in_output"], (False,)),
    "return_tokens_as_token_ids": (False,),
    **dict.fromkeys(["add_generation_prompt", "skip_special_tokens", "cache_prompt"], (True,)),
    **dict.fromkeys(["suffix", "grammar"], ("",)),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "n_predict": (-1,),
    **dict.fromkeys(["audio", "web_search_options", "chat_template", "json_schema", "cache_salt"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids"], ()),
}


def refuse_unsupported(fields: Mapping[str, Any], also: Mapping[str, tuple[object, ...]]) -> None:
    for name, value in fields.items():
        neutral = also.get(name, _UNSUPPORTED.get(name))
        if neutral is not None and value not in neutral:
            message = f"This route doesn't support {name}={brief(value)}. Leave {name} out."
            raise Refusal(400, message, code="unsupported_parameter", param=name)


def _describe_unsupported(schema: dict[str, Any]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        schema["properties"][name] = {"enum": [*neutral, None], "description": "No other value is supported."}


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = Field(None, description="Ends the stream with a chunk that has `usage`.")
    continuous_usage_stats: bool | None = Field(None, description="Puts the usage so far in every chunk.")


class GenerationRequest(BaseModel):
    model_config = ConfigDict(strict=True, json_schema_extra=_describe_unsupported)

    model: str | None = Field(None, description="Any name, or none: this server has one model.")
    max_tokens: int | None = Field(None, ge=1, description="By default, up to the end of the context.")
    max_completion_tokens: int | None = Field(None, ge=1, description="Takes the place of `max_tokens`.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 mean no limit.")
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class CompletionRequest(GenerationRequest):
    # Skipped here because a union would report one error for each element of a long list.
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        examples=["Once upon a time"]
    )
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = Field(
        None, ge=0, le=MAX_TOP_LOGPROBS, description="Asks for logprobs, with this many alternatives."
    )


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[TextPart] | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[list[dict[str, Any]] | None]
    tool_call_id: NotRequired[str | None]


class ChatRequest(GenerationRequest):
    messages: list[SkipValidation[Message]] = Field(
        max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "What is the capital of France?"}]]
    )
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="Needs `logprobs`.")
