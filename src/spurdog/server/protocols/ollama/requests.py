"""Ollama's request bodies, and their translation to chat messages and options."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SkipValidation

from spurdog import LLM
from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import validate
from spurdog.server.protocols.bodies import (
    MAX_MESSAGES,
    NeutralValues,
    RequestBody,
    StrictModel,
    read_seed,
    reasoning_variables,
    unsupported,
    with_defaults,
)
from spurdog.server.protocols.conversation import image_part
from spurdog.server.protocols.openai.requests import MAX_TOP_LOGPROBS

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}
_UNSUPPORTED = {"typical_p": 1, "tfs_z": 1, "mirostat": 0}
"""Each with the value that has no effect."""
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_DURATION_PART = rf"(\d{{1,18}}(?:\.\d{{1,18}})?)({'|'.join(filter(None, _UNITS))}|$)"


def _seconds(duration: float | str) -> float:
    """A number, or Go's spelling such as "1h30m". A negative one is for ever."""
    if isinstance(duration, str):
        if not re.fullmatch(f"[-+]?(?:{_DURATION_PART}){{1,8}}", duration):
            raise ValueError('it should be seconds, or a duration such as "5m"')
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_DURATION_PART, duration))
        duration = -seconds if duration.startswith("-") else seconds
    return math.inf if duration < 0 else duration


class OllamaOptions(BaseModel):
    """Not strict, since settings dialogs send whole numbers as floats."""

    num_predict: int | None = Field(
        None, ge=-2, description="By default or if negative, up to the context's end."
    )
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: SkipValidation[list[str] | None] = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    typical_p: float | None = Field(None, description="Only 1 is supported.")
    tfs_z: float | None = Field(None, description="Only 1 is supported.")
    mirostat: int | None = Field(None, description="Only 0 is supported.")


PARAM_NAMES = {
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
    "response_format": "format",
}


class OllamaRequest(RequestBody):
    neutral_values: ClassVar[NeutralValues] = {"_debug_render_only": (False,)}

    keep_alive: Annotated[float | str, AfterValidator(_seconds)] | None = Field(
        None, description="How long a model that was loaded on demand stays after this request."
    )

    @property
    def keep_loaded(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)


class OllamaGeneration(OllamaRequest):
    stream: bool = True
    options: OllamaOptions = Field(default_factory=OllamaOptions.model_construct)
    format: Literal["", "json"] | dict[str, Any] = Field("", description="`json`, or a JSON schema.")
    think: bool | str | None = Field(None, description="Whether to reason, or a level such as `low`.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def sampling_options(self, llm: LLM) -> dict[str, Any]:
        options = dict(self.options)
        for name, neutral in _UNSUPPORTED.items():
            if (value := options.pop(name)) not in (None, neutral):
                raise unsupported(f"options.{name}", value, "Leave it out.")
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        longest = options.pop("num_predict")
        options["max_tokens"] = None if longest is None or longest < 0 else longest
        options["repetition_penalty"], options["seed"] = (
            options.pop("repeat_penalty"),
            read_seed(options["seed"]),
        )
        options["top_logprobs"] = self.top_logprobs if self.logprobs else None
        if self.format != "":
            schema = None if self.format == "json" else self.format
            options["response_format"] = {"type": "json_object", "schema": schema}
        return with_defaults(llm, options, _DEFAULTS)

    def template_options(self, llm: LLM) -> dict[str, Any]:
        """As in Ollama, a model that can reason does so unless it is told not to."""
        if self.think and not llm.details.reasons:
            raise APIError(400, f'"{llm.name}" does not support thinking. Leave think out.', param="think")
        if isinstance(self.think, str):
            return {"chat_template_kwargs": reasoning_variables(self.think)}
        return {"chat_template_kwargs": {"enable_thinking": llm.details.reasons and self.think is not False}}


class OllamaFunction(StrictModel):
    name: str
    arguments: dict[str, Any] | str = Field({})


class OllamaCall(StrictModel):
    id: str | None = None
    function: OllamaFunction


class OllamaMessage(StrictModel):
    role: Annotated[str, AfterValidator(str.lower)]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = Field(None, fail_fast=True, description="In base64.")
    tool_calls: list[OllamaCall] | None = Field(None, max_length=512, fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatRequest(OllamaGeneration):
    messages: list[SkipValidation[OllamaMessage]] = Field(
        [], max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Name a shark."}]]
    )
    tools: list[Any] = Field([])
    truncate: bool = Field(
        True, description="Leaves out the oldest turns of a conversation that is too long."
    )

    def chat_messages(self) -> list[dict[str, Any]]:
        """Calls may lack ids, which templates need. A result belongs to the first open call of its tool."""
        messages, open_calls = [], list[dict[str, Any]]()
        for n, fields in enumerate(self.messages):
            own = validate(OllamaMessage, fields, ("messages", n))
            message = {"role": own.role, "content": content_of(own.content or "", own.images or ())}
            if own.tool_calls:
                message["tool_calls"] = calls = [
                    {"id": call.id or f"call_{n}_{m}", "type": "function", "function": dict(call.function)}
                    for m, call in enumerate(own.tool_calls)
                ]
                open_calls = list(calls)
            elif own.role == "tool":
                call = _take_call(open_calls, own)
                message["tool_call_id"] = call["id"] if call else own.tool_call_id
                message["name"] = call["function"]["name"] if call else own.tool_name
            messages.append({**message, "reasoning_content": own.thinking or None})
        return messages

    def chat_tools(self) -> list[Any]:
        return [
            {**tool, "type": tool.get("type") or "function"} if isinstance(tool, dict) else tool
            for tool in self.tools
        ]


class OllamaGenerateRequest(OllamaGeneration):
    prompt: str = Field("", examples=["Name a shark."])
    suffix: str = Field("", description="The reply fills the gap between the prompt and this.")
    system: str = ""
    images: list[str] = Field([], fail_fast=True, description="In base64.")
    raw: bool = Field(False, description="Uses no chat template.")
    template: Annotated[
        Literal["", "{{.Prompt}}"], BeforeValidator(lambda text: str(text).replace(" ", ""))
    ] = Field("", description="Only `{{ .Prompt }}`, which is `raw`.")
    context: list[int] = Field([], fail_fast=True, description="From an earlier reply, to go on from there.")


class OllamaEmbedRequest(OllamaRequest):
    input: SkipValidation[str | list[str]] = Field("", examples=["A small shark"])
    truncate: bool = True
    dimensions: int = Field(0, ge=0, description="0 means all.")


class OllamaEmbeddingsRequest(OllamaRequest):
    prompt: str = Field("", examples=["A small shark"])


class OllamaModelRequest(RequestBody):
    neutral_values: ClassVar[NeutralValues] = {}

    name: str | None = Field(None, description="The older name of `model`.")


def content_of(text: str, images: Sequence[str]) -> Any:
    parts = [image_part(f"data:;base64,{each}") for each in images]
    return [*parts, {"type": "text", "text": text}] if parts else text


def _take_call(open_calls: list[dict[str, Any]], result: OllamaMessage) -> dict[str, Any] | None:
    by_id = (n for n, call in enumerate(open_calls) if call["id"] == result.tool_call_id)
    by_name = (
        n for n, call in enumerate(open_calls) if result.tool_name in (None, "", call["function"]["name"])
    )
    index = next(chain(by_id, by_name), None)
    return None if index is None else open_calls.pop(index)
