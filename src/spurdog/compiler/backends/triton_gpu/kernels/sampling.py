"""Sampling, by the Gumbel trick: the token with the largest logit plus noise wins.

A token's noise depends only on the request's key and the token. `core.recording` has the requests' format.
"""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    F32,
    I32,
    I64,
    INFINITY,
    LOWEST_KEY,
    Const,
    Int,
    Tensor,
    ordered,
    power_of_two,
)

# The words of a request.
_TOKEN, _TEMPERATURE, _TOP_P, _MIN_P, _TOP_K, _VOCAB, _SEED = map(Const, range(7))
_CHOICE, _POSITION, _ADJUSTED, _LISTED, _LIST_AT, _GIVEN_AT, _PROCESSED = map(Const, range(8, 15))
_REQUEST_WORDS = Const(16)
_LARGEST = Const(1e30)


@triton.jit
def _float(pointer: Tensor) -> Tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _noisy(values: Tensor, tokens: Tensor, request: Tensor) -> Tensor:
    zeros = tokens * 0
    choice, position = zeros + tl.load(request + _CHOICE), zeros + tl.load(request + _POSITION)
    bits, _, _, _ = tl.philox(tl.load((request + _SEED).to(I64)), tokens, choice, position, zeros)
    uniform = ((bits >> 9 & 0x7FFFFF).to(tl.float32) + 0.5) * 2.0**-23
    return values - _float(request + _TEMPERATURE) * tl.log(-tl.log(uniform))


