"""What callers get back: outputs, results, statuses and counts."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from spurdog.core.fingerprint import Fingerprint

FinishReason = Literal["stop", "length", "tool_calls"]
Task = Literal["generate", "embed", "rerank"]
TopLogprobs = tuple[tuple[int, float], ...]
"""The likeliest (token, logprob) pairs at one position, best first."""


class GenerationStatus(Enum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    DROPPED = "dropped"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Usage:
    """One sequence's token counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """The part of the prompt that came from the prefix cache."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """A whole request's counts and times so far. A time is in seconds, and is None until it is known."""

    prompt_tokens: int
    """Each prompt counts once, however many replies it has."""
    cached_tokens: int
    completion_tokens: int
    queue_time: float | None
    """From its admission to its first step."""
    time_to_first_token: float | None
    """From its admission."""
    decode_time: float | None
    """From its first token to its latest."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """While streaming, `arguments` is a delta: only the part that is new."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, slots=True)
class GenerationOutput:
    """A delta of one sequence's reply. The lists have an entry for each token that is kept."""

    generated_ids: list[int]
    generated_log_probs: list[float]
    text: str
    """It can lag the tokens, since part of a character or of a stop string is held back."""
    finish_reason: FinishReason | None
    """Set on the sequence's last output only."""
    stop_reason: str | int | None
    """The stop string or stop token that matched, or "cancelled" (with "length") after `stop()`."""
    top_logprobs: list[TopLogprobs]
    text_offsets: list[int]
    """Where each token starts in the whole reply's text, in characters."""
    usage: Usage
    """The sequence's totals so far, not this delta's."""
    reasoning_content: str
    tool_calls: list[ToolCall]
    prompt_token_ids: list[int]
    """This and the next two are empty except in the sequence's first output."""
    prompt_logprobs: list[float]
    """If they were asked for: one for each token of the prompt after the first."""
    prompt_top_logprobs: list[TopLogprobs]
    embedding: NDArray[np.float32] | None = None
    """From `submit_embed`, unless it was stopped first."""
    score: float | None = None
    """From `submit_rerank`, unless it was stopped first."""
    prompt_ranks: list[int] = field(default_factory=list)
    """Beside `prompt_logprobs`. The likeliest token has rank 1."""
    seed: int = field(default=0, compare=False)
    """The request's, or else the one that was drawn for this prompt."""
    system_fingerprint: str = field(default="", compare=False)
    """Of the model as it was when it made this reply."""


@dataclass(frozen=True, slots=True)
class GenerationResult:
    """A whole reply."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    usage: Usage
    reasoning_content: str
    tool_calls: list[ToolCall]
    prompt_token_ids: list[int]
    prompt_logprobs: list[float]
    prompt_top_logprobs: list[TopLogprobs]
    alternatives: tuple["GenerationResult", ...] = ()
    """The prompt's other replies, with `n` or `num_beams`."""
    parsed: Any = None
    """An instance, if `response_format` was a Pydantic class and the reply finished with "stop"."""
    prompt_ranks: list[int] = field(default_factory=list)
    seed: int = field(default=0, compare=False)
    system_fingerprint: str = field(default="", compare=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class RankedDocument:
    index: int
    """Its index in the documents that were given."""
    score: float


@dataclass(frozen=True, slots=True)
class Histogram:
    """Durations, in seconds."""

    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    """One for each bucket, not cumulative. The last counts the durations above every bound."""
    total: float


@dataclass(frozen=True, slots=True)
class Stats:
    """An engine's load now, and its totals since it started. Each prompt of a list counts as a sequence."""

    running: int
    """Sequences that hold pages."""
    waiting: int
    """Sequences that are queued or preempted."""
    kv_pages_used: int
    """Held by live requests, in the first cache group. Pages kept only for prefix caching are not counted."""
    kv_pages_total: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    drops: int
    """Requests dropped before their end."""
    drafted_tokens: int
    accepted_drafts: int
    queue_time: Histogram
    """From each prompt's admission to its first step."""
    time_to_first_token: Histogram
    """From each request's admission."""
    token_gaps: Histogram
    """Between the steps that give a request tokens."""


@dataclass(frozen=True, slots=True)
class ModelDetails:
    """What is known of a model without loading it."""

    name: str
    task: Task
    max_context: int
    weights: str
    weight_bytes: int
    family: str
    """Its `model_type`."""
    parameters: int
    hidden_size: int
    digest: str
    """The SHA-256 of its packed weights, or for older bundles and exports of their paths, sizes and times."""
    modified: float
    """When it was packed, in seconds since 1970."""
    has_chat_template: bool = False
    takes_images: bool = False
    reasons: bool = False
    infills: bool = False
    """Whether it has tokens for filling in the middle."""
    fingerprint: Fingerprint | None = None
    """None unless it is loaded."""


def device_label(name: str) -> str:
    """What messages call an IREE driver."""
    return "cpu" if name == "local-task" else name


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What start-up chose. `str()` of it is a line for a log."""

    name: str
    device: str
    threads: int
    """0 on a GPU."""
    kernels: str
    weights: str
    vocab_size: int
    max_context: int
    kv_cache_tokens: int
    kv_cache_bytes: int
    """The pool's full size, over all its cache groups. On the CPU it costs memory only as it is used."""
    kv_page_tokens: int
    max_queue: int
    task: Task = "generate"
    """What the model is for. It refuses the other two, unless it is a causal LM that also reranks."""
    takes_images: bool = False
    takes_loras: bool = False
    """Whether it was started so that adapters can be loaded."""

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}, " if self.threads else ""
        return (
            f"{self.name} on {device_label(self.device)}: {threads}"
            f"{self.kernels} kernels, {self.weights} weights, a context of {self.max_context:,} tokens, "
            f"a KV cache of {self.kv_cache_tokens:,} tokens (up to {self.kv_cache_bytes / 2**20:,.0f} MiB)"
        )
