"""Finds the least change to a conversation with which a template shows all of it."""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from spurdog.core.errors import RequestError
from spurdog.core.text import ImageSlots
from spurdog.text.chat.repairs import MILDEST_FIRST, Chat, Repair, as_transcript, content_as_parts, repaired
from spurdog.text.chat.template import ChatTemplate, TemplateRefusedError
from spurdog.text.parsing.tool_calls.format import Message


class Rendering(NamedTuple):
    text: str
    repairs: tuple[Repair, ...]


class HistoryRenderer:
    """Templates refuse and drop messages for reasons that their source doesn't show, so this tries them."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # A list of parts breaks most templates, so it is tried only on those that turn out to need it.
        probe = Chat([{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")])
        needs_parts = not self._shows_whole(probe) and self._shows_whole(content_as_parts(probe))
        self._takes_parts = self._shows_parts(content_as_parts(probe))
        self._repairs = (content_as_parts, *MILDEST_FIRST) if needs_parts else MILDEST_FIRST

    def _shows_whole(self, chat: Chat) -> bool:
        try:
            self.render(chat, {})
            return self._is_whole(chat, {})
        except RequestError:
            return False

    def _shows_parts(self, chat: Chat) -> bool:
        """A template that expects text may print the list itself."""
        return self._shows_whole(chat) and "'text'" not in self.render(chat, {})

    def render_whole(self, chat: Chat, variables: Mapping[str, Any]) -> Rendering:
        """Adds repairs until the conversation renders whole, then takes back those that weren't needed."""
        repairs: tuple[Repair, ...] = ()
        tried = partial = refusal = None
        for repair in (None, *self._repairs, as_transcript):
            if repair is as_transcript and partial is None:
                break  # The template objects to what is said, not to how it is arranged.
            repairs += (repair,) if repair else ()
            if (candidate := repaired(chat, repairs)) == tried:
                continue
            tried = candidate
            try:
                rendering = Rendering(self.render(candidate, variables), repairs)
            except TemplateRefusedError as error:
                refusal = str(error), error.param
                continue
            if self._is_whole(candidate, variables):
                return self._with_fewer_repairs(chat, candidate, rendering, variables)
            partial = partial or rendering
        if partial:  # The template leaves messages out on purpose.
            return partial
        assert refusal
        raise RequestError(refusal[0], param=refusal[1])

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        if not chat.continuing:
            return self._render(chat, variables)
        # The prompt is cut here. If the template trims this space, it would have trimmed the content's.
        end = f"{secrets.randbits(120)} "
        *earlier, last = chat.messages
        marked = replace(chat, messages=[*earlier, {**last, "content": last["content"] + end}])
        text, found, rest = self._render(marked, variables).rpartition(end.strip())
        if not found:
            raise TemplateRefusedError(
                "This model's chat template leaves out the last message's content, so it can't be continued.",
                param="continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _with_fewer_repairs(
        self, chat: Chat, whole: Chat, rendering: Rendering, variables: Mapping[str, Any]
    ) -> Rendering:
        for repair in reversed(rendering.repairs[:-1]):
            repairs = tuple(each for each in rendering.repairs if each is not repair)
            candidate = repaired(chat, repairs)
            try:
                text = rendering.text if candidate == whole else self.render(candidate, variables)
            except TemplateRefusedError:
                continue
            if candidate == whole or self._is_whole(candidate, variables):
                whole, rendering = candidate, Rendering(text, repairs)
        return rendering

    def _is_whole(self, chat: Chat, variables: Mapping[str, Any]) -> bool:
        """Looks for a label on each text, since templates trim and quote texts, and two may be the same."""
        labels = _Labels()
        labelled = replace(chat, messages=[*map(labels.on_message, chat.messages)])
        if chat.tools:
            labelled = replace(labelled, tools=[*chat.tools[:-1], labels.on_function(chat.tools[-1])])
        try:
            return labels.are_all_in(self._render(labelled, variables))
        except TemplateRefusedError:
            return True  # It took the real texts and refuses these, so it does read them.

    def _render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        variables, messages, images = {**variables, "tools": chat.tools}, chat.messages, chat.images
        count = sum(each["content"].count(images.marker) for each in messages) if images else 0
        if images and (count or (images.wants_parts and self._takes_parts)):
            with suppress(TemplateRefusedError):
                text = self._template.render(
                    [_with_image_parts(each, images, chat) for each in messages], variables
                )
                if text.count(images.placeholder) == count:
                    return text
            # The template takes no image parts, at least in these roles.
            messages = [
                {**each, "content": each["content"].replace(images.marker, images.inline)}
                for each in messages
            ]
        if chat.content_as_parts:
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._template.render(messages, variables)


def _with_image_parts(message: Message, images: ImageSlots, chat: Chat) -> Message:
    texts = message["content"].split(images.marker)
    if len(texts) == 1 and not (chat.content_as_parts or images.wants_parts):
        return message
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return {**message, "content": [part for part in parts if part.get("text") != ""] or parts}


class _Labels:
    """Reasoning gets none, because templates drop that of earlier turns on purpose."""

    def __init__(self) -> None:
        self._secret = str(10**19 + secrets.randbits(60))
        self._count = 0

    def on_message(self, message: Message) -> Message:
        if message["content"].strip() or message["role"] == "tool":
            message = {**message, "content": message["content"] + self._next()}
        if "tool_calls" in message:
            message = {**message, "tool_calls": [*map(self.on_function, message["tool_calls"])]}
        return message

    def on_function(self, owner: dict[str, Any]) -> dict[str, Any]:
        """Labels a call's arguments or a tool's name. With no arguments, a call's name will do too."""
        function, label = owner["function"], self._next()
        if not (arguments := function.get("arguments")):
            labelled = {"name": function["name"] + label}
            labelled |= {} if arguments is None else {"arguments": {label: label}}
        elif isinstance(arguments, dict):
            labelled = {"arguments": {**arguments, label: label}}
        else:
            labelled = {"arguments": f"{arguments}{label}"}
        return {**owner, "function": {**function, **labelled}}

    def are_all_in(self, text: str) -> bool:
        return len(set(re.findall(rf"{self._secret}\d{{8}}", text))) == self._count

    def _next(self) -> str:
        self._count += 1
        return f"{self._secret}{self._count:08}"