@triton.jit
def adjust(
    logits: F32, words: I32, adjustments: I32, adjusted: F32, vocab: Int, stride: Int, BLOCK: Const
) -> None:
    """Copies a row with its mask, and then applies its lists in order. A masked token stays masked."""
    job, lanes = adjustments + 8 * tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(job + 2) == 0:
        return
    row, penalty = tl.load(job).to(tl.int64) * stride, _float(job + 1)
    repeats, biases, suppressions = tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
    repeated, mask_words = words + tl.load(job + 2), tl.load(job + 6)
    biased = repeated + repeats
    suppressed, target = biased + 2 * biases, adjusted + row
    for start in range(0, vocab, BLOCK):
        token = start + lanes
        bits = tl.load(suppressed + suppressions + token // 32, token // 32 < mask_words, 0)
        allowed = (mask_words < 0) | (bits >> token % 32 & 1 == 1)
        tl.store(
            target + token,
            tl.where(allowed, tl.load(logits + row + token, token < vocab), -INFINITY),
            token < vocab,
        )
    tl.debug_barrier()
    for start in range(0, repeats, BLOCK):
        token = tl.load(repeated + start + lanes, start + lanes < repeats, vocab)
        value = tl.load(target + token, token < vocab, -INFINITY)
        changed = tl.clamp(tl.where(value > 0, value / penalty, value * penalty), -_LARGEST, _LARGEST)
        tl.store(target + token, changed, value > -INFINITY)
    tl.debug_barrier()
    for start in range(0, biases, BLOCK):
        token = tl.load(biased + start + lanes, start + lanes < biases, vocab)
        bias = tl.load(biased + biases + start + lanes, token < vocab, 0).to(tl.float32, bitcast=True)
        tl.store(target + token, tl.load(target + token, token < vocab, 0.0) + bias, token < vocab)
    tl.debug_barrier()
    for start in range(0, suppressions, BLOCK):
        token = tl.load(suppressed + start + lanes, start + lanes < suppressions, vocab)
        tl.store(target + token, -2 * _LARGEST, tl.load(target + token, token < vocab, -INFINITY) > -INFINITY)


@triton.jit
def scan(
    logits: F32, adjusted: F32, requests: I32, chunks: F32, vocab: Int, stride: Int, BLOCK: Const
) -> None:
    """For a chunk of a row: the logits' peak and mass, the winner, and the peak and mass of its draw."""
    request, token = (
        requests + _REQUEST_WORDS * tl.program_id(0),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
    )
    at, temperature = tl.program_id(0).to(tl.int64) * stride + token, _float(request + _TEMPERATURE)
    chunks += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 8
    values = tl.load(logits + at, token < vocab, -INFINITY)
    peak = tl.max(values)
    tl.store(chunks, peak)
    tl.store(chunks + 1, tl.sum(tl.exp(values - peak)))
    if tl.load(request + _ADJUSTED) != 0:
        values = tl.load(adjusted + at, token < vocab, -INFINITY)
    values = tl.where(token < tl.load(request + _VOCAB), values, -INFINITY)
    if temperature > 0:
        peak = tl.maximum(tl.max(values), -4 * _LARGEST)
        tl.store(chunks + 4, peak)
        tl.store(chunks + 5, tl.sum(tl.exp((values - peak) / temperature)))
        values = _noisy(values, token, request)
    best = tl.max(values)
    tl.store(chunks + 2, best)
    tl.store(chunks + 3, tl.min(tl.where(values == best, token, vocab - 1)).to(tl.float32))


@triton.jit
def pick(
    logits: F32, requests: I32, chunks: F32, results: F32, vocab: Int, stride: Int, CHUNKS: Const
) -> None:
    row, chunk = tl.program_id(0), tl.arange(0, power_of_two(CHUNKS))
    chunks, real = chunks + (row * CHUNKS + chunk) * 8, chunk < CHUNKS
    peaks, masses = tl.load(chunks, real, -INFINITY), tl.load(chunks + 1, real, 0.0)
    bests, tokens = tl.load(chunks + 2, real, -INFINITY), tl.load(chunks + 3, real, 0.0).to(tl.int32)
    peak, given = tl.max(peaks), tl.load(requests + _REQUEST_WORDS * row + _TOKEN)
    token = tl.where(given < 0, tl.min(tl.where(real & (bests == tl.max(bests)), tokens, vocab - 1)), given)
    tl.store(results + 4 * row, token.to(tl.float32, bitcast=True))
    tl.store(results + 4 * row + 1, tl.load(logits + row.to(tl.int64) * stride + token))
    tl.store(results + 4 * row + 2, peak + tl.log(tl.sum(masses * tl.exp(peaks - peak))))


@triton.jit
def _bound(row: Tensor, vocab: Tensor, count: Tensor, BLOCK: Const) -> Tensor:
    """A key that at least `count` logits reach. Each lane's largest is a different logit."""
    lanes, largest = tl.arange(0, BLOCK), tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in tl.range(0, vocab, BLOCK, loop_unroll_factor=4):
        largest = tl.maximum(largest, tl.load(row + start + lanes, start + lanes < vocab, -INFINITY))
    keys, bound = ordered(largest), tl.full((), LOWEST_KEY, tl.int64)
    for bit in range(20):  # The rest would change it by under a 2,000th.
        higher = bound + (tl.full((), 2**31, tl.int64) >> bit)
        bound = tl.where(tl.sum((keys >= higher.to(tl.int32)).to(tl.int32)) >= count, higher, bound)
    return bound.to(tl.int32)


@triton.jit
def _gather(row: Tensor, vocab: Tensor, bound: Tensor, candidates: Tensor, BLOCK: Const) -> Tensor:
    """Lists the tokens whose keys reach `bound`, in order, and counts them."""
    count = tl.full((), 0, tl.int32)
    for start in tl.range(0, vocab, BLOCK, num_stages=3):
        token = start + tl.arange(0, BLOCK)
        kept = (token < vocab) & (ordered(tl.load(row + token, token < vocab, 0.0)) >= bound)
        places = tl.cumsum(kept.to(tl.int32))
        tl.store(candidates + count + places - 1, token, kept)
        count += tl.max(places)
    tl.debug_barrier()
    return count


@triton.jit
def _candidates(row: Tensor, candidates: Tensor, start: Tensor, count: Tensor, BLOCK: Const) -> Tensor:
    """Some of the list's tokens, their logits, and their keys."""
    at = start + tl.arange(0, BLOCK)
    token = tl.load(candidates + at, at < count, 0)
    values = tl.load(row + token, at < count, -INFINITY)
    return token, values, tl.where(at < count, ordered(values), LOWEST_KEY)


@triton.jit
def _largest(keys: Tensor, tokens: Tensor) -> Tensor:
    """A key and a token as one number, which is larger for the lower token of a tie."""
    return keys.to(tl.int64) << 32 | (0x7FFFFFFF - tokens).to(tl.int64)


@triton.jit
def _mass(
    row: Tensor,
    candidates: Tensor,
    count: Tensor,
    least: Tensor,
    peak: Tensor,
    temperature: Tensor,
    BLOCK: Const,
) -> Tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        _, values, keys = _candidates(row, candidates, start, count, BLOCK)
        total += tl.where(keys >= least, tl.exp((values - peak) / temperature), 0.0)
    return tl.sum(total)


@triton.jit
def truncate(
    logits: F32, adjusted: F32, requests: I32, chunks: F32, lists: I32, results: F32, stride: Int,
    CHUNKS: Const, BLOCK: Const, FEW: Const,
) -> None:  # fmt: skip
    """Applies top_k, top_p and min_p, in that order, as transformers does. Tokens that tie stay together.

    It tests the winner against top_p. A failure rules out every token that is no likelier, and the rest
    compete again with the same noise.
    """
    number = tl.program_id(0).to(tl.int64)
    request, candidates = requests + _REQUEST_WORDS * number, lists + number * stride
    temperature, top_p, min_p = (
        _float(request + _TEMPERATURE),
        _float(request + _TOP_P),
        _float(request + _MIN_P),
    )
    top_k, vocab = tl.load(request + _TOP_K), tl.load(request + _VOCAB)
    is_finite = tl.abs(tl.load(results + 4 * number + 2)) < INFINITY
    if (temperature == 0) | ((top_k == 0) & (top_p == 1) & (min_p == 0)) | ~is_finite:
        return
    row = tl.where(tl.load(request + _ADJUSTED) != 0, adjusted, logits) + number * stride
    chunk = tl.arange(0, power_of_two(CHUNKS))
    chunks += (number * CHUNKS + chunk) * 8
    peaks = tl.load(chunks + 4, chunk < CHUNKS, -INFINITY)
    peak = tl.max(peaks)
    total = tl.sum(tl.load(chunks + 5, chunk < CHUNKS, 0.0) * tl.exp((peaks - peak) / temperature))
    least = ordered(peak + temperature * tl.log(min_p))
    if top_k > 0:
        count = _gather(row, vocab, _bound(row, vocab, top_k, BLOCK), candidates, BLOCK)
        last = tl.full((), LOWEST_KEY, tl.int64)
        _, _, first_keys = _candidates(row, candidates, 0, count, FEW)
        for bit in range(32):
            higher = last + (tl.full((), 2**31, tl.int64) >> bit)
            reached = (first_keys >= higher.to(tl.int32)).to(tl.int32)
            for start in range(FEW, count, FEW):
                reached += (_candidates(row, candidates, start, count, FEW)[2] >= higher.to(tl.int32)).to(
                    tl.int32
                )
            last = tl.where(tl.sum(reached) >= top_k, higher, last)
        total = _mass(row, candidates, count, last.to(tl.int32), peak, temperature, FEW)
        least = tl.maximum(least, last.to(tl.int32))
    else:  # All the tokens that weigh less than this are together too light to reach the nucleus.
        light = tl.minimum((1 - top_p) * total / vocab, 1.0)
        count = _gather(
            row, vocab, tl.maximum(least, ordered(peak + temperature * tl.log(light))), candidates, BLOCK
        )

    if tl.load(request + _PROCESSED) != 0:  # `report` needs the least key that is kept.
        edge = tl.full((), LOWEST_KEY, tl.int64)
        for bit in range(tl.where(top_p < 1, 32, 0)):
            higher = edge + (tl.full((), 2**31, tl.int64) >> bit)
            mass = _mass(row, candidates, count, higher.to(tl.int32), peak, temperature, FEW)
            edge = tl.where(mass >= top_p * total, higher, edge)
        tl.store(results + 4 * number + 3, tl.maximum(least, edge.to(tl.int32)).to(tl.float32, bitcast=True))

    token, is_open = tl.load(results + 4 * number).to(tl.int32, bitcast=True), count > 0
    while is_open:
        key = ordered(tl.load(row + token))
        if key >= least:
            likelier = _mass(row, candidates, count, key + 1, peak, temperature, FEW)
            is_listed = key >= ordered(peak + temperature * tl.log((1 - top_p) * total / vocab))
            is_open = (key < ordered(peak)) & (top_p < 1) & ((likelier >= top_p * total) | ~is_listed)
            least = key + 1
        if is_open:
            best = _largest(tl.full((FEW,), LOWEST_KEY, tl.int32), tl.full((FEW,), 0, tl.int32))
            for start in range(0, count, FEW):
                tokens, values, keys = _candidates(row, candidates, start, count, FEW)
                noisy = tl.where(keys >= least, ordered(_noisy(values, tokens, request)), LOWEST_KEY)
                best = tl.maximum(best, _largest(noisy, tokens))
            token, is_open = 0x7FFFFFFF - tl.max(best).to(tl.int32), tl.max(best) >> 32 > LOWEST_KEY
    tl.debug_barrier()
    tl.store(results + 4 * number, token.to(tl.float32, bitcast=True))
    tl.store(results + 4 * number + 1, tl.load(logits + number * stride + token))


@triton.jit
def report(logits: F32, adjusted: F32, requests: I32, results: F32, stride: Int, BLOCK: Const) -> None:
    """Ranks a scored token, or replaces a row's logits with the processed ones that its token came from."""
    number, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    request, row, result = requests + _REQUEST_WORDS * number, logits + number * stride, results + 4 * number
    vocab, logit = tl.load(request + _VOCAB), tl.load(result + 1)
    if tl.load(request + _TOKEN) >= 0:
        likelier = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, vocab, BLOCK):
            likelier += (tl.load(row + start + lanes, start + lanes < vocab, -INFINITY) > logit).to(tl.int32)
        tl.store(result + 3, (1 + tl.sum(likelier)).to(tl.float32))
    if (tl.load(request + _PROCESSED) == 0) | ~(tl.abs(tl.load(result + 2)) < INFINITY):
        return
    source = tl.where(tl.load(request + _ADJUSTED) != 0, adjusted, logits) + number * stride
    chosen, temperature = (
        tl.load(source + tl.load(result).to(tl.int32, bitcast=True)),
        _float(request + _TEMPERATURE),
    )
    has_limit = (
        (tl.load(request + _TOP_K) > 0) | (_float(request + _TOP_P) < 1) | (_float(request + _MIN_P) > 0)
    )
    least = tl.where(
        has_limit & (temperature > 0), tl.load(result + 3).to(tl.int32, bitcast=True), LOWEST_KEY
    )
    least, temperature = tl.minimum(least, ordered(chosen)), tl.where(temperature > 0, temperature, 1.0)
    largest, masses = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab, BLOCK):
        largest = tl.maximum(largest, tl.load(source + start + lanes, start + lanes < vocab, -INFINITY))
    peak = tl.max(largest)
    tl.debug_barrier()
    for start in range(0, vocab, BLOCK):
        values = tl.load(source + start + lanes, start + lanes < vocab, -INFINITY)
        values = tl.where(ordered(values) >= least, (values - peak) / temperature, -INFINITY)
        tl.store(row + start + lanes, values, start + lanes < vocab)
        masses += tl.exp(values)
    tl.store(result + 1, (chosen - peak) / temperature)
    tl.store(result + 2, tl.log(tl.sum(masses)))
    tl.store(result + 3, peak / temperature)


