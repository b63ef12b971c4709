"""The request body of /v1/responses."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import validate
from spurdog.server.protocols.bodies import (
    KNOWN_OPTIONS,
    MAX_MESSAGES,
    NeutralValues,
    SamplingFields,
    StrictModel,
    TemplateFields,
    read_limit,
    reasoning_variables,
    unsupported,
)
from spurdog.server.protocols.responses.items import InputItem, InputReference
from spurdog.server.protocols.responses.store import ResponseStore
from spurdog.server.protocols.responses.tools import AllowedTools, NamedFunction, Tool, Toolbox

_NO_LOGPROBS = "/v1/chat/completions has logprobs."


class TextConfig(StrictModel):
    format: dict[str, Any] | None = Field(default=None, examples=[{"type": "json_object"}])
    verbosity: Literal["low", "medium", "high"] | None = Field(default=None, description="A hint, not used.")


class ReasoningConfig(StrictModel):
    effort: str | None = Field(default=None, description="Given to the template. `none` stops thinking.")


class ResponsesRequest(SamplingFields, TemplateFields):
    neutral_values: ClassVar[NeutralValues] = {
        **KNOWN_OPTIONS,
        **dict.fromkeys(["conversation", "prompt"], ()),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }
    hints: ClassVar[Mapping[str, str]] = {
        "conversation": "Use previous_response_id.",
        "prompt": "Send it in instructions and input.",
        **dict.fromkeys(["truncation", "context_management"], "Shorten the input yourself."),
        **dict.fromkeys(["max_tokens", "max_completion_tokens"], "Use max_output_tokens."),
        **dict.fromkeys(["logprobs", "top_logprobs"], _NO_LOGPROBS),
        "response_format": "Use text.format.",
        "reasoning_effort": "Use reasoning.effort.",
    }

    input: SkipValidation[str | list[InputItem | InputReference]] = Field(examples=["Name a shark."])
    instructions: str | None = None
    previous_response_id: str | None = Field(None, description="The stored response that this one follows.")
    store: bool | None = Field(None, description="True by default, unless the server stores nothing.")
    max_output_tokens: int | None = Field(
        None, ge=-1, description="By default, up to the end of the context."
    )
    stop: SkipValidation[str | list[str] | None] = None
    tools: list[SkipValidation[Tool]] = Field([])
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | NamedFunction | AllowedTools] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[SkipValidation[str]] = Field([])
    metadata: dict[str, Any] = Field({}, description="Comes back in the response.")

    def items(self, store: ResponseStore) -> tuple[list[Any], int]:
        """The whole conversation, and where this request's own part starts."""
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        own: Any = (
            [{"role": "user", "content": self.input}]
            if self.input and isinstance(self.input, str)
            else self.input
        )
        if not isinstance(own, list) or not 0 < len(own) + len(earlier) <= MAX_MESSAGES:
            message = f"input must be some text, or make a conversation of 1 to {MAX_MESSAGES:,} items."
            raise APIError(400, message, param="input")
        items = list(earlier)
        for n, item in enumerate(own):
            if isinstance(item, dict) and item.get("type") == "item_reference":
                item = store.item(validate(InputReference, item, ("input", n)).id, f"input.{n}.id")
            items.append(item)
        return items, len(earlier)

    def options(self, toolbox: Toolbox) -> dict[str, Any]:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", self.include, _NO_LOGPROBS)
        return {
            **self.template_options(**reasoning_variables(self.reasoning.effort)),
            **self.sampling_options(),
            "max_tokens": read_limit(self.max_output_tokens),
            "stop": self.stop,
            "response_format": self._response_format(),
            **toolbox.options(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls
            if "parallel_tool_calls" in self.model_fields_set
            else None,
        }

    def _response_format(self) -> dict[str, Any] | None:
        wanted = self.text.format
        if wanted is None or wanted.get("type") != "json_schema":
            return wanted
        return {"type": "json_schema", "json_schema": {key: wanted[key] for key in wanted if key != "type"}}
