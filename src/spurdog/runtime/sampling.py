"""Samples or scores a token from a row of logits. Sampling needs no sort of the whole vocabulary."""

import math
import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from spurdog.core.step import (
    LogitsAdjustment,
    PoolerOutput,
    RowRequest,
    SampledToken,
    SamplingSpec,
    ScoringSpec,
)

Row = NDArray[np.float32]

_BLOCK = 256
_GROUPS = 1024
_MASK = 2**64 - 1
# Below this range sampling is greedy, and above it uniform. Outside it f32 could overflow.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-20, 1e20
# exp(-80) is far too small ever to be drawn. Much lower are the denormals, which are slow.
_FLOOR = -80.0
_LARGEST = 1e30
_MINUS_INFINITY = np.float32(-np.inf).view(np.int32)


def answer(
    request: RowRequest,
    logits: Row,
    best: int | None = None,
    logsumexp: float | None = None,
    drawn: int | None = None,
) -> SampledToken:
    """`best` is the row's first argmax and `logsumexp` its logsumexp, where the caller has them.
    `drawn` is what the program made of the request's `program_request`.

    A row that is not finite gives a NaN logprob.
    """
    if best is None:
        best = int(logits.argmax())
    if logsumexp is None:
        peak = logits.item(best)
        logsumexp = peak + math.log(np.exp(logits - peak).sum()) if math.isfinite(peak) else peak
    best, logsumexp = int(best), float(logsumexp)
    if not math.isfinite(logsumexp):
        return SampledToken(0, math.nan)

    if isinstance(request, ScoringSpec):
        return _score(request, logits, best, logsumexp)
    if request.scored_tokens:
        return SampledToken(0, 0.0, pooled=PoolerOutput(logits[list(request.scored_tokens)]))
    if drawn is not None and best < request.vocab_size and _allows(request.adjustment, drawn):
        token, logits = drawn, logits[: request.vocab_size]
    else:
        if request.vocab_size < len(logits):
            logits = logits[: request.vocab_size]
            if best >= request.vocab_size:
                best = int(logits.argmax())
        greedy = is_greedy(request)
        adjusted = logits
        if request.adjustment and not (
            greedy and _only_masks(request.adjustment) and _allows(request.adjustment, best)
        ):
            adjusted = _adjust(logits, request.adjustment)
            best = int(adjusted.argmax())
        token = best if greedy else _sample(request, adjusted, best)

    if request.logprobs_mode == "raw_logprobs":
        return _report(request, token, logits, logsumexp)
    if request.logprobs_mode == "raw_logits":
        return _report(request, token, logits, 0.0, math.inf)
    shifted, shift = _processed(request, logits, token)
    if request.logprobs_mode == "processed_logits":
        return _report(request, token, shifted, -shift, math.inf)
    return _report(request, token, shifted, math.log(np.exp(np.maximum(shifted, _FLOOR)).sum()))


def _score(request: ScoringSpec, logits: Row, best: int, logsumexp: float) -> SampledToken:
    """An evaluation asks every row for its likeliest token, which is known without reading the row."""
    token, known = request.token, logits[: request.vocab_size]
    if request.top_logprobs == 1 and best < len(known):
        own, likeliest = (min(logits.item(each) - logsumexp, 0.0) for each in (token, best))
        score = SampledToken(token, own, ((best, likeliest),))
    else:
        score = _report(request, token, logits, logsumexp)
    score.rank = 1 if token == best else 1 + int(np.count_nonzero(known > logits[token]))
    return score


def _report(request: RowRequest, token: int, logits: Row, less: float, most: float = 0.0) -> SampledToken:
    """Takes `less` from each logit that is asked for. Rounding must not take a logprob past `most`."""
    logprob = min(logits.item(token) - less, most)
    if not request.top_logprobs:
        return SampledToken(token, logprob)
    ids = _largest(logits[: request.vocab_size], request.top_logprobs)
    ranked = sorted(zip(ids.tolist(), logits[ids].tolist(), strict=True), key=lambda pair: -pair[1])
    return SampledToken(token, logprob, tuple((other, min(logit - less, most)) for other, logit in ranked))


