"""Everything that the rest of spurdog asks about one model's text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spurdog.core.errors import RequestError
from spurdog.text.detokenizer import Detokenizer
from spurdog.text.messages import normalize
from spurdog.text.settings import read_settings
from spurdog.text.template import ChatTemplate
from spurdog.text.vocabulary import Vocabulary


class TextCodec:
    """Reads a checkpoint's tokenizer.json and the config files beside it. Any thread may use it."""

    def __init__(
        self,
        folder: Path,
        tokenizer: str = "tokenizer.json",
        tokenizer_config: Path | None = None,
        chat_template: Path | None = None,
    ) -> None:
        settings = read_settings(folder, tokenizer_config, chat_template)
        named = [*settings.special_tokens.values(), *settings.extra_special_tokens]
        self._vocabulary = Vocabulary(folder / tokenizer, named)
        self._template = settings.template and ChatTemplate(*settings.template, settings.special_tokens)

        self.vocab_size: int = self._vocabulary.size
        self.has_chat_template: bool = self._template is not None
        self.sampling_defaults: dict[str, Any] = settings.sampling_defaults
        """Those of temperature, top_p, top_k and min_p that generation_config.json sets."""
        eos_token = settings.special_tokens.get("eos_token")
        eos_ids = {*settings.eos_ids, self._vocabulary.id_of(eos_token) if eos_token else None}
        self.eos_ids: frozenset[int] = frozenset(
            token for token in eos_ids if token is not None and 0 <= token < self.vocab_size
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a raw prompt, in which a control token's text means that token."""
        return self._vocabulary.encode(text, add_special_tokens)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Encodes a conversation, ready for the assistant's turn. Only the template writes control tokens."""
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt (/v1/completions, or generate() in "
                "Python), or use an instruction-tuned model.",
                param="messages",
            )
        disguise = _Disguise(self._vocabulary.control_text)
        try:
            hidden = disguise.hide(normalize(messages, keep_developer=self._template.knows_developer))
            text = self._template.render(hidden)
        except RecursionError:
            raise RequestError(
                "The messages are nested too deeply. Flatten them.", param="messages"
            ) from None
        except RequestError as error:
            raise RequestError(disguise.reveal(str(error)), param=error.param) from None
        if disguise.used:
            return self._vocabulary.encode_mixed(text, disguise.reveal)
        # The template writes BOS if the model wants one.
        return self._vocabulary.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._vocabulary.decode(ids, skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in mid-sentence, which may be part of a character. A control token's name."""
        return self._vocabulary.token_bytes(token)

    def detokenizer(self, prompt_ids: Sequence[int], stops: Sequence[str] = ()) -> Detokenizer:
        return Detokenizer(self._vocabulary, prompt_ids, stops)


class _Disguise:
    """Carries control-token text through a template, so that it can be told from the template's own.

    A stand-in is random, so no message can forge one, and all digits, so no filter changes it.
    """

    def __init__(self, control_text: re.Pattern[str]) -> None:
        self._control_text = control_text
        self._secret = str(10**38 + secrets.randbits(120))
        self._numbers: dict[str, int] = {}

    @property
    def used(self) -> bool:
        return bool(self._numbers)

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_text.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        if self._secret in text:
            for original, number in self._numbers.items():
                text = text.replace(f"{self._secret}{number:06}", original)
        return text

    def _stand_in(self, match: re.Match[str]) -> str:
        return f"{self._secret}{self._numbers.setdefault(match[0], len(self._numbers)):06}"
