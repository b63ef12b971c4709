"""Rewrites of a conversation, for templates that refuse it or leave part of it out. None loses any text."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from spurdog.core.text import ImageSlots
from spurdog.text.parsing.tool_calls import fallback
from spurdog.text.parsing.tool_calls.format import Message, ToolCallFormat
from spurdog.text.parsing.tool_calls.hermes import Hermes

_SYSTEM_ROLES = ("system", "developer")
_BLANK = " "  # Some templates refuse a message with no characters.


@dataclass(frozen=True, slots=True)
class Chat:
    """What a template is given."""

    messages: list[Message]
    tools: list[Any] | None = None
    continuing: bool = False
    """The reply continues the last message, so that must stay last and keep its end."""
    content_as_parts: bool = False
    call_format: ToolCallFormat = field(default_factory=Hermes)
    """For tools and calls that have to be written as text."""
    images: ImageSlots | None = None


Repair = Callable[[Chat], Chat]


def content_as_parts(chat: Chat) -> Chat:
    return replace(chat, content_as_parts=True)


def _fill_in_tools(chat: Chat) -> Chat:
    """Gives what templates use without checking that it is there: a list of tools, and each tool's fields."""

    def filled(function: dict[str, Any]) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
        return {**function, "description": function.get("description", ""), "parameters": parameters}

    return replace(chat, tools=[{**tool, "function": filled(tool["function"])} for tool in chat.tools or ()])


def _fill_in_calls(chat: Chat) -> Chat:
    """Gives each call a type, an id and an object for its arguments, and each result its tool's name."""
    messages, names = [], dict[str, str]()
    for message in chat.messages:
        if "tool_calls" in message:
            calls = [_filled_call(call) for call in message["tool_calls"]]
            names |= {repr(call["id"]): call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            message = {"tool_call_id": "", **message}
            message = {"name": names.get(repr(message["tool_call_id"]), ""), **message}
        messages.append(message)
    return replace(chat, messages=messages)


def _filled_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function["arguments"], str):
        function = {**function, "arguments": {"unparsed_arguments": function["arguments"]}}
    return {**call, "id": call.get("id") or "", "type": "function", "function": function}


def _arguments_as_json(chat: Chat) -> Chat:
    """For templates that take a call's arguments only as text, as DeepSeek's do."""

    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = (
            arguments
            if isinstance(arguments, str)
            else json.dumps(arguments, ensure_ascii=False, default=str)
        )
        return {**call, "function": {**call["function"], "arguments": text}}

    messages = [
        {**each, "tool_calls": [*map(written, each["tool_calls"])]} if "tool_calls" in each else each
        for each in chat.messages
    ]
    return replace(chat, messages=messages)


def _fill_in_reasoning(chat: Chat) -> Chat:
    messages = [
        {"reasoning_content": "", **message} if message["role"] == "assistant" else message
        for message in chat.messages
    ]
    return replace(chat, messages=messages)


def _one_system_message(chat: Chat) -> Chat:
    """A later system message stays in its place, as the user's, so the prompt before it doesn't change."""
    start = _count_system(chat.messages)
    first = [_merged(chat.messages[:start])] if start else []
    return replace(chat, messages=first + _system_as_user(chat.messages[start:]))


def _no_system_message(chat: Chat) -> Chat:
    return replace(chat, messages=_system_as_user(chat.messages))


def _no_empty_messages(chat: Chat) -> Chat:
    end = len(chat.messages) - chat.continuing
    filled = [
        message if message["content"] or "tool_calls" in message else {**message, "content": _BLANK}
        for message in chat.messages[:end]
    ]
    return replace(chat, messages=filled + chat.messages[end:])


def _merge_repeated_roles(chat: Chat) -> Chat:
    def joins(before: Message, after: Message) -> bool:
        return bool(before["role"] == after["role"] != "tool") and "tool_calls" not in before

    return replace(chat, messages=[_merged(group) for group in _grouped(chat.messages, joins)])


