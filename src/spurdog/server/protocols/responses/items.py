"""The items of a request's input, and their translation to chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, SkipValidation

from spurdog.server.http.errors import APIError
from spurdog.server.protocols.bodies import (
    FieldPath,
    StrictModel,
    parse_by_type,
    parse_parts,
)
from spurdog.server.protocols.conversation import Conversation, Part, image_part
from spurdog.server.protocols.responses.tools import SEARCH, Tool, Toolbox, function_name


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
    namespace: str | None = None
    arguments: str


class InputCustomCall(StrictModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class InputSearchCall(StrictModel):
    type: Literal["tool_search_call"]
    call_id: str
    arguments: Any


class InputCallOutput(StrictModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: SkipValidation[str | list[InputText | InputImage]]


class InputTools(StrictModel):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: list[SkipValidation[Tool]]


class InputReference(StrictModel):
    type: Literal["item_reference"]
    id: str


class InputReasoning(StrictModel):
    type: Literal["reasoning"]
    content: list[SkipValidation[InputText]] = Field([])
    summary: list[SkipValidation[InputText]] = Field([])


_ITEMS: Mapping[str, type[StrictModel]] = {
    "message": InputMessage,
    "function_call": InputCall,
    "custom_tool_call": InputCustomCall,
    "tool_search_call": InputSearchCall,
    **dict.fromkeys(["function_call_output", "custom_tool_call_output"], InputCallOutput),
    **dict.fromkeys(["tool_search_output", "additional_tools"], InputTools),
    "reasoning": InputReasoning,
}


InputItem = (
    InputMessage
    | InputCall
    | InputCustomCall
    | InputSearchCall
    | InputCallOutput
    | InputTools
    | InputReasoning
)


def to_messages(
    instructions: str | None, items: Sequence[object], own_from: int, toolbox: Toolbox
) -> list[dict[str, Any]]:
    """Errors number the items from `own_from`, where a stored conversation ends."""
    conversation, has_begun = Conversation(), False
    if instructions:
        conversation.add_content("system", [instructions])
    for n, fields in enumerate(items, -own_from):
        match item := parse_by_type(_ITEMS, fields, ("input", n), "message"):
            case InputMessage():
                role = "system" if item.role == "developer" else item.role
                conversation.add_content(role, _content(item.content, ("input", n, "content")))
                has_begun |= role == "assistant"
            case InputCall() | InputCustomCall():
                arguments = item.arguments if isinstance(item, InputCall) else {"input": item.input}
                conversation.add_tool_call(item.call_id, function_name(item.name, item.namespace), arguments)
                has_begun = True
            case InputSearchCall():
                conversation.add_tool_call(item.call_id, SEARCH, item.arguments)
            case InputCallOutput():
                conversation.add_tool_result(item.call_id, _content(item.output, ("input", n, "output")))
            case InputTools(call_id=str(call_id)):
                conversation.add_tool_result(call_id, [toolbox.load(item.tools, ("input", n, "tools"))])
            case InputTools() if has_begun:
                conversation.add_content("system", [toolbox.load(item.tools, ("input", n, "tools"))])
            case InputTools():
                toolbox.declare(item.tools, ("input", n, "tools"))
            case InputReasoning():
                name = "content" if item.content else "summary"
                if texts := _texts(getattr(item, name), ("input", n, name)):
                    conversation.add_reasoning(texts)
    return conversation.messages()


def _content(content: object, where: FieldPath) -> list[Part]:
    parts = parse_parts(_CONTENT, content, where, "input_text")
    return [part.as_part(at) if isinstance(part, InputImage) else part.text for part, at in parts]


def _texts(content: object, where: FieldPath) -> list[str]:
    return [part.text for part, _ in parse_parts(_PARTS, content, where, "input_text")]
