"""Groups a reply into content blocks, for Responses and Anthropic's protocol. Only the last is ever open."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from spurdog import GenerationOutput, ToolCall
from spurdog.server.http.wire import to_json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    parts: list[str] = field(default_factory=list)
    truncated: bool = False
    """Whether the reply hit its length limit inside this block."""

    @property
    def text(self) -> str:
        """The text so far. For a tool call, its arguments."""
        return "".join(self.parts)


Change = tuple[Literal["open", "delta", "close"], Block]


class BlockBuilder:
    def __init__(self) -> None:
        self.all: list[Block] = []

    @classmethod
    def of(cls, output: GenerationOutput) -> list[Block]:
        return [block for change, block in cls().push(output) if change == "open"]

    def push(self, output: GenerationOutput) -> Iterator[Change]:
        """Yields each change as it is made. After a "delta", the block's last part is the new text."""
        calls = output.tool_calls
        # The remaining arguments of an open tool call come before anything else in this output.
        if calls and self._is_open("call", calls[0]):
            yield from self._add("call", calls[0].arguments, calls[0])
            calls = calls[1:]
        if output.reasoning_content:
            yield from self._add("reasoning", output.reasoning_content)
        if output.text:
            yield from self._add("text", output.text)
        for call in calls:
            yield from self._add("call", call.arguments, call)
        if output.finish_reason:
            if not self.all:  # Clients read the first block without checking that there is one.
                yield from self._add("text", "")
            self.all[-1].truncated = output.finish_reason == "length"
            yield "close", self.all[-1]

    def _is_open(self, kind: Kind, call: ToolCall | None) -> bool:
        if not self.all:
            return False
        last = self.all[-1]
        return last.kind == kind and (last.call and last.call.index) == (call and call.index)

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Change]:
        if not self._is_open(kind, call):
            if self.all:
                yield "close", self.all[-1]
            self.all.append(Block(len(self.all), kind, call))
            yield "open", self.all[-1]
        if text:
            self.all[-1].parts.append(text)
            yield "delta", self.all[-1]


def arguments_of(text: str) -> dict[str, Any]:
    """A tool call's. A truncated call keeps its complete ones, as it does in a streaming client."""
    with suppress(ValueError):
        arguments = from_json(text, allow_partial=True)
        to_json(arguments)  # Raises if a number is too large to serialize.
        if isinstance(arguments, dict):
            return arguments
    return {}