def _text_before_calls(chat: Chat) -> Chat:
    """For templates that show only the calls of a message that has both."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"].strip():
            messages.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        messages.append(message)
    return replace(chat, messages=messages)


def _user_first(chat: Chat) -> Chat:
    start = _count_system(chat.messages)
    system, rest = chat.messages[:start], chat.messages[start:]
    if not rest or rest[0]["role"] == "user":
        return chat
    return replace(chat, messages=[*system, {"role": "user", "content": _BLANK}, *rest])


def _alternate_around_calls(chat: Chat) -> Chat:
    """Mistral's templates want the user and the assistant to alternate, and don't count calls or results."""
    messages, previous = [], "assistant"
    for message in chat.messages:
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] == previous:
                messages.append(
                    {"role": "user" if previous == "assistant" else "assistant", "content": _BLANK}
                )
            previous = message["role"]
        messages.append(message)
    return replace(chat, messages=messages)


def _stray_results_as_text(chat: Chat) -> Chat:
    """For results that follow no call, as when a client has trimmed its history."""
    messages, awaited = [], False
    for message in chat.messages:
        is_result = message["role"] == "tool"
        messages += fallback.with_results_as_text([message]) if is_result and not awaited else [message]
        awaited = awaited if is_result else "tool_calls" in message
    return replace(chat, messages=messages)


def _results_as_text(chat: Chat) -> Chat:
    return replace(chat, messages=fallback.with_results_as_text(chat.messages))


def _calls_as_text(chat: Chat) -> Chat:
    return replace(chat, messages=fallback.with_calls_as_text(chat.messages, chat.call_format))


def _tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    return replace(
        chat, messages=fallback.with_tools(chat.messages, chat.tools, True, chat.call_format), tools=None
    )


def as_transcript(chat: Chat) -> Chat:
    """For a template that shows only some of the turns, such as the last."""
    end = len(chat.messages) - chat.continuing
    lines = [
        f"{each['role']}: {each['content']}"
        for each in fallback.with_calls_as_text(chat.messages[:end], chat.call_format)
    ]
    return replace(chat, messages=[{"role": "user", "content": "\n\n".join(lines)}, *chat.messages[end:]])


MILDEST_FIRST: tuple[Repair, ...] = (
    _one_system_message,
    _fill_in_calls,
    _fill_in_tools,
    _merge_repeated_roles,
    _no_empty_messages,
    _fill_in_reasoning,
    _user_first,
    _no_system_message,
    _text_before_calls,
    _stray_results_as_text,
    _alternate_around_calls,
    _arguments_as_json,
    _results_as_text,
    _calls_as_text,
    _tools_as_text,
)
# Those that change a role come before those that arrange the roles.
_IN_SEQUENCE: tuple[Repair, ...] = (
    _tools_as_text,
    _fill_in_tools,
    _fill_in_calls,
    _calls_as_text,
    _arguments_as_json,
    _results_as_text,
    _stray_results_as_text,
    _one_system_message,
    _no_system_message,
    _merge_repeated_roles,
    _no_empty_messages,
    _text_before_calls,
    _user_first,
    _alternate_around_calls,
    as_transcript,
    _fill_in_reasoning,
    content_as_parts,
)


def repaired(chat: Chat, repairs: Collection[Repair]) -> Chat:
    for repair in _IN_SEQUENCE:
        if repair in repairs:
            chat = repair(chat)
    return chat


def _count_system(messages: list[Message]) -> int:
    """How many system messages the conversation starts with."""
    return next((n for n, each in enumerate(messages) if each["role"] not in _SYSTEM_ROLES), len(messages))


def _system_as_user(messages: list[Message]) -> list[Message]:
    """Each system message joins the user's messages next to it, or becomes one."""

    def joins(before: Message, after: Message) -> bool:
        roles = {before["role"], after["role"]}
        return roles != {"user"} and roles <= {"user", *_SYSTEM_ROLES}

    merged = map(_merged, _grouped(messages, joins))
    return [{**each, "role": "user"} if each["role"] in _SYSTEM_ROLES else each for each in merged]


def _grouped(messages: list[Message], joins: Callable[[Message, Message], bool]) -> list[list[Message]]:
    groups: list[list[Message]] = []
    for message in messages:
        if groups and joins(groups[-1][-1], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def _merged(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    merged = {key: value for message in reversed(group) for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning_content", "thinking"}:
        merged[key] = "\n\n".join(str(message[key]) for message in group if message.get(key))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for message in group for call in message.get("tool_calls", ())]
    return merged
