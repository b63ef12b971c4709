"""All that the engine knows of text."""

from collections.abc import Sequence
from typing import Protocol


class Detokenizer(Protocol):
    """Turns one reply's tokens into text as they come."""

    @property
    def stopped(self) -> str | None:
        """The stop string that matched, once one has."""

    def push(self, token: int) -> str:
        """The text that is now safe to send: no partial character, no part of a possible stop string."""

    def flush(self) -> str:
        """What is still held back when the reply ends."""


class Codec(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_ids(self) -> frozenset[int]: ...

    def detokenizer(self, prompt_ids: Sequence[int], stops: Sequence[str] = ()) -> Detokenizer: ...