def _processed(spec: SamplingSpec, logits: Row, token: int) -> tuple[Row, float]:
    """The logits that `token` was drawn from, less their largest, and that largest.

    A token that couldn't have been drawn has minus infinity. As in vLLM, a temperature of 0 scales and
    truncates nothing.
    """
    logits = _adjust(logits, spec.adjustment) if spec.adjustment else logits
    peak = float(logits.max())
    if spec.temperature < MIN_TEMPERATURE:
        return logits - peak, peak
    temperature, top_k = min(spec.temperature, MAX_TEMPERATURE), spec.top_k if spec.top_p else 1
    with np.errstate(over="ignore"):
        shifted = (logits - peak) / temperature
    ids = _largest(logits, top_k) if top_k > 0 else slice(None)
    kept, least = shifted[ids], math.log(spec.min_p) if spec.min_p else -math.inf
    if spec.top_p < 1:
        ordered = np.sort(kept)[::-1]
        masses = np.exp(np.maximum(ordered, _FLOOR)).cumsum(dtype=np.float64)
        least = max(least, ordered.item(masses.searchsorted(spec.top_p * masses.item(-1))))
    # The sampler rounds its sums differently, so its token may be just past the edge.
    row = np.full_like(shifted, -np.inf)
    row[ids] = np.where(kept >= min(least, shifted.item(token)), kept, -np.inf)
    return row, peak / temperature


def is_greedy(request: SamplingSpec) -> bool:
    return request.temperature < MIN_TEMPERATURE or request.top_k == 1 or request.top_p == 0


def program_request(request: RowRequest) -> bytes | None:
    """The request as a program's sampler reads it, if that can serve it. That depends on nothing else."""
    if (
        isinstance(request, ScoringSpec)
        or request.top_k > 0
        or request.temperature < MIN_TEMPERATURE
        or not request.top_p
    ):
        return None
    # Keeping an allowed token, and otherwise drawing among the allowed, gives just the masked distribution.
    if request.adjustment and not (
        _only_masks(request.adjustment) and request.top_p == 1 and not request.min_p
    ):
        return None
    logit_scale = math.log2(math.e) / min(request.temperature, MAX_TEMPERATURE)
    return (
        struct.pack("<3fi", logit_scale, request.top_p, request.min_p, request.vocab_size)
        + _digest(request.key, 0)[:8]
    )


def _only_masks(adjustment: LogitsAdjustment) -> bool:
    return not (adjustment.repeated_tokens.size or adjustment.biased_tokens.size)


