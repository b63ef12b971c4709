"""Incremental detokenization: returns only the text that no later token can change."""

import math
from codecs import utf_8_decode
from collections.abc import Mapping, Sequence
from itertools import islice

from spurdog.text.parsing.stops import StopSearch, StopStrings
from spurdog.text.tokenizer.vocabulary import Vocabulary

_CONTEXT_TOKENS = 4  # Enough for the bytes of any character.
_PROMPT_TOKENS_SEARCHED = 256


class Detokenizer:
    """Decodes one reply. Joined, its pieces equal a decoding of all the tokens, cut before a stop string."""

    __slots__ = (
        "_ahead",
        "_decoder",
        "_held",
        "_ignored",
        "_markers",
        "_provisional",
        "_search",
        "_sent",
        "_skips_special",
        "_special",
        "_stops",
        "stopped",
        "withheld",
    )

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int],
        stops: Sequence[str] = (),
        markers: Mapping[int, str] | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        self._decoder = (
            _ByteLevelDecoder(vocabulary)
            if vocabulary.is_byte_level
            else _ContextDecoder(vocabulary, prompt_ids)
        )
        self._special, self._skips_special = vocabulary.special, skip_special_tokens
        self._markers = markers or {}
        self._stops, self._search = stops, None
        if stops:
            self._search = StopSearch(stops if isinstance(stops, StopStrings) else StopStrings(stops))
        self._held = ""
        self._sent = 0
        """The position of the held text."""
        self._ignored = 0
        """The end of the text that came before `min_tokens`."""
        self._provisional: list[str] = []
        self._ahead: StopSearch | None = None
        """The search as it will be if the provisional text proves right."""
        self.stopped: str | None = None
        """The stop string that matched. No text is returned after it."""
        self.withheld = ""
        """The part of it that was cut from the text. That is all, unless some had been sent."""

    def push(self, token: int, stoppable: bool = True) -> str:
        """Takes the next token, and returns the text that is now safe to send."""
        if self.stopped is not None:
            return ""
        if token in self._markers:
            # The parser inserts the marker when it sees this token, so flush all the text before it.
            return self._release(self._decoder.flush(), stoppable, (token, self._markers[token]))
        if token in self._special:
            if not self._skips_special:
                return self._release(self._decoder.flush() + self._special[token], stoppable)
            # A control token has no text, but naming one as a stop string should still work.
            if not stoppable or self._special[token] not in self._stops:
                return ""
            text = self.flush()
            if self.stopped is None:
                self.stopped = self.withheld = self._special[token]
            return text
        text, is_final = self._decoder.push(token)
        if is_final:
            return self._release(text, stoppable) if self._search else text
        return self._look_ahead(self._search, text, stoppable) if self._search and text else ""

    def flush(self) -> str:
        """Returns what was held back, once the reply has ended."""
        return self._release(self._decoder.flush(), True, last=True) if self.stopped is None else ""

    def _release(
        self, text: str, stoppable: bool, marker: tuple[int, str] | None = None, last: bool = False
    ) -> str:
        if self._search is None:
            return text
        self._held += text
        if self._ahead:
            if text.startswith(searched := "".join(self._provisional)):
                self._search, text = self._ahead, text[len(searched) :]
            self._ahead, self._provisional = None, []
        self._feed(self._search, text, stoppable, marker, last)
        end = self._search.length if marker or last else self._search.safe
        if self.stopped is not None:
            return self._held
        count = max(0, end - self._sent)
        text, self._held, self._sent = self._held[:count], self._held[count:], self._sent + count
        return text

    def _look_ahead(self, search: StopSearch, text: str, stoppable: bool) -> str:
        """Provisional text becomes final if the reply ends here, so a stop string in it already counts."""
        self._ahead = self._ahead or search.copy()
        self._provisional.append(text)
        self._feed(self._ahead, text, stoppable, None, False)
        return "" if self.stopped is None else self._held

    def _feed(
        self, search: StopSearch, text: str, stoppable: bool, marker: tuple[int, str] | None, last: bool
    ) -> None:
        """At a match, leaves only the text before it held."""
        if match := search.push(text, self._ignored if stoppable else math.inf, marker, last):
            start, self.stopped = match
            self.withheld = self.stopped[max(0, self._sent - start) :]
            self._held = "".join([self._held, *self._provisional])[: max(0, start - self._sent)]
        elif not stoppable:
            self._ignored = search.length


class _ByteLevelDecoder:
    """For byte-level tokenizers, whose text is just their tokens' bytes read as UTF-8."""

    __slots__ = ("_known", "_partial", "_token_bytes")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_bytes, self._known = vocabulary.token_bytes, vocabulary.known_texts
        self._partial = b""

    def push(self, token: int) -> tuple[str, bool]:
        starts_whole = not self._partial and token < len(self._known)
        if starts_whole and (text := self._known[token]) is not None:
            return text, True
        data = self._partial + self._token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        if starts_whole and used == len(data):
            self._known[token] = text
        self._partial = data[used:]
        return text, True

    def flush(self) -> str:
        data, self._partial = self._partial, b""
        return data.decode(errors="replace")


class _ContextDecoder:
    """For tokenizers where a token's text depends on the one before: decodes both, and keeps the new text."""

    __slots__ = ("_context", "_known", "_partial", "_run", "_unfinished", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        recent = islice(reversed(prompt_ids), _PROMPT_TOKENS_SEARCHED)
        last = next((token for token in recent if token not in vocabulary.special), None)
        if last is not None and vocabulary.is_byte(last):
            last = vocabulary.plain_id  # The prompt's bytes must not join the reply's.
        self._run: list[int] = []
        """The byte tokens since the last final text."""
        self._partial: bytes | None = b""
        """The run's unfinished character, or None once the run is not UTF-8."""
        self._commit([] if last is None else [last])

    def push(self, token: int) -> tuple[str, bool]:
        """Returns new text, and whether it is final. Final text replaces any provisional text before it."""
        if self._vocabulary.is_byte(token):
            # One bad byte turns its whole run into U+FFFD, so a run is provisional until it ends.
            return self._push_byte(token), False
        if not self._vocabulary.has(token):
            return "", False
        tokens = [*self._context, *self._run, token]
        text = self._vocabulary.decode(tokens)[self._known :]
        # Without byte tokens, a last U+FFFD may be a character that the next token finishes.
        unfinished = text.endswith("\ufffd") and not self._vocabulary.has_byte_tokens
        self._commit(tokens[-_CONTEXT_TOKENS:] if unfinished else [token], unfinished)
        return text[:-1] if unfinished else text, True

    def flush(self) -> str:
        text = self._vocabulary.decode(self._context + self._run)[self._known :]
        self._commit([self._vocabulary.plain_id] if self._unfinished else self._context)
        return text

    def _push_byte(self, token: int) -> str:
        self._run.append(token)
        if self._partial is None:
            return ""
        data = self._partial + self._vocabulary.token_bytes(token)
        try:
            char, _ = utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            self._partial = None
            return ""
        self._partial = b"" if char else data
        if not char:
            return ""
        # The decoder may change a character, as when it strips the first space of a text.
        before = self._context if len(self._run) == len(data) else [self._vocabulary.plain_id]
        decode = self._vocabulary.decode
        return decode(before + self._run[-len(data) :])[len(decode(before)) :]

    def _commit(self, context: list[int], unfinished: bool = False) -> None:
        self._context, self._unfinished = context, unfinished
        self._known = len(self._vocabulary.decode(context)) - unfinished
        self._run, self._partial = [], b""
