"""A sequence, as the scheduler sees it: tokens, and a count of those already computed."""

import copy
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.core.images import Image, ImageTokens
from spurdog.core.lora import Adapter
from spurdog.core.options import SamplingParams
from spurdog.core.step import NO_PAGE, RowRequest, SampledToken, SamplingSpec, ScoringSpec
from spurdog.engine.grammar_masks import GrammarState
from spurdog.engine.logits_processors import LogitsProcessors
from spurdog.engine.speculative.ngram import NgramIndex, NgramProposer


class SharedPrompt:
    """What a prompt's choices have in common, so that a waiting one holds no memory of its own."""

    def __init__(
        self,
        tokens: list[int],
        adapter: Adapter | None = None,
        images: Sequence[ImageTokens] = (),
        model_key: str = "",
    ) -> None:
        self.tokens, self.adapter, self.images, self.model_key = tokens, adapter, images, model_key
        self.adapter_start = adapter.start if adapter else 0
        self.page_hashes: list[bytes] = []
        self.ngrams = NgramIndex(tokens)

    @cached_property
    def distinct_tokens(self) -> NDArray[np.intp]:
        return np.fromiter(set(self.tokens), np.intp)


@dataclass(slots=True)
class StateSlots:
    """Where a running sequence's recurrent state is. `StateCache` manages it."""

    current: int = NO_PAGE
    """After its computed tokens."""
    target: int = NO_PAGE
    """Where its next span writes. It may be the same."""
    snapshots: frozenset[int] = frozenset()
    """The counts of pages after which its prompt is worth a snapshot."""
    rows: list[int] = field(default_factory=list)
    """Where each row of its span writes, once that is planned."""
    latest: bytes | None = None
    """The hash of a snapshot that its next one replaces."""

    @property
    def held(self) -> list[int]:
        return sorted({self.current, self.target} - {NO_PAGE})


class SequenceState:
    job: Any
    """The engine's, which the scheduler never reads."""

    def __init__(
        self, prompt: SharedPrompt, params: SamplingParams, vocab_size: int, choice: int = 0
    ) -> None:
        self.prompt = prompt
        self.tokens = prompt.tokens
        """The prompt's own list, until `start`. The last may be negative, while a step is choosing it."""
        self.num_computed = 0
        """How many tokens have their keys and values in the KV cache."""
        self.page_tables: list[list[int]] = []
        """One for each cache group while it is running, and none otherwise."""
        self.state = StateSlots()
        self.arrival = (0, 0)
        """Lower is older. A fork shares the first number with its parent."""
        self.started = False
        """Whether it has ever run. It stays so through a preemption."""
        self.asked_store = False
        """Whether the prefix cache's second tier has been searched for its prompt."""
        self.paused = False
        """Whether it sits steps out: for the other beams, for its grammar's mask, or for its reader."""
        self.request: object = None
        """The same for all the sequences of a request that can go on without each other. Beams have none."""
        self.logits_processors: LogitsProcessors | None = None
        self.proposer: NgramProposer | None = None
        """Only a sequence that may be given draft tokens has one."""
        self.seed = 0
        self.max_length = 0
        """Of its prompt and reply together."""
        self.unscored = range(len(self.tokens) - 1 if params.prompt_logprobs is not None else 0)
        """The prompt's rows that have yet to give the logprob of the token after them."""
        self.scores: list[SampledToken] = []
        """What the rows before those gave."""
        self.prompt_top_logprobs = params.prompt_logprobs or 0
        self.extra_keys: dict[str, str] = {"model": prompt.model_key}
        """What sequences must have in common to share a page, besides their tokens and images."""
        if params.cache_salt:
            self.extra_keys["cache_salt"] = params.cache_salt
        if prompt.adapter:
            self.extra_keys["lora"] = prompt.adapter.key
        self.missing_images: list[Image] = []
        """Those that it waits for the vision tower to encode."""
        self.vocab_size = vocab_size
        self.scored_tokens: tuple[int, ...] = ()
        self._params = params
        self._top_logprobs = max(params.top_logprobs or 0, params.num_beams if params.num_beams > 1 else 0)
        self._choice = choice
        self._hashes = prompt.page_hashes

    def start(self) -> None:
        self.started = True
        self.tokens, self._hashes = list(self.tokens), list(self._hashes)

    @property
    def grammar(self) -> GrammarState | None:
        return self.logits_processors.grammar if self.logits_processors else None

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed. So are those of each after it."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def add_scores(self, scores: Sequence[SampledToken]) -> None:
        self.scores += scores
        self.unscored = self.unscored[len(scores) :]

    def will_score_for(self, other: "SequenceState", end: int) -> bool:
        """Whether it has yet to score row `end - 1` as `other` needs, if their tokens before `end` agree."""
        return (
            end - 1 in self.unscored
            and end - 1 in other.unscored
            and self.tokens[end] == other.tokens[end]
            and self.prompt_top_logprobs >= other.prompt_top_logprobs
        )

    def image_around(self, position: int) -> ImageTokens | None:
        """The one that has tokens both before that position and from it on."""
        return next((run for run in self.prompt.images if run.start < position < run.end), None)

    def requests(self, end: int) -> tuple[RowRequest, ...]:
        """What is asked of the rows before `end`."""
        if not self.unscored:
            return (self.sampling_spec(end),) if end == len(self.tokens) else ()
        scores = tuple(
            ScoringSpec(self.tokens[row + 1], self.prompt_top_logprobs, self.vocab_size)
            for row in self.unscored[: max(0, end - self.unscored.start)]
        )
        return (*scores, self.sampling_spec(end)) if end == len(self.tokens) else scores

    def sampling_spec(self, position: int) -> SamplingSpec:
        """Its random key depends on the position, so no history of steps can change the token."""
        params = self._params
        return SamplingSpec(
            (self.seed, self._choice, position),
            self.vocab_size,
            params.temperature,
            params.top_p,
            params.top_k,
            params.min_p,
            self._top_logprobs,
            self.logits_processors.adjustment() if self.logits_processors else None,
            self.scored_tokens,
            params.logprobs_mode,
        )

    def copy(self) -> "SequenceState":
        fork = copy.copy(self)
        fork.tokens, fork._hashes = list(self.tokens), list(self._hashes)
        fork.page_tables = [list(table) for table in self.page_tables]
        return fork

    def page_hash(self, index: int, page_tokens: int) -> bytes:
        """The prefix cache's key for a full page. It covers `extra_keys`, and the prompt up to its end.

        It is cryptographic, since a collision would give one user a page of another's prompt.
        """
        hashes = self._hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else _root_hash(self.extra_keys)
            start = len(hashes) * page_tokens
            content = array("I", self.tokens[start : start + page_tokens]).tobytes()
            for run in self.prompt.images:
                if start <= run.start < start + page_tokens:
                    content += array("I", [run.start, run.first]).tobytes() + run.image.key
            hashes.append(blake2b(parent + content, digest_size=32).digest())
        return hashes[index]


def _root_hash(extra_keys: dict[str, str]) -> bytes:
    # Personalized, so that no choice of keys gives the hash of a page.
    return blake2b(
        json.dumps(extra_keys, sort_keys=True).encode(), digest_size=32, person=b"extra keys"
    ).digest()
