"""The contract between the engine and an executor: a batch goes in, and only what it asked for comes out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spurdog.core.cost import StepCost
from spurdog.core.images import ImageTokens
from spurdog.core.options import LogprobsMode

NO_PAGE = -1
"""In a page table, where a sliding window has passed. It is never read."""


class KvCacheGroup(NamedTuple):
    """A pool of pages for some of the layers. Its page ids run from 0 up to `total_pages`, exclusive."""

    total_pages: int
    sliding_window: int | None = None
    """If it is set, a page is freed once no later query can see it."""


@dataclass(frozen=True, slots=True)
class Capabilities:
    """An executor's limits. The scheduler obeys them and never asks which executor it has."""

    vocab_size: int
    max_context: int
    page_tokens: int
    cache_groups: tuple[KvCacheGroup, ...]
    """The first sets the longest sequence. The rest hold that too, or else a window and a whole step."""
    max_num_batched_tokens: int
    max_num_seqs: int
    max_outputs: int
    """The most rows per step that can ask for a sampled token or a logprob."""
    whole_prompts: bool = False
    """If set, there is no chunked prefill or prefix caching: a span of several tokens is a whole sequence."""
    span_alignment: int = 1
    """A span of several tokens starts at a multiple of this, which divides `page_tokens`."""
    known_logits: int | None = None
    """Only this many of each row's largest logits exist."""
    true_logprobs: bool = True
    """If not, they are normalized over the known logits alone."""
    true_logits: bool = True
    """If not, the program has normalized them."""
    scores_prompts: bool = True
    """If not, only a span's last row can have a request."""
    can_verify_drafts: bool = False
    """Whether it is batch invariant, which exact speculative decoding needs."""
    state_slots: int = 0
    """A model with recurrent layers has at least two. Each holds one sequence's state at one position."""
    overlaps_steps: bool = False
    """Whether its steps are `OverlappedStep`s."""
    is_mtp: bool = False
    """Whether it runs another executor's layer for multi-token prediction, on that one's hidden states."""
    whole_images: bool = False
    """If set, an image's tokens see each other, so no span may end among them."""


@dataclass(frozen=True, slots=True)
class LogitsAdjustment:
    """What the logits processors do to a row before it is sampled, in this order."""

    repeated_tokens: NDArray[np.intp]
    repetition_penalty: float
    """Divides each repeated token's logit, or multiplies it if it is negative."""
    biased_tokens: NDArray[np.intp]
    biases: NDArray[np.float32]
    suppressed_tokens: NDArray[np.intp]
    """Sampled only if nothing else is allowed."""
    token_bitmask: Callable[[], NDArray[np.uint8] | None] | None
    """Gives a bit for each token that is allowed, lowest first.

    A grammar's mask is computed during the forward pass, so call this only after that. It gives None if the
    mask is late, and the engine then discards the row's answer.
    """


# A step makes a SamplingSpec, a Span and a SampledToken for each sequence. Frozen ones are slow to make.
@dataclass(slots=True)
class SamplingSpec:
    """Asks a row for a sampled token, which is a pure function of the row's logits and these fields."""

    key: tuple[int, int, int]
    """(seed, choice, position), the only source of randomness."""
    vocab_size: int
    """Ids from here on are padding that the tokenizer lacks, and are never sampled."""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    top_logprobs: int = 0
    adjustment: LogitsAdjustment | None = None
    scored_tokens: tuple[int, ...] = ()
    """If there are any, the answer is their logits, as its `pooled`, and nothing is sampled."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What the answer's `logprob` and `top` hold. It changes no token."""


@dataclass(frozen=True, slots=True)
class ScoringSpec:
    """Asks a row for the raw logprob and the rank of a known next token."""

    token: int
    top_logprobs: int = 0
    vocab_size: int | None = None
    """Ids from here on are padding, and are never among the top logprobs."""


RowRequest = SamplingSpec | ScoringSpec


@dataclass(frozen=True, slots=True)
class PoolerOutput:
    """The result for a whole text: its embedding, or the one or two logits that make its score."""

    vector: NDArray[np.float32]


@dataclass(slots=True)
class SampledToken:
    """The answer to a `RowRequest`."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest (token, logprob) pairs, best first."""
    pooled: PoolerOutput | None = None
    """An encoder's answer to any request."""
    rank: int = 0
    """For a `ScoringSpec`: one more than the number of likelier tokens."""


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. Those before `start` are already in the KV cache."""

    tokens: Sequence[int]
    start: int
    page_tables: Sequence[Sequence[int]]
    """One for each cache group. Each reaches at least to the span's end."""
    requests: Sequence[RowRequest] = ()
    """One for each of the span's last `len(requests)` rows."""
    states: Sequence[int] = ()
    """With recurrent layers: the slot with the state before the span, and the one to write after each row.

    The first is not read at position 0. A slot may be given many times, and keeps the last that was written.
    """
    adapter: int = 0
    """The `start` of its LoRA adapter."""
    images: Sequence[ImageTokens] = ()
    """All of the sequence's, in order. Those that the span reaches have their embeddings."""


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int


@dataclass(frozen=True, slots=True)
class StepBatch:
    spans: Sequence[Span]
    copies: Sequence[PageCopy] = ()
    """Made in this order, before the spans run."""


StepResult = Sequence[Sequence[SampledToken]]
"""For each span, the answers to its requests."""


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Waits for the step. It is called once."""


class OverlappedStep(PendingStep, Protocol):
    """Once it has been told to `sample`, the next step may be submitted before its result is taken.

    In that next step, the token -1 - n stands for the one that this step's nth request chooses.
    """

    def sample(self, adjustments: Mapping[int, LogitsAdjustment]) -> None:
        """These take the place of the requests' own, by number. The last step's result must come first."""


class PageStore(Protocol):
    """Keeps copies of an executor's pages, by hash. The pools are its cache groups, then its states."""

    @property
    def is_busy(self) -> bool:
        """Whether so much is waiting to be written that `save` should wait."""

    def start(self, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when it is no longer busy."""

    def has(self, pool: int, page_hash: bytes) -> bool: ...

    def load(self, pool: int, page_hash: bytes, page: int) -> bool:
        """Fills the page, and says whether it could. If not, it no longer has that hash."""

    def save(self, pool: int, page_hash: bytes, page: int, index: int) -> None:
        """`index` is the page's place in its sequence. Later pages are evicted first."""

    def flush(self) -> None:
        """Waits for what has been saved to be written."""

    def close(self) -> None: ...


class WeightHolder(Protocol):
    """An executor or a vision tower whose weights can be replaced."""

    def staged_weights(self, archive: NDArray[np.uint8]) -> AbstractContextManager[Callable[[], None]]:
        """Does all that might fail, beside the steps, and gives what swaps the weights in between two.

        Leaving the block frees the version that is not in use.
        """


class Executor(Protocol):
    """Runs a model over a paged KV cache that it owns. Only one thread may use it."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def cost(self) -> StepCost:
        """Its present estimate, which may change as it times its steps."""

    def submit(self, batch: StepBatch) -> PendingStep:
        """Starts a step, which writes the spans' keys and values into their pages and answers their requests.

        It may return before the step has run. Unless it `overlaps_steps`, the result must be taken before
        the next step is submitted.
        """

    def check(self) -> None:
        """Raises `EngineError` if it can no longer give right answers. Any thread may call this one."""

    def close(self) -> None: ...
