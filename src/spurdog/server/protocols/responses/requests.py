"""The request body of /v1/responses, and its translation to chat messages and options."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from spurdog.server.http.errors import APIError
from spurdog.server.protocols.bodies import (
    KNOWN_OPTIONS,
    MAX_MESSAGES,
    FieldPath,
    NeutralValues,
    SamplingFields,
    StrictModel,
    TemplateFields,
    parse_by_type,
    parse_parts,
    reasoning_variables,
    unsupported,
)
from spurdog.server.protocols.conversation import Conversation, Part, function_tool, image_part

STATELESS = "This server stores nothing. Send the whole conversation in input, with store false."
_NO_LOGPROBS = "/v1/chat/completions has logprobs."


class InputText(StrictModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class InputRefusal(StrictModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class InputImage(StrictModel):
    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = Field(default=None, description="It is not supported.")
    detail: str | None = None

    def as_part(self, where: FieldPath) -> Part:
        if self.file_id or not self.image_url:
            name = ".".join(map(str, where))
            raise APIError(
                400, f"{name} needs an image_url, and no file_id: this server has no files.", param=name
            )
        return image_part(self.image_url, self.detail)


_PARTS: Mapping[str, type[InputText | InputRefusal]] = {
    **dict.fromkeys(["input_text", "output_text", "reasoning_text", "summary_text", "text"], InputText),
    "refusal": InputRefusal,
}
_CONTENT: Mapping[str, type[InputText | InputRefusal | InputImage]] = {**_PARTS, "input_image": InputImage}


class InputMessage(StrictModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: SkipValidation[str | list[InputText | InputImage | InputRefusal]]


class InputCall(StrictModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class InputCallOutput(StrictModel):
    type: Literal["function_call_output"]
    call_id: str
    output: SkipValidation[str | list[InputText | InputImage]]


class InputReasoning(StrictModel):
    type: Literal["reasoning"]
    content: list[SkipValidation[InputText]] = Field([])
    summary: list[SkipValidation[InputText]] = Field([])


_ITEMS: Mapping[str, type[StrictModel]] = {
    "message": InputMessage,
    "function_call": InputCall,
    "function_call_output": InputCallOutput,
    "reasoning": InputReasoning,
}


class FunctionTool(StrictModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(StrictModel):
    type: Literal["function"]
    name: str


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(fail_fast=True)


_CHOICES: Mapping[str, type[NamedFunction | AllowedTools]] = {
    "function": NamedFunction,
    "allowed_tools": AllowedTools,
}


class TextConfig(StrictModel):
    format: dict[str, Any] | None = Field(default=None, examples=[{"type": "json_object"}])
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(StrictModel):
    effort: str | None = Field(default=None, description="Given to the template. `none` stops thinking.")


class ResponsesRequest(SamplingFields, TemplateFields):
    neutral_values: ClassVar[NeutralValues] = {
        **KNOWN_OPTIONS,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], ()),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }
    hints: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "store", "background"], STATELESS),
        **dict.fromkeys(["truncation", "context_management"], "Shorten the input yourself."),
        **dict.fromkeys(["max_tokens", "max_completion_tokens"], "Use max_output_tokens."),
        **dict.fromkeys(["logprobs", "top_logprobs"], _NO_LOGPROBS),
        "response_format": "Use text.format.",
        "reasoning_effort": "Use reasoning.effort.",
    }

    input: SkipValidation[str | list[InputMessage | InputCall | InputCallOutput | InputReasoning]] = Field(
        examples=["Name a shark."]
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0, description="By default, up to the end of the context.")
    stop: SkipValidation[str | list[str] | None] = None
    tools: list[SkipValidation[FunctionTool]] = Field([])
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | NamedFunction | AllowedTools] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[SkipValidation[str]] = Field([])
    metadata: dict[str, Any] = Field({}, description="Comes back in the response.")

    def messages(self) -> list[dict[str, Any]]:
        items: Any = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not self.input or not isinstance(items, list) or len(items) > MAX_MESSAGES:
            message = f"input must be some text, or a list of 1 to {MAX_MESSAGES:,} items."
            raise APIError(400, message, param="input")
        conversation = Conversation()
        if self.instructions:
            conversation.add_content("system", [self.instructions])
        for n, fields in enumerate(items):
            if isinstance(fields, dict) and fields.get("type") == "item_reference":
                raise unsupported(f"input.{n}.type", "item_reference", STATELESS)
            match item := parse_by_type(_ITEMS, fields, ("input", n), "message"):
                case InputMessage():
                    role = "system" if item.role == "developer" else item.role
                    conversation.add_content(role, _content(item.content, ("input", n, "content")))
                case InputCall():
                    conversation.add_tool_call(item.call_id, item.name, item.arguments)
                case InputCallOutput():
                    conversation.add_tool_result(item.call_id, _content(item.output, ("input", n, "output")))
                case InputReasoning():
                    name = "content" if item.content else "summary"
                    if texts := _texts(getattr(item, name), ("input", n, name)):
                        conversation.add_reasoning(texts)
        return conversation.messages()

    def functions(self) -> list[FunctionTool]:
        return [
            parse_by_type({"function": FunctionTool}, tool, ("tools", n)) for n, tool in enumerate(self.tools)
        ]

    def options(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", self.include, _NO_LOGPROBS)
        functions, choice = self._tools_and_choice()
        return {
            **self.template_options(**reasoning_variables(self.reasoning.effort)),
            **self.sampling_options(),
            "max_tokens": self.max_output_tokens,
            "stop": self.stop,
            "response_format": self._response_format(),
            "tools": [function_tool(**each.model_dump(exclude={"type"})) for each in functions],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls
            if "parallel_tool_calls" in self.model_fields_set
            else None,
        }

    def _tools_and_choice(self) -> tuple[list[FunctionTool], Any]:
        """Returns the functions to put in the prompt, and the `tool_choice` for them."""
        functions = self.functions()
        if isinstance(self.tool_choice, str):
            return functions, self.tool_choice
        choice = parse_by_type(_CHOICES, self.tool_choice, ("tool_choice",))
        if isinstance(choice, NamedFunction):
            return functions, function_tool(choice.name)
        names = {tool.name for tool in choice.tools}
        if missing := names - {function.name for function in functions}:
            message = f"tool_choice allows {min(missing)!r:.80}, which is not in tools. Add it there."
            raise APIError(400, message, param="tool_choice")
        return [function for function in functions if function.name in names], choice.mode

    def _response_format(self) -> dict[str, Any] | None:
        wanted = self.text.format
        if wanted is None or wanted.get("type") != "json_schema":
            return wanted
        return {"type": "json_schema", "json_schema": {key: wanted[key] for key in wanted if key != "type"}}


def _content(content: object, where: FieldPath) -> list[Part]:
    parts = parse_parts(_CONTENT, content, where, "input_text")
    return [part.as_part(at) if isinstance(part, InputImage) else part.text for part, at in parts]


def _texts(content: object, where: FieldPath) -> list[str]:
    return [part.text for part, _ in parse_parts(_PARTS, content, where, "input_text")]
