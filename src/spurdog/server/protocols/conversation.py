"""Builds chat messages and tools from a protocol that sends a conversation as blocks or items."""

import json
from collections.abc import Iterable
from typing import Any

Part = str | dict[str, Any]
"""Text, or an `image_part`."""


class Conversation:
    """Consecutive pieces with one role become one message, since many templates need roles to alternate."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def add_content(self, role: str, parts: Iterable[Part]) -> None:
        self._turn(role)["content"] += _parts(parts)

    def add_reasoning(self, texts: Iterable[str]) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).extend(texts)

    def add_tool_call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str, parts: Iterable[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(parts)})

    def messages(self) -> list[dict[str, Any]]:
        return [
            {**message, "reasoning_content": "\n".join(message.get("reasoning_content", ())) or None}
            for message in self._messages
        ]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def function_tool(name: str, **fields: object) -> dict[str, Any]:
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def describe_tools(tools: Iterable[dict[str, Any]]) -> str:
    """What tells the model of tools that were loaded in mid-conversation."""
    shown = ("name", "description", "parameters")
    functions = ({key: tool["function"][key] for key in shown if key in tool["function"]} for tool in tools)
    return "\n".join(["You can now call:", *(json.dumps(each, ensure_ascii=False) for each in functions)])


def image_part(url: str, detail: str | None = None) -> Part:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def _parts(parts: Iterable[Part]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