@triton.jit
def list_logits(
    logits: F32, requests: I32, lists: I32, results: I32, stride: Int, BLOCK: Const, FEW: Const
) -> None:
    """Writes (token, logit) pairs: of the likeliest tokens, best first, or of the request's own."""
    number = tl.program_id(0).to(tl.int64)
    request, row, candidates = (
        requests + _REQUEST_WORDS * number,
        logits + number * stride,
        lists + number * stride,
    )
    wanted, vocab, given = tl.load(request + _LISTED), tl.load(request + _VOCAB), tl.load(request + _GIVEN_AT)
    count, out = tl.full((), 0, tl.int32), results + tl.load(request + _LIST_AT)
    if (wanted > 0) & (given == 0):
        count = _gather(row, vocab, _bound(row, vocab, wanted, BLOCK), candidates, BLOCK)
    last = tl.full((), 2**63 - 1, tl.int64)
    for rank in range(wanted):
        lowest = _largest(tl.full((FEW,), LOWEST_KEY, tl.int32), tl.full((FEW,), 0, tl.int32))
        best = lowest
        for start in range(0, count, FEW):
            tokens, _, keys = _candidates(row, candidates, start, count, FEW)
            best = tl.maximum(best, tl.where(_largest(keys, tokens) < last, _largest(keys, tokens), lowest))
        last = tl.max(best)
        token = tl.where(
            given == 0, 0x7FFFFFFF - last.to(tl.int32), tl.load(requests + given + rank, given > 0, 0)
        )
        tl.store(out + 2 * rank, token)
        tl.store(out + 2 * rank + 1, tl.load(row + token).to(tl.int32, bitcast=True))
