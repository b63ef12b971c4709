"""Encodes a step's requests for the device's sampler, and decodes its results."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from spurdog.core.options import MAX_TOP_LOGPROBS
from spurdog.core.recording import ADJUSTMENT, REQUEST, power_of_two
from spurdog.core.step import (
    LogitsAdjustment,
    PoolerOutput,
    RowRequest,
    SampledToken,
    SamplingSpec,
    ScoringSpec,
)
from spurdog.runtime.recorded.plan import padded
from spurdog.runtime.sampling import MAX_TEMPERATURE, MIN_TEMPERATURE, is_greedy

MAX_RESULT_WORDS = 4 + 2 * MAX_TOP_LOGPROBS
"""For each output."""
_SEED_MASK = 2**64 - 1
_LEAST_WORDS = 256
_MAX_PENALTY = 1e30


def encode(
    requests: Sequence[RowRequest], adjustments: Mapping[int, LogitsAdjustment], vocab: int
) -> tuple[bytes, dict[str, int]]:
    """The words to upload, and the counts to record. It waits for any grammar's mask."""
    outputs, adjusted = padded(len(requests)), power_of_two(len(adjustments))
    lists: list[NDArray[np.generic]] = []
    end, result_end, truncates = (
        (outputs * REQUEST.size + adjusted * ADJUSTMENT.size) // 4,
        4 * outputs,
        False,
    )
    jobs, words, reports = [], [], False
    for output, each in adjustments.items():
        mask = each.token_bitmask() if each.token_bitmask else None
        tokens = [
            part.astype(np.int32)
            for part in (each.repeated_tokens, each.biased_tokens, each.suppressed_tokens)
        ]
        bits = np.frombuffer(b"" if mask is None else mask.tobytes() + bytes(-len(mask) % 4), np.int32)
        penalty = min(max(each.repetition_penalty, 1 / _MAX_PENALTY), _MAX_PENALTY)
        jobs.append(
            ADJUSTMENT.pack(output, penalty, end, *map(len, tokens), -1 if mask is None else len(bits))
        )
        lists += tokens[0], tokens[1], each.biases, tokens[2], bits
        end += sum(map(len, lists[-5:]))

    pack = REQUEST.pack
    for output, request in enumerate(requests):
        size = request.vocab_size if request.vocab_size and request.vocab_size < vocab else vocab
        listed, given = request.top_logprobs and min(request.top_logprobs, size), 0
        if isinstance(request, ScoringSpec):
            words.append(pack(request.token, 0, 1, 0, 0, size, 0, 0, 0, 0, listed, result_end, 0, 0))
            reports = True
        else:
            if request.scored_tokens:
                listed, given = len(request.scored_tokens), end
                lists.append(np.array(request.scored_tokens, np.int32))
                end += listed
            temperature = 0 if is_greedy(request) else min(request.temperature, MAX_TEMPERATURE)
            top_p, min_p = request.top_p, request.min_p
            top_k = request.top_k if 0 < request.top_k < size else 0
            truncates = truncates or bool(temperature and (top_k or top_p < 1 or min_p))
            seed, choice, position = request.key
            is_processed = request.logprobs_mode.startswith("processed")
            reports |= is_processed
            words.append(
                pack(
                    -1, temperature, top_p, min_p, top_k, size, seed & _SEED_MASK, choice, position,
                    output in adjustments, listed, result_end, given, is_processed,
                )
            )  # fmt: skip
        result_end += 2 * listed
    words.append(bytes((outputs - len(requests)) * REQUEST.size))
    jobs.append(bytes((adjusted - len(adjustments)) * ADJUSTMENT.size))
    counts = {
        "outputs": outputs,
        "adjusted": adjusted,
        "truncates": int(truncates),
        "reports": int(reports),
        "lists": int(result_end > 4 * outputs),
        "words": max(_LEAST_WORDS, power_of_two(end)),
        "result_words": min(power_of_two(result_end), outputs * MAX_RESULT_WORDS),
    }
    return b"".join([*words, *jobs, *(part.tobytes() for part in lists)]), counts


def decode(requests: Sequence[RowRequest], results: NDArray[np.int32], vocab: int) -> list[SampledToken]:
    """A row that is not finite gives a NaN logprob."""
    floats, count = results.view(np.float32), 4 * len(requests)
    totals = floats[2:count:4].astype(np.float64)
    with np.errstate(invalid="ignore"):
        logprobs = np.where(np.isfinite(totals), np.minimum(floats[1:count:4] - totals, 0), math.nan)
    answers = list(map(SampledToken, results[:count:4].tolist(), logprobs.tolist()))
    at = 4 * padded(len(requests))
    for output, request in enumerate(requests):
        scored: tuple[int, ...] = ()
        mode = "raw_logprobs"
        if isinstance(request, SamplingSpec):
            scored, mode = request.scored_tokens, request.logprobs_mode
            if not (scored or request.top_logprobs) and mode == "raw_logprobs":
                continue
        listed = len(scored) or min(request.top_logprobs, request.vocab_size or vocab, vocab)
        start, at = at, at + 2 * listed
        answer, logits, last_word = answers[output], floats[start + 1 : at : 2], floats.item(4 * output + 3)
        if math.isnan(answer.logprob):
            continue
        if scored:
            answers[output] = SampledToken(0, 0.0, pooled=PoolerOutput(logits.copy()))
            continue
        values = np.append(floats[4 * output + 1], logits).astype(np.float64)
        if mode.endswith("logprobs"):
            values = np.minimum(values - totals[output], 0)
        elif mode == "processed_logits":
            values += last_word
        if isinstance(request, SamplingSpec) and mode.startswith("processed") and _keeps_one(request):
            values[:2] = 0 if mode == "processed_logprobs" else values[0] / request.temperature
            values[2:] = -math.inf
        answer.logprob = values.item(0)
        answer.rank = int(last_word) if isinstance(request, ScoringSpec) else 0
        answer.top = tuple(zip(results[start:at:2].tolist(), values[1:].tolist(), strict=True))
    return answers


def _keeps_one(request: SamplingSpec) -> bool:
    """Whether it truncates to the likeliest token. The device takes that for a temperature of 0."""
    return request.temperature >= MIN_TEMPERATURE and is_greedy(request)
