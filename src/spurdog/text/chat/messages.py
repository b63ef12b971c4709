"""Validates chat messages, and normalizes them to what chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from spurdog.core.errors import RequestError
from spurdog.core.text import ImageSlots

ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_TYPES = ("image_url", "image", "image_pil")
_MAX_ARGUMENT_DEPTH = 256


def normalize(
    messages: Any, *, keep_developer: bool, images: ImageSlots | None = None
) -> list[dict[str, Any]]:
    """Returns copies in which content is one string and a call's arguments are an object, if they parse.

    An image becomes the marker of `images`.
    """
    if not _is_list(messages) or not messages:
        raise _invalid("messages", "must be a list of at least one message")
    return [_message(message, f"messages[{i}]", keep_developer, images) for i, message in enumerate(messages)]


def _message(message: object, where: str, keep_developer: bool, images: ImageSlots | None) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _invalid(where, "must be an object with a role and content")
    # Clients send null for an absent field, but templates test whether the key exists.
    clean = {key: value for key, value in message.items() if value is not None}
    role = clean.get("role")
    if role not in ROLES:
        raise _invalid(f"{where}.role", f"must be one of {', '.join(ROLES)}, not {role!r:.40}")
    if role == "developer" and not keep_developer:
        clean["role"] = "system"
    # Clients send reasoning under any of three keys. Templates read `thinking` or `reasoning_content`.
    reasoning = next(
        (clean[key] for key in ("reasoning_content", "thinking", "reasoning") if key in clean), None
    )
    if reasoning is not None:
        clean = {"thinking": reasoning, **clean, "reasoning_content": reasoning}

    calls = clean.pop("tool_calls", [])
    if not _is_list(calls):
        raise _invalid(f"{where}.tool_calls", "must be a list")
    if calls:
        clean["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    if "content" not in clean and role != "assistant":
        raise _invalid(f"{where}.content", "is required")
    clean["content"] = _content(clean.get("content", ""), f"{where}.content", images)
    return clean


def _content(content: Any, where: str, images: ImageSlots | None) -> str:
    if isinstance(content, str):
        return content
    if not _is_list(content):
        raise _invalid(where, "must be text or a list of parts")
    runs: list[list[str]] = [[]]
    for number, part in enumerate(content):
        if not isinstance(part, Mapping) or part.get("type") not in _IMAGE_TYPES:
            runs[-1].append(_text(part, f"{where}[{number}]", bool(images)))
        elif images:
            images.add(part, f"{where}[{number}]")
            runs.append([])
        else:
            raise _invalid(
                f"{where}[{number}]",
                "is an image, but this model takes only text. Leave it out, or use a vision model",
            )
    return (images.marker if images else "").join(map("\n".join, runs))


def _text(part: object, where: str, takes_images: bool) -> str:
    if not isinstance(part, Mapping):
        raise _invalid(where, 'must be an object such as {"type": "text", "text": "Hello"}')
    kind = part.get("type")
    if kind not in ("text", "refusal"):
        raise _invalid(
            where, f"has type {kind!r:.40}, but this model takes only text{' and image' * takes_images} parts"
        )
    text = part.get(kind)
    if not isinstance(text, str):
        raise _invalid(f"{where}.{kind}", "must be text")
    return text


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _invalid(f"{where}.function", "must be an object with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    elif not isinstance(arguments, Mapping):
        raise _invalid(f"{where}.function.arguments", "must be a JSON object, or text")
    return {**call, "function": {**function, "arguments": arguments}}


def _parsed(text: str) -> dict[str, Any] | str:
    """Arguments that a model got wrong, or that were cut short, stay the text that they were."""
    try:
        arguments = json.loads(text)
        if "\\u" in text:
            json.dumps(arguments, ensure_ascii=False).encode()  # An escape can spell a lone surrogate.
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) and _depth(arguments) <= _MAX_ARGUMENT_DEPTH else text


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level:
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        depth, level = depth + 1, [item for item in items if isinstance(item, dict | list)]
    return depth


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _invalid(where: str, why: str) -> RequestError:
    return RequestError(f"{where} {why}.", param=where)
