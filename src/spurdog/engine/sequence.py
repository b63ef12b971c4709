"""A sequence, as the scheduler sees it: tokens, and a count of those already computed."""

import copy
import secrets
from array import array
from hashlib import blake2b
from typing import Any

from spurdog.core.options import Params
from spurdog.core.step import Draw


class Sequence:
    job: Any
    """The engine's, which the scheduler never reads."""

    def __init__(self, prompt: list[int], params: Params, vocab_size: int, choice: int = 0) -> None:
        self.tokens = list(prompt)
        self.computed = 0
        """How many tokens have their keys and values in `pages`."""
        self.pages: list[int] = []
        self.started = False
        """Whether it has ever run. It stays so through a preemption."""
        self.parked = False
        """Whether it waits to be given its next token, as a beam does for the others."""
        self._params = params
        self._choice = choice
        self._vocab_size = vocab_size
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._digests: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def draw(self) -> Draw:
        """How to sample the next token. Its key has the position, so no history of steps can change it."""
        params = self._params
        return Draw(
            (self._seed, self._choice, len(self.tokens)),
            self._vocab_size,
            params.temperature,
            params.top_p,
            params.top_k,
            params.min_p,
            max(params.top_logprobs or 0, params.num_beams if params.num_beams > 1 else 0),
        )

    def copy(self) -> "Sequence":
        twin = copy.copy(self)
        twin.tokens, twin.pages, twin._digests = list(self.tokens), list(self.pages), list(self._digests)
        return twin

    def digest(self, page: int, page_tokens: int) -> bytes:
        """Names every token up to the end of a full page.

        It is cryptographic, since a collision would give one user a page of another's prompt.
        """
        digests = self._digests
        while len(digests) <= page:
            start = len(digests) * page_tokens
            content = array("I", self.tokens[start : start + page_tokens]).tobytes()
            digests.append(blake2b((digests[-1] if digests else b"") + content, digest_size=32).digest())
        return digests[page]