def _allows(adjustment: LogitsAdjustment | None, token: int) -> bool:
    """A grammar usually allows the token that the model wanted."""
    if adjustment is None:
        return True
    if adjustment.suppressed_tokens.size and token in adjustment.suppressed_tokens:
        return False
    allowed = adjustment.token_bitmask() if adjustment.token_bitmask else None
    return allowed is None or (token // 8 < len(allowed) and bool(allowed.item(token // 8) >> token % 8 & 1))


def _adjust(logits: Row, adjustment: LogitsAdjustment) -> Row:
    logits = logits.copy()
    if adjustment.repeated_tokens.size:
        repeated = adjustment.repeated_tokens[adjustment.repeated_tokens < len(logits)]
        # Beyond these the result is clipped anyway, and f64 could overflow.
        values, penalty = (
            logits[repeated].astype(np.float64),
            min(max(adjustment.repetition_penalty, 1e-60), 1e60),
        )
        logits[repeated] = np.where(values > 0, values / penalty, values * penalty).clip(-_LARGEST, _LARGEST)
    logits[adjustment.biased_tokens] += adjustment.biases
    logits[adjustment.suppressed_tokens] = -2 * _LARGEST
    if adjustment.token_bitmask and (bitmask := adjustment.token_bitmask()) is not None:
        allowed = np.unpackbits(bitmask, count=len(logits), bitorder="little")
        # Arithmetic on the bits, because a branch for each token is several times slower.
        bits = logits.view(np.int32)
        bits ^= _MINUS_INFINITY
        bits *= allowed
        bits ^= _MINUS_INFINITY
    return logits


def _sample(spec: SamplingSpec, logits: Row, best: int) -> int:
    """Applies temperature, top_k, top_p and min_p, in that order, as transformers does."""
    peak = logits.item(best)
    if 0 < spec.top_k < len(logits):
        ids = _largest(logits, spec.top_k)
        return int(ids[_draw_from_nucleus(spec, logits[ids], peak)])
    return _draw_from_nucleus(spec, logits, peak)


def _draw_from_nucleus(spec: SamplingSpec, logits: Row, peak: float) -> int:
    """Rejection sampling: it draws from the whole row, then tests the token against top_p and min_p.

    Both keep the likeliest tokens, so a rejection also rules out every token that is no likelier. That
    halves what is left, on average, and the best token always passes. Tokens that tie are kept together.
    """
    temperature = min(spec.temperature, MAX_TEMPERATURE)
    weights = np.empty(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
    weights[len(logits) :] = 0
    row, blocks = weights[: len(logits)], weights.reshape(-1, _BLOCK)
    np.subtract(logits, peak, out=row)
    np.maximum(row, _FLOOR * temperature, out=row)
    if temperature != 1:
        row *= 1 / temperature
    np.exp(row, out=row)

    bounds = _block_bounds(blocks)
    total = bounds.item(-1)
    attempt = 0
    while True:
        across, within = _uniforms(spec.key, attempt)
        block = int(bounds.searchsorted(across * bounds.item(-1), "right"))
        inner = blocks[block].cumsum(dtype=np.float64)
        token = block * _BLOCK + int(inner.searchsorted(within * inner.item(-1), "right"))
        logit, weight = logits.item(token), weights.item(token)
        likely = weight >= spec.min_p
        # A token heavier than all that top_p may cut off can't be among those cut.
        if logit == peak or (likely and weight > (1 - spec.top_p) * total):
            return token
        row *= logits > logit
        bounds = _block_bounds(blocks)
        if likely and bounds.item(-1) < spec.top_p * total:
            return token
        attempt += 1


def _block_bounds(blocks: Row) -> NDArray[np.float64]:
    # einsum's sum is vectorized, and `sum(axis=1)`'s is not.
    bounds: NDArray[np.float64] = np.einsum("ij->i", blocks).cumsum(dtype=np.float64)
    return bounds


def _digest(key: tuple[int, int, int], attempt: int) -> bytes:
    seed, choice, position = key
    return blake2b(struct.pack("<4Q", seed & _MASK, choice, position, attempt), digest_size=16).digest()


def _uniforms(key: tuple[int, int, int], attempt: int) -> tuple[float, float]:
    """Two numbers strictly between 0 and 1 that depend on nothing but the arguments."""
    first, second = struct.unpack("<2Q", _digest(key, attempt))
    return ((first >> 13) + 0.5) / 2**51, ((second >> 13) + 0.5) / 2**51


def _largest(logits: Row, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, in rising order of id. The lower id wins a tie."""
    if count >= len(logits):
        return np.arange(len(logits))
    maxima = logits
    if 4 * count <= _GROUPS <= len(logits):
        # Each group's maximum is a different logit, so `count` of them bound the answer from below.
        maxima = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    values = logits[ids]
    least = np.partition(values, -count)[-count]
    keep: NDArray[np.bool_] = values > least
    keep[np.flatnonzero(values == least)[: count - np.count_nonzero(keep)]] = True
    return ids[keep]
