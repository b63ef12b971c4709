"""Anthropic's request bodies, and their translation to chat messages and options."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import validate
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
    unsupported,
)
from spurdog.server.protocols.conversation import Conversation, Part, function_tool, image_part

# Claude Code starts its system prompt with a line that varies, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")


class TextParam(StrictModel):
    type: Literal["text"]
    text: str


class Base64Source(StrictModel):
    type: Literal["base64"]
    data: str


class UrlSource(StrictModel):
    type: Literal["url"]
    url: str


_SOURCES: Mapping[str, type[Base64Source | UrlSource]] = {"base64": Base64Source, "url": UrlSource}


class ImageParam(StrictModel):
    type: Literal["image"]
    source: SkipValidation[Base64Source | UrlSource]

    def as_part(self, where: FieldPath) -> Part:
        """The bytes say which format they have, so `media_type` isn't needed."""
        source = parse_by_type(_SOURCES, self.source, (*where, "source"))
        return image_part(source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}")


_RESULT_BLOCKS: Mapping[str, type[TextParam | ImageParam]] = {"text": TextParam, "image": ImageParam}


class ThinkingParam(StrictModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseParam(StrictModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultParam(StrictModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: SkipValidation[str | list[TextParam | ImageParam]] = ""
    is_error: bool = False


_BLOCKS: Mapping[str, Mapping[str, type[StrictModel]]] = {
    "system": {"text": TextParam},
    "user": {"text": TextParam, "image": ImageParam, "tool_result": ToolResultParam},
    "assistant": {
        "text": TextParam,
        "tool_use": ToolUseParam,
        "thinking": ThinkingParam,
        "redacted_thinking": ThinkingParam,
    },
}


class MessageParam(StrictModel):
    role: Literal["user", "assistant", "system"]
    content: SkipValidation[
        str | list[TextParam | ImageParam | ThinkingParam | ToolUseParam | ToolResultParam]
    ]


class ToolParam(StrictModel):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def as_function(self) -> dict[str, Any]:
        about = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            about = f"{about or ''}\nExample inputs: {examples}".lstrip()
        return function_tool(self.name, description=about, parameters=self.input_schema, strict=self.strict)


class ToolChoiceParam(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_option(self) -> Any:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise APIError(400, "tool_choice.name is required.", param="tool_choice.name")
        return function_tool(self.name)


class ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(
        default=None, ge=0, description="Given to the template, and not enforced."
    )
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: str | None = Field(default=None, description="Given to the template.")
    format: OutputFormat | None = None


class CountTokensRequest(TemplateFields):
    neutral_values: ClassVar[NeutralValues] = {**KNOWN_OPTIONS, "container": (), "mcp_servers": ([],)}
    hints: ClassVar[Mapping[str, str]] = {
        "stop": "Use stop_sequences.",
        "response_format": "Use output_config.format.",
        **dict.fromkeys(["container", "mcp_servers"], "This server runs no tools. Send your own in tools."),
    }

    messages: list[SkipValidation[MessageParam]] = Field(
        min_length=1, max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Name a shark."}]]
    )
    system: SkipValidation[str | list[TextParam]] = ""
    tools: list[SkipValidation[ToolParam]] = Field([])
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older name of `output_config.format`.")
    context_management: dict[str, Any] = Field({}, description="Only edits that keep everything.")
    max_tokens: int | None = Field(None, ge=0, description="By default, up to the end of the context.")

    def to_chat(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the chat messages, and the options that affect their prompt."""
        self._reject_context_edits()
        messages = self._conversation()
        last = messages[-1]
        prefill = last["role"] == "assistant" and "tool_calls" not in last
        if prefill and not last["reasoning_content"] and not any(part["text"] for part in last["content"]):
            del messages[-1]
            prefill = False
        tools = [
            parse_by_type({"custom": ToolParam}, tool, ("tools", n), "custom")
            for n, tool in enumerate(self.tools)
        ]
        options = self.template_options(
            enable_thinking=self.thinking.type != "disabled",
            thinking_budget=self.thinking.budget_tokens,
            reasoning_effort=self.output_config.effort,
        )
        options["tools"] = [tool.as_function() for tool in tools]
        if prefill:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.tool_choice:
            options["tool_choice"] = self.tool_choice.as_option()
            if self.tool_choice.disable_parallel_tool_use is not None:
                options["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        return messages, options

    def _conversation(self) -> list[dict[str, Any]]:
        conversation = Conversation()
        system = [_BILLING_LINE.sub("", text) for text in _texts(self.system, ("system",))]
        if any(system):
            conversation.add_content("system", filter(None, system))
        for n, fields in enumerate(self.messages):
            message = validate(MessageParam, fields, ("messages", n))
            blocks = parse_parts(_BLOCKS[message.role], message.content, ("messages", n, "content"), "text")
            if not blocks:
                conversation.add_content(message.role, [])
            for block, where in blocks:
                match block:
                    case TextParam():
                        conversation.add_content(message.role, [block.text])
                    case ImageParam():
                        conversation.add_content(message.role, [block.as_part(where)])
                    case ThinkingParam():
                        conversation.add_reasoning([block.thinking])
                    case ToolUseParam():
                        conversation.add_tool_call(block.id, block.name, block.input)
                    case ToolResultParam():
                        conversation.add_tool_result(block.tool_use_id, _result_parts(block, where))
        return conversation.messages()

    def _reject_context_edits(self) -> None:
        edits = self.context_management.get("edits") or []
        if not isinstance(edits, list) or not all(
            isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits
        ):
            raise unsupported("context_management", self.context_management, "Shorten the messages yourself.")


class MessagesRequest(CountTokensRequest, SamplingFields):
    stop_sequences: list[SkipValidation[str]] | None = None

    def response_format(self) -> dict[str, Any] | None:
        wanted = self.output_config.format or self.output_format
        if wanted is None:
            return None
        return {"type": "json_schema", "json_schema": {"name": "output", "schema": wanted.json_schema}}


def _result_parts(result: ToolResultParam, where: FieldPath) -> list[Part]:
    blocks = parse_parts(_RESULT_BLOCKS, result.content, (*where, "content"), "text")
    parts = [block.text if isinstance(block, TextParam) else block.as_part(at) for block, at in blocks]
    return ["The tool failed:", *parts] if result.is_error else parts


def _texts(content: object, where: FieldPath) -> list[str]:
    return [block.text for block, _ in parse_parts({"text": TextParam}, content, where, "text")]
