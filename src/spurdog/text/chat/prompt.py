"""Renders a conversation and its tools with a chat template, and encodes the prompt."""

import re
from collections import Counter
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any, NamedTuple

from spurdog.core.errors import RequestError
from spurdog.core.options import flag
from spurdog.core.text import ImageSlots
from spurdog.text.chat.effort import EffortVariables
from spurdog.text.chat.escaping import ControlTokenEscaper, SpliceEscaper
from spurdog.text.chat.history import HistoryRenderer, Rendering
from spurdog.text.chat.messages import normalize
from spurdog.text.chat.pairs import PairTemplate
from spurdog.text.chat.probes import missing_turn_end, text_before_call_name
from spurdog.text.chat.repairs import Chat, repaired
from spurdog.text.chat.template import ChatTemplate, TemplateRefusedError
from spurdog.text.chat.tools import Tools
from spurdog.text.parsing.reasoning import REASONING_TAGS, ReasoningMode, ReasoningTags, reasoning_tags_in
from spurdog.text.parsing.tool_calls import fallback
from spurdog.text.parsing.tool_calls.deepseek import DeepSeek
from spurdog.text.parsing.tool_calls.detect import detect
from spurdog.text.parsing.tool_calls.format import Message
from spurdog.text.parsing.tool_calls.hermes import Hermes
from spurdog.text.tokenizer.length import check_length
from spurdog.text.tokenizer.vocabulary import Vocabulary

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_MATCH_NOTHING = re.compile("(?!)")


class ChatPrompt(NamedTuple):
    ids: list[int]
    reasoning_mode: ReasoningMode
    open_tags: tuple[ReasoningTags, ...] = ()
    """The tags that the prompt ends inside, if it does."""


class ChatRenderer:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self._template, self._vocabulary = template, vocabulary
        self._history = HistoryRenderer(template)
        self.pairs = PairTemplate(template)
        source = template.source
        native = detect(source, text_before_call_name(self._history))
        self._renders_tools = native is not None and re.search(r"\btools\b", source) is not None
        # The models that were distilled from DeepSeek-R1 have its template, but never learnt its calls.
        if isinstance(native, DeepSeek) and native.openers[0].value not in vocabulary.control_ids:
            native, self._renders_tools = None, False
        self.call_format = native or Hermes()
        self.has_native_tool_format = native is not None
        self.reasoning_tags = reasoning_tags_in(source)
        has_channels = self.call_format.has_channels
        self._effort = EffortVariables(template, has_channels or bool(self.reasoning_tags), has_channels)
        self._has_system = _renders_system_messages(template)
        # Templates drop what comes before a closing tag, even where it is not a token.
        closers = [re.escape(tags.closer.value) for tags in self.reasoning_tags]
        self._escaped = re.compile("|".join([vocabulary.control_text.pattern, *closers]))
        self._first_chars = {text[0] for text in vocabulary.control_ids if re.match(r"[^\w\s]", text)}

    def eos_ids(self, listed: set[int]) -> set[int]:
        """The tokens that end a reply, given those that the checkpoint lists."""
        controls, call_format = self._vocabulary.control_ids, self.call_format
        tags = [marker for each in REASONING_TAGS for marker in (each.opener, each.closer)]
        turn_end = missing_turn_end(self._history, self._vocabulary, listed, [*tags, *call_format.markers])
        ends = {turn_end, *map(controls.get, call_format.ends)}
        return listed | {token for token in ends if token is not None}

    def encode(
        self,
        messages: Any,
        options: Mapping[str, Any],
        tools: Tools | None,
        context: int | None = None,
        images: ImageSlots | None = None,
    ) -> ChatPrompt:
        """With `context`, a conversation that is far longer is refused early."""
        continuing = flag(options, "continue_final_message", False)
        starts_turn = flag(options, "add_generation_prompt", not continuing)
        if continuing and starts_turn:
            raise RequestError(
                "continue_final_message goes on with the last turn, and add_generation_prompt starts a new "
                "one. Set only one of them.",
                param="continue_final_message",
            )
        trusted = flag(options, "allow_control_tokens", False)
        escaper = ControlTokenEscaper(_MATCH_NOTHING if trusted else self._escaped)
        try:
            turns = normalize(messages, keep_developer=self._template.mentions("developer"), images=images)
            # The assistant's turns aren't counted yet, since templates drop the reasoning in them.
            said = "".join([turn["content"] for turn in turns if turn["role"] != "assistant"])
            check_length(self._vocabulary, said, context, "messages")
            given = Chat(
                self.call_format.history(turns),
                tools.definitions if tools else None,
                continuing,
                images=images,
            )
            variables = {
                **self._effort.added_to(
                    _variables(options.get("chat_template_kwargs")), options.get("reasoning_effort")
                ),
                "add_generation_prompt": starts_turn,
            }
            chat = self._prepared(given, escaper)
            rendering = self._history.render_whole(chat, escaper.escape(variables))
            text = rendering.text
            check_length(self._vocabulary, escaper.unescape(text), context, "messages")
            if not trusted and (unspliced := self._without_splices(rendering, given, variables)):
                text, escaper = unspliced
            text = images.expand(text) if images else text
            if escaper.used:
                ids = self._vocabulary.encode_mixed(text, escaper.unescape)
            else:  # The template writes BOS if the model wants one.
                ids = self._vocabulary.encode(text, add_special_tokens=False)
        except RecursionError:
            message = "The messages or chat_template_kwargs are nested too deeply. Flatten them."
            raise RequestError(message, param="messages") from None
        except RequestError as error:
            message = escaper.unescape(str(error))
            raise RequestError(message, param=error.param or "messages", code=error.code) from None
        if self.call_format.has_channels:
            return ChatPrompt(ids, ReasoningMode.NEVER if continuing else ReasoningMode.MAYBE)
        prefill = chat.messages[-1]["content"] if continuing else ""
        return ChatPrompt(ids, *_reasoning_state(text, prefill, (*self.reasoning_tags, *REASONING_TAGS)))

    def _prepared(self, chat: Chat, escaper: ControlTokenEscaper) -> Chat:
        """Writes tools, calls and results as plain text if the template lacks them or no parser fits it."""
        call_format, tools = self.call_format, escaper.escape(chat.tools)
        kept = () if call_format.has_channels else REASONING_TAGS
        turns = [_escape_message(turn, escaper, kept) for turn in chat.messages]
        no_native_format = tools is not None and not self.has_native_tool_format
        drops_calls = "tool_calls" not in self._template.source
        has_tool_role = call_format.has_tool_role or self._template.mentions("tool")
        if no_native_format or drops_calls:
            turns = fallback.with_calls_as_text(turns, call_format)
        if no_native_format or (drops_calls and not has_tool_role):
            turns = fallback.with_results_as_text(turns)
        if tools and (with_tools := call_format.with_tools(turns, tools)):
            turns, tools = with_tools, None
        elif tools and not self._renders_tools:
            turns, tools = fallback.with_tools(turns, tools, self._has_system, call_format), None
        return Chat(turns, tools, chat.continuing, call_format=call_format, images=chat.images)

    def _without_splices(
        self, rendering: Rendering, given: Chat, variables: Mapping[str, Any]
    ) -> tuple[str, ControlTokenEscaper] | None:
        """Returns another rendering if the template made a control token out of the caller's text."""
        escaper = SpliceEscaper(self._escaped, self._first_chars)
        chat, variables = self._prepared(given, escaper), escaper.escape(variables)
        if not escaper.found_any:
            return None
        try:
            text = self._history.render(repaired(chat, rendering.repairs), variables)
        except TemplateRefusedError:
            return None  # The template needs the text as it was.
        controls = self._vocabulary.control_text.findall
        return (text, escaper) if Counter(controls(rendering.text)) - Counter(controls(text)) else None


