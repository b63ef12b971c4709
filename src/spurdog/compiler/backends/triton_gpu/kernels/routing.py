"""Chooses each row's experts and their weights."""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    F32,
    I32,
    INFINITY,
    LOG2_E,
    LOWEST_KEY,
    Const,
    Int,
    Tensor,
    ordered,
    power_of_two,
    row_block,
    sigmoid,
    sum_parts,
)


@triton.jit
def _first_largest(keys: Tensor, COUNT: Const) -> Tensor:
    """It is under COUNT whatever the keys are."""
    places = tl.arange(0, keys.shape[1])[None, :]
    firsts = tl.where(keys == tl.max(keys, 1, keep_dims=True), places, COUNT - 1)
    return tl.minimum(tl.min(firsts, 1, keep_dims=True), COUNT - 1)


@triton.jit
def _in_top_groups(candidates: Tensor, ROUTER: Const) -> Tensor:
    SIZE: Const = ROUTER.num_experts // ROUTER.num_groups
    expert = tl.arange(0, candidates.shape[1])[None, :]
    keys, kept = tl.full(candidates.shape, LOWEST_KEY, tl.int32), tl.zeros(candidates.shape, tl.int1)
    for group in range(ROUTER.num_groups):
        members = tl.where(expert // SIZE == group, candidates, -INFINITY)
        others = tl.where(expert == _first_largest(ordered(members), ROUTER.num_experts), -INFINITY, members)
        best_two = tl.max(members, 1, keep_dims=True) + tl.max(others, 1, keep_dims=True)
        keys = tl.where(expert // SIZE == group, ordered(best_two), keys)
    for _ in range(ROUTER.top_groups):
        kept |= expert // SIZE == _first_largest(tl.where(kept, LOWEST_KEY, keys), ROUTER.num_experts) // SIZE
    return kept


@triton.jit
def route(
    logits: F32, biases: F32, scales: F32, plan: I32, counts: I32, lists: I32, shares: F32, rows: Int,
    parts: Int, stride: Int, ROUTER: Const, SHARED_GATE: Const, ROW_WORDS: Const, PARTS: Const, ROWS: Const,
) -> None:  # fmt: skip
    """Adds each pair to its expert's list. Their order there varies, and changes no bit."""
    E: Const = ROUTER.num_experts
    row, live = row_block(rows, ROWS)
    expert = tl.arange(0, power_of_two(E))[None, :]
    is_real, logits = tl.load(plan + row * ROW_WORDS + 3, live, -1) >= 0, logits + row * stride
    scores = sum_parts(logits + expert, live & (expert < E), rows * stride, parts, PARTS)
    if ROUTER.scoring == "sigmoid":
        scores = sigmoid(scores * ROUTER.logit_scale)
    else:
        scores = tl.where(expert < E, scores, -INFINITY)
        scores = tl.exp2((scores - tl.max(scores, 1, keep_dims=True)) * (LOG2_E * ROUTER.logit_scale))
        scores /= tl.sum(scores, 1, keep_dims=True)
    candidates = scores
    if ROUTER.selection_bias:
        candidates += tl.load(biases + expert, expert < E, 0.0)
    keys = tl.where(expert < E, tl.maximum(ordered(candidates), LOWEST_KEY + 1), LOWEST_KEY)
    if ROUTER.is_grouped:
        keys = tl.where(_in_top_groups(candidates, ROUTER), keys, LOWEST_KEY)

    ranks = tl.full(scores.shape, -1, tl.int32)
    for rank in tl.static_range(Const(ROUTER.top_k)):
        is_best = expert == _first_largest(keys, E)
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, LOWEST_KEY, keys)
    if ROUTER.renormalize:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0), 1, keep_dims=True) + 1e-18
    scores *= ROUTER.scale
    if ROUTER.expert_scales:
        scores *= tl.load(scales + expert, expert < E, 0.0)
    chosen, pair = is_real & (ranks >= 0), ranks * rows + row.to(tl.int32)
    place = tl.atomic_add((counts + expert).broadcast_to(chosen.shape), 1, chosen, sem="relaxed")
    tl.store(shares + pair, scores, chosen)
    tl.store(lists + expert * rows + place, pair, chosen)
    if SHARED_GATE:
        gate = sum_parts(logits + (E + 31) // 32 * 32, live, rows * stride, parts, PARTS)
        tl.store(shares + ROUTER.top_k * rows + row, sigmoid(gate), live)
