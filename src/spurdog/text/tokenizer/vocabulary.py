"""A checkpoint's tokens: encoding, decoding, and which of them are control tokens."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken

from spurdog.core.errors import ModelError, RequestError
from spurdog.text.tokenizer.library import FrozenTokenizer, decoder_kinds, load

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_TAG = re.compile(r"<\S+>|\[\S+\]")


class Vocabulary:
    """A checkpoint's tokenizer.json. It never changes, so any thread may use it."""

    def __init__(self, path: Path, named_special: Iterable[str] = (), template_text: str = "") -> None:
        """An added token such as `<tool_call>` is a control token too if it is in `template_text`."""
        # `encode_mixed` puts this in place of each real control token, and encodes the others as text.
        self._placeholder = f"\x00{secrets.token_hex(16)}"
        try:
            tokenizer = load(path)
            tokenizer.add_tokens([AddedToken(self._placeholder, normalized=False)])
            self._tokenizer = FrozenTokenizer(tokenizer)
            # transformers also treats as special what only the config files name.
            added = {token.content for token in self._tokenizer.added_tokens.values()}
            missing = [text for text in named_special if text not in added and self.id_of(text) is not None]
            tags = {
                token.content: token
                for token in self._tokenizer.added_tokens.values()
                if not token.special and _TAG.fullmatch(token.content) and token.content in template_text
            }
            if missing or tags:
                # Only special tokens can be kept out of an encoding. Tags still have their text in `decode`.
                tokenizer.add_special_tokens([*missing, *map(_as_special, tags.values())])
                self._tokenizer = FrozenTokenizer(tokenizer)
        except ValueError as error:
            raise ModelError(f"{path} is not a usable tokenizer ({error!s:.300}). Fetch it again.") from None

        self._added = self._tokenizer.added_tokens
        self._placeholder_id = self.id_of(self._placeholder)
        self.size = max(self._tokenizer.size - 1, self._placeholder_id or 0)
        self.control_ids = {token.content: i for i, token in self._added.items() if token.special}
        self.special = {i: text for text, i in self.control_ids.items() if text not in tags}
        """The control tokens that have no text in a reply."""
        self.control_text = re.compile(_longest_of(sorted(filter(None, self.control_ids))) or "(?!)")

        decoders = decoder_kinds(tokenizer)
        self.is_byte_level = decoders == ["ByteLevel"]
        self.has_byte_tokens = "ByteFallback" in decoders
        self._alphabet = _byte_alphabet()
        self.known_texts: list[str | None] = [None] * self.size
        """A memo for byte-level decoders, of the tokens that are whole characters."""
        plain = (i for i in range(self.size) if i not in self._added and not self.is_byte(i))
        self.plain_id = next((i for i in plain if self.decode([i]).isalnum()), 0)
        """An ordinary token. Decoding after it gives the text that others have in mid-sentence."""

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool, *, control_as_text: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, which is not a character. "
                "Send valid Unicode."
            ) from None
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens, control_as_text).ids
        except ValueError as error:
            raise RequestError(f"This model's tokenizer can't encode the text: {error}") from None
        return ids

    def encode_mixed(self, text: str, unescape: Callable[[str], str]) -> list[int]:
        """Encodes the control tokens in `text` as tokens, and those that `unescape` restores as text."""
        pieces = self.control_text.split(text)
        controls = [self.control_ids[found] for found in self.control_text.findall(text)]
        for index, control in enumerate(controls):
            if self._added[control].lstrip:
                pieces[index] = pieces[index].rstrip()
            if self._added[control].rstrip:
                pieces[index + 1] = pieces[index + 1].lstrip()
        parts: list[str | int] = [unescape(pieces[0])]
        for control, piece in zip(controls, pieces[1:], strict=True):
            parts += [control, unescape(piece)]
        return self.encode_parts(parts, False)

    def encode_parts(self, parts: Sequence[str | int], add_special_tokens: bool) -> list[int]:
        """Encodes plain texts with tokens between them.

        This takes one call to the tokenizer, because it treats the start of a text differently from the rest.
        """
        text = "".join([part if isinstance(part, str) else self._placeholder for part in parts])
        ids = self.encode(text, add_special_tokens, control_as_text=True)
        real = (part for part in parts if not isinstance(part, str))
        return [next(real) if token == self._placeholder_id else token for token in ids]

    def special_token_template(self, texts: int) -> list[tuple[int | None, int]]:
        """The (token id, token type id) pairs that go around 1 or 2 texts. None marks a text."""
        given = self._placeholder if texts == 1 else (self._placeholder, self._placeholder)
        made = self._tokenizer.encode(given, True, False)
        return [
            (None if token == self._placeholder_id else token, kind)
            for token, kind in zip(made.ids, made.type_ids, strict=True)
        ]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special if skip_special_tokens else ()
        kept = [token for token in ids if token != self._placeholder_id and token not in skipped]
        return self._tokenizer.decode(kept)

    def has(self, token: int) -> bool:
        return bool(self._piece(token))

    def is_byte(self, token: int) -> bool:
        """Whether this is one of SentencePiece's `<0xNN>` tokens."""
        return self.has_byte_tokens and _BYTE_TOKEN.fullmatch(self._piece(token)) is not None

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes in mid-sentence. They may be only part of a character."""
        piece = self._piece(token)
        if token in self._added and (self.is_byte_level or token in self.special):
            return self.decode([token], skip_special_tokens=False).encode()
        if self.is_byte_level:
            try:
                return piece.translate(self._alphabet).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()
        if self.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return self.decode([self.plain_id, token])[len(self.decode([self.plain_id])) :].encode()

    def _piece(self, token: int) -> str:
        return "" if token == self._placeholder_id else self._tokenizer.id_to_token(token) or ""


def _longest_of(texts: list[str]) -> str:
    """A regex for sorted `texts`, shaped as a trie so that a search doesn't try each at every `<`."""
    if len(texts) < 2:
        return re.escape("".join(texts))
    first, last = texts[0], texts[-1]
    shared = first[: next((n for n, char in enumerate(first) if char != last[n]), len(first))]
    rests = (text[len(shared) :] for text in texts)
    branches = [_longest_of(list(group)) for _, group in groupby(rests, lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"  # An empty branch goes last.


def _as_special(token: AddedToken) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(token.content, special=True, **flags)


def _byte_alphabet() -> dict[int, int]:
    """GPT-2's spelling of bytes: the printable ones are themselves, and the rest follow U+00FF.

    It is for `str.translate`, and takes any letter that spells no byte out of Latin-1.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return dict.fromkeys(others, 0xFFFD) | dict(enumerate(others, 256))
