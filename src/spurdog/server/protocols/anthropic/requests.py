"""Anthropic's request bodies, and their translation to chat messages and options."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import validate
from spurdog.server.protocols.anthropic.tools import Toolbox, ToolChoiceParam, ToolParam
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
from spurdog.server.protocols.conversation import Conversation, Part, image_part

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


class ToolReferenceParam(StrictModel):
    type: Literal["tool_reference"]
    tool_name: str


_RESULT_BLOCKS: Mapping[str, type[TextParam | ImageParam | ToolReferenceParam]] = {
    "text": TextParam,
    "image": ImageParam,
    "tool_reference": ToolReferenceParam,
}


class ToolChangeParam(StrictModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: dict[str, Any]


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
    content: SkipValidation[str | list[TextParam | ImageParam | ToolReferenceParam]] = ""
    is_error: bool = False


_BLOCKS: Mapping[str, Mapping[str, type[StrictModel]]] = {
    "system": {"text": TextParam, "tool_addition": ToolChangeParam, "tool_removal": ToolChangeParam},
    "user": {"text": TextParam, "image": ImageParam, "tool_result": ToolResultParam},
    "assistant": {
        "text": TextParam,
        "tool_use": ToolUseParam,
        "thinking": ThinkingParam,
        "redacted_thinking": ThinkingParam,
    },
}


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: str | None = Field(default=None, description="Given to the template.")
    format: OutputFormat | None = None


class MessageParam(StrictModel):
    role: Literal["user", "assistant", "system"]
    content: SkipValidation[
        str | list[TextParam | ImageParam | ThinkingParam | ToolUseParam | ToolResultParam | ToolChangeParam]
    ]
    output_config: OutputConfig | None = Field(default=None, description="Its effort holds from here on.")


class ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(
        default=None, ge=0, description="Given to the template, and not enforced."
    )
    display: Literal["summarized", "omitted"] | None = None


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
    max_tokens: int | None = Field(None, ge=-1, description="By default or with -1, up to the context's end.")

    def to_chat(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the chat messages, and the options that affect their prompt."""
        self._reject_context_edits()
        toolbox = Toolbox(self.tools)
        messages, effort = self._conversation(toolbox)
        if not messages:
            raise APIError(400, "There are no messages with content. Send at least one.", param="messages")
        last = messages[-1]
        prefill = last["role"] == "assistant" and "tool_calls" not in last
        if prefill and not last["reasoning_content"] and not any(part["text"] for part in last["content"]):
            del messages[-1]
            prefill = False
        options = self.template_options(
            enable_thinking=self.thinking.type != "disabled",
            thinking_budget=self.thinking.budget_tokens,
            reasoning_effort=effort,
        )
        options |= toolbox.options(self.tool_choice)
        if prefill:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        return messages, options

    def _conversation(self, toolbox: Toolbox) -> tuple[list[dict[str, Any]], str | None]:
        """With the effort that holds at its end."""
        conversation, effort = Conversation(), self.output_config.effort
        system = [_BILLING_LINE.sub("", text) for text in _texts(self.system, ("system",))]
        if any(system):
            conversation.add_content("system", filter(None, system))
        for n, fields in enumerate(self.messages):
            message = validate(MessageParam, fields, ("messages", n))
            blocks = parse_parts(_BLOCKS[message.role], message.content, ("messages", n, "content"), "text")
            effort = (message.output_config and message.output_config.effort) or effort
            if not blocks and message.role != "system":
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
                        conversation.add_tool_result(block.tool_use_id, _result_parts(block, where, toolbox))
                    case ToolChangeParam():
                        told = toolbox.change(block.type == "tool_addition", block.tool, (*where, "tool"))
                        conversation.add_content(message.role, [told])
        return conversation.messages(), effort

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


def _result_parts(result: ToolResultParam, where: FieldPath, toolbox: Toolbox) -> list[Part]:
    parts: list[Part] = []
    for block, at in parse_parts(_RESULT_BLOCKS, result.content, (*where, "content"), "text"):
        if isinstance(block, ToolReferenceParam):
            parts.append(toolbox.load(block.tool_name, at))
        else:
            parts.append(block.text if isinstance(block, TextParam) else block.as_part(at))
    return ["The tool failed:", *parts] if result.is_error else parts


def _texts(content: object, where: FieldPath) -> list[str]:
    return [block.text for block, _ in parse_parts({"text": TextParam}, content, where, "text")]
