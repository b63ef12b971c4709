"""One model's tokenizer, chat templates and grammar compiler, behind one interface."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from spurdog.core.errors import RequestError
from spurdog.core.options import flag
from spurdog.core.text import ImageSlots, OutputFormat
from spurdog.text.chat.pairs import PairTemplate
from spurdog.text.chat.prompt import ChatRenderer
from spurdog.text.chat.template import ChatTemplate
from spurdog.text.chat.tools import Tools, read_tools
from spurdog.text.fim import FIM_TOKENS, FimFormat
from spurdog.text.grammar.constraints import Constraint
from spurdog.text.grammar.matcher import GrammarCompiler
from spurdog.text.output_format import make_output_format
from spurdog.text.parsing.markers import Marker
from spurdog.text.parsing.reasoning import REASONING_TAGS, ReasoningMode
from spurdog.text.tokenizer.detokenizer import Detokenizer
from spurdog.text.tokenizer.length import check_length, overflow
from spurdog.text.tokenizer.settings import TextSettings, read_settings
from spurdog.text.tokenizer.vocabulary import Vocabulary


class _Loaded:
    """The parts that take memory: tens of MiB for a real tokenizer."""

    def __init__(self, path: Path, settings: TextSettings, generates: bool) -> None:
        named = [*settings.special_tokens.values(), *settings.extra_special_tokens]
        template_text = [source for source, _ in settings.templates.values()]
        template_text += [*(marker.value for marker in Marker), *FIM_TOKENS]
        self.vocabulary = vocabulary = Vocabulary(path, named, "\n".join(template_text))
        self.renderers = {
            name: ChatRenderer(ChatTemplate(source, origin, settings.special_tokens), vocabulary)
            for name, (source, origin) in settings.templates.items()
        }
        eos_token = settings.special_tokens.get("eos_token")
        eos_ids = {*settings.eos_ids, vocabulary.id_of(eos_token) if eos_token else None}
        if generates:
            listed = {token for token in eos_ids if token is not None}
            for renderer in self.renderers.values():
                eos_ids |= renderer.eos_ids(listed)
                if (
                    renderer.call_format.has_channels
                ):  # This ends a message there, and a turn in other models.
                    eos_ids.discard(vocabulary.control_ids.get(Marker.END.value))
        self.eos_ids = frozenset(
            token for token in eos_ids if token is not None and 0 <= token < vocabulary.size
        )
        controls = vocabulary.control_ids
        self.marker_ids = {marker: controls[marker.value] for marker in Marker if marker.value in controls}
        # An encoder needs no grammars. Without EOS ids the compiler skips building its slow, large tokenizer.
        ends = self.eos_ids if generates else ()
        self.grammars = GrammarCompiler(vocabulary, ends, self.marker_ids.values())


class TextProcessor:
    """Reads a checkpoint's tokenizer.json and the config files beside it. Any thread may use it."""

    def __init__(
        self,
        folder: Path,
        tokenizer: str = "tokenizer.json",
        tokenizer_config: Path | None = None,
        chat_template: Path | None = None,
        *,
        generates: bool = True,
    ) -> None:
        settings = read_settings(folder, tokenizer_config, chat_template)
        self._load = cache(partial(_Loaded, folder / tokenizer, settings, generates))
        self.vocab_size: int = self._vocabulary.size
        self.has_chat_template: bool = "default" in settings.templates
        self.sampling_defaults: dict[str, Any] = settings.sampling_defaults
        """The sampling options that generation_config.json sets."""
        self.eos_ids: frozenset[int] = self._load().eos_ids
        self.reasons = settings.reasons
        self.fim = FimFormat.of(self._vocabulary) if generates else None
        self.context: int | None = None
        """Once it is set, prompts that are far longer are refused early."""
        self._marker_ids = self._load().marker_ids
        self._generates = generates
        self.info = self._describe(settings)
        self.tokenizer_digest = hashlib.sha256((folder / tokenizer).read_bytes()).hexdigest()
        templates = {name: source for name, (source, _) in settings.templates.items()}
        others = settings.special_tokens, settings.extra_special_tokens, templates, sorted(self.eos_ids)
        self.settings_digest = hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()
        self._frames = (
            {} if generates else {texts: self._vocabulary.special_token_template(texts) for texts in (1, 2)}
        )

    def _describe(self, settings: TextSettings) -> dict[str, str | None]:
        """As vLLM's /tokenizer_info does. Some models name their EOS only by its id."""
        eos = self.token_bytes(min(self.eos_ids)).decode(errors="replace") if self.eos_ids else None
        template = settings.templates["default"][0] if self.has_chat_template else None
        usual = {"bos_token": None, "eos_token": eos, "pad_token": None}
        return {**usual, **settings.special_tokens, "chat_template": template}

    def release(self) -> None:
        """Frees the tokenizer. If it is used after all, it is read again."""
        self._load.cache_clear()

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._load().vocabulary

    def check_length(self, text: str, param: str) -> None:
        check_length(self._vocabulary, text, self.context, param)

    def shortened(self, text: str, tokens: int, *, keep_end: bool) -> str:
        """The text, or if it is far longer than `tokens`, a part of it that is still longer."""
        chars = overflow(self._vocabulary, text, tokens, from_end=keep_end) or len(text)
        return text[len(text) - chars :] if keep_end else text[:chars]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a raw prompt, in which a control token's text means that token."""
        return self._vocabulary.encode(text, add_special_tokens)

    def special_token_template(self, texts: int) -> Sequence[tuple[int | None, int]]:
        """The (token id, token type id) pairs that an encoder puts around 1 or 2 texts. None marks a text."""
        return self._frames.get(texts) or self._vocabulary.special_token_template(texts)

    def encode_plain(self, text: str) -> list[int]:
        """Encodes a text that can't hold a control token, and adds none."""
        return self._vocabulary.encode(text, False, control_as_text=True)

    def encode_fim(
        self, prefix: str, suffix: str, middle: str, files: Sequence[tuple[str, str]]
    ) -> list[int]:
        if not self.fim:
            raise RequestError(
                "This model has no tokens for filling in the middle. Leave out the suffix, or use a model "
                "that was trained for it, such as Qwen2.5-Coder or Granite.",
                param="suffix",
            )
        parts = self.fim.parts(prefix, suffix, middle, files)
        self.check_length("".join(part for part in parts if isinstance(part, str)), "prompt")
        return self._vocabulary.encode_parts(parts, True)

    def pair_template(self) -> PairTemplate | None:
        renderer = self._load().renderers.get("default")
        return renderer.pairs if renderer else None

    def encode_pair(self, template: PairTemplate, instruction: str, query: str, document: str) -> list[int]:
        return template.encode(self._vocabulary, instruction, query, document)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], images: ImageSlots | None = None, /, **options: Any
    ) -> list[int]:
        """Encodes a conversation, given `TemplateOptions`. Only the template writes control tokens."""
        tools = read_tools(options)
        return self._renderer(tools).encode(messages, options, tools, images=images).ids

    def prepare_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        constraint: Constraint | None,
        images: ImageSlots | None = None,
    ) -> tuple[list[int], OutputFormat]:
        """Returns a conversation's prompt ids and the output format of its replies."""
        tools = read_tools(options)
        renderer = self._renderer(tools)
        if tools and tools.required and not renderer.has_native_tool_format:
            # A model that wasn't trained on the fallback format tends to repeat its call until max_tokens.
            tools = replace(tools, parallel=tools.parallel and flag(options, "parallel_tool_calls", False))
        context = None if options.get("truncate_prompt_tokens") else self.context
        ids, reasoning_mode, open_tags = renderer.encode(messages, options, tools, context, images)
        tags = open_tags + renderer.reasoning_tags
        # A grammar allows few first tokens, which could push a non-reasoning model into choosing <think>.
        if not (constraint or (tools and tools.needs_grammar)):
            tags += tuple(each for each in REASONING_TAGS if each.opener in self._marker_ids)
        may_reason = bool(tags) or renderer.call_format.has_channels
        return ids, make_output_format(
            self._load().grammars,
            self._marker_ids,
            constraint,
            reasoning_mode if may_reason else ReasoningMode.NEVER,
            tuple(dict.fromkeys(tags)),
            tools,
            renderer.call_format,
        )

    def output_format(self, constraint: Constraint | None) -> OutputFormat:
        """Returns the output format for a raw prompt."""
        return make_output_format(self._load().grammars, self._marker_ids, constraint)

    def _renderer(self, tools: Tools | None) -> ChatRenderer:
        renderers = self._load().renderers
        renderer = (tools and renderers.get("tool_use")) or renderers.get("default")
        if renderer is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt (/v1/completions, or generate() in "
                "Python), use an instruction-tuned model, or give a template with --chat-template.",
                param="messages",
            )
        return renderer

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._vocabulary.decode(ids, skip_special_tokens)

    def token_id(self, text: str) -> int | None:
        return self._vocabulary.id_of(text)

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes in mid-sentence, perhaps part of a character. A control token gives its name."""
        return self._vocabulary.token_bytes(token)

    def detokenizer(
        self,
        prompt_ids: Sequence[int],
        stops: Sequence[str] = (),
        markers: Mapping[int, str] | None = None,
        skip_special_tokens: bool = True,
    ) -> Detokenizer:
        # An encoder's ids carry their token types, so they are not the tokenizer's.
        context = prompt_ids if self._generates else ()
        return Detokenizer(self._vocabulary, context, stops, markers, skip_special_tokens)