def _variables(given: object, param: str = "chat_template_kwargs") -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise RequestError(f"{param} must be an object, not {brief(given)}.", param=param)
    if taken := [name for name in _RESERVED_VARIABLES if name in given]:
        raise RequestError(f"{param} can't set {taken[0]}. Give it as an option of its own.", param=param)
    return given


def _escape_message(turn: Message, escaper: ControlTokenEscaper, kept: tuple[ReasoningTags, ...]) -> Message:
    """The reasoning tags that open an assistant's message stay unescaped, because templates look for them."""
    escaped: Message = escaper.escape(turn)
    for call, original in zip(escaped.get("tool_calls", ()), turn.get("tool_calls", ()), strict=True):
        call["function"]["arguments"] = escaper.escape_arguments(original["function"]["arguments"])
    for tags in kept:
        opener, closer = tags.opener.value, tags.closer.value
        if turn["role"] == "assistant" and turn["content"].startswith(opener):
            reasoning, end, answer = turn["content"].removeprefix(opener).partition(closer)
            escaped["content"] = opener + escaper.escape(reasoning) + end + escaper.escape(answer)
    return escaped


def _reasoning_state(
    prompt: str, prefill: str, known: tuple[ReasoningTags, ...]
) -> tuple[ReasoningMode, tuple[ReasoningTags, ...]]:
    prompt = prompt.rstrip()
    for tags in known:
        opener, closer = tags.opener.value, tags.closer.value
        if prompt.endswith(opener + tags.label) or (prefill.startswith(opener) and closer not in prefill):
            return ReasoningMode.OPEN, (tags,)
    is_over = prefill or any(prompt.endswith(tags.closer.value) for tags in REASONING_TAGS)
    return ReasoningMode.NEVER if is_over else ReasoningMode.MAYBE, ()


def _renders_system_messages(template: ChatTemplate) -> bool:
    probe = [{"role": "system", "content": "8675309"}, {"role": "user", "content": "Hello"}]
    try:
        return probe[0]["content"] in template.render(probe, {})
    except RequestError:
        return False
