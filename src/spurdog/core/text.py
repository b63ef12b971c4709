"""The interfaces through which the engine uses the tokenizer, grammars and parsers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spurdog.core.options import SamplingParams
from spurdog.core.outputs import ToolCall
from spurdog.core.step import PoolerOutput


class Detokenizer(Protocol):
    """Turns one reply's tokens into text as they come."""

    @property
    def stopped(self) -> str | None:
        """The stop string that matched, once one has."""

    @property
    def withheld(self) -> str:
        """The part of that stop string that was cut from the text."""

    def push(self, token: int, stoppable: bool = True) -> str:
        """The text that is now safe to send: no partial character, no part of a possible stop string."""

    def flush(self) -> str:
        """What is still held back when the reply ends."""


class GrammarMatcher(Protocol):
    """A grammar, and one reply's state in it. Its methods raise `RequestError` if it can't go on."""

    def allowed(self) -> NDArray[np.uint8]:
        """A new array with a bit for each token that may come next, lowest first. At least one is set."""

    def accept(self, token: int) -> None: ...

    def copy(self) -> "GrammarMatcher": ...


class ImageSlots(Protocol):
    """Takes a conversation's images while its text is rendered."""

    marker: str
    """Stands for each in a message's content. No client can guess it, and no template changes it."""
    placeholder: str
    """The token that a template writes for an image part."""
    inline: str
    """All that it would write, for a template that takes no such parts."""
    wants_parts: bool
    """Whether every message's content should be a list."""

    def add(self, part: Mapping[str, Any], where: str) -> None: ...

    def expand(self, text: str) -> str:
        """Gives each placeholder in a rendered prompt the text that goes around its image."""


class Piece(NamedTuple):
    """A parsed delta of a reply."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    """A call comes in parts: each has its index, id and name, and the next part of its arguments."""


class Parser(Protocol):
    """Splits one reply's text into content, reasoning and tool calls as it comes."""

    def push(self, token: int | None, text: str, last: bool) -> Piece:
        """`text` is what the detokenizer gave for `token`. With `last`, nothing more may be held back."""


class Endings(NamedTuple):
    """What ends a request's replies, in the form that they all share."""

    stops: Sequence[str]
    ids: frozenset[int]


@dataclass(frozen=True)
class OutputFormat:
    """What a request's replies must look like, and how they are read."""

    matcher: GrammarMatcher | None = None
    """At the grammar's start. Each reply gets a copy."""
    parser: Callable[[], Parser] | None = None
    markers: Mapping[int, str] = field(default_factory=dict)
    """Tokens that the parser knows by their ids, so the detokenizer gives no text for them."""
    param: str | None = None
    """The option that asked for the grammar."""
    free_text: bool = False
    """Whether the grammar allows any content, and constrains only calls."""
    embed: Callable[[PoolerOutput], NDArray[np.float32]] | None = None
    """This or `score` makes an encoder's output."""
    score: Callable[[PoolerOutput], float] | None = None
    scored_tokens: tuple[int, ...] = ()
    """The tokens whose logits a generator gives to `score`."""
    index_stops: Callable[[Sequence[str]], Sequence[str]] = tuple
    """Prepares stop strings for the detokenizer, which must not look for them in the reasoning."""
    bad_words: Sequence[tuple[int, ...]] = ()
    """The runs of tokens that a reply must not have."""
    endings: Endings | None = None
    """From `endings_for`, once for the request. Without it, each reply makes its own."""

    def endings_for(self, params: SamplingParams, eos_ids: frozenset[int]) -> Endings:
        ids = frozenset() if params.ignore_eos else eos_ids
        return Endings(
            self.index_stops(params.stop) if params.stop else (),
            ids.union(params.stop_token_ids) if params.stop_token_ids else ids,
        )


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_ids(self) -> frozenset[int]: ...

    def detokenizer(
        self,
        prompt_ids: Sequence[int],
        stops: Sequence[str] = (),
        markers: Mapping[int, str] | None = None,
        skip_special_tokens: bool = True,
    ) -> Detokenizer: ...
