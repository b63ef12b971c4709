"""Estimates a step's time from the model's sizes, and corrects the estimate by timing real steps."""

import math
from collections import Counter

from spurdog.core.cost import AttentionCost, StepCost
from spurdog.core.layouts import PackedModel
from spurdog.core.step import StepBatch

# Reading the weights takes about as long as computing this many tokens, so a smaller budget would waste time.
_MIN_BUDGET_TOKENS = 64
_MAX_SPARSITY = 4
"""A mixture of experts reads more weights than a token uses, so it gets up to this many times as many."""
_PER_STATE = 12  # A recurrent layer's first estimate, in such multiplications for each value of its state.
# Attention's first estimates, in multiplications of a matmul for each dimension of a head.
_PER_PAIR, _PER_KEY = 5, 40
_FIRST_RATE, _LAST_RATE = 1.0, 0.1
_MAX_ERROR = 2.0
"""A step's error is clipped to this factor, since the step may have been interrupted."""


class CostModel:
    """A step's time has four parts: reading the weights, matmuls, query-key pairs, and reading keys.

    After each step, every part's speed moves toward the measured time in proportion to its share of that
    step. So decoding teaches it the memory bandwidth, and prefill the rate of arithmetic.
    """

    def __init__(
        self, model: PackedModel, products_per_second: float, bytes_per_second: float, step_seconds: float
    ) -> None:
        """`step_seconds` is the time that a full step aims for."""
        spec, sizes = model.spec, model.parameter_sizes
        products = {matrix: sum(math.prod(t.shape) for t in matrix.weights) for matrix in spec.active_shares}
        active = sum(products[matrix] * share for matrix, share in spec.active_shares.items())
        state = sum(mixer.state_size for _, mixer in spec.recurrent_layers)
        self._token, self._state_bytes = active + _PER_STATE * state, 2 * 4 * state
        self._min_tokens = _MIN_BUDGET_TOKENS * min(sum(products.values()) / active, _MAX_SPARSITY)
        self._bytes: Counter[float] = Counter()
        """Of the weights, by the share of them that one token reads."""
        for matrix, share in spec.active_shares.items():
            self._bytes[share] += sizes[matrix.name]
        self._bytes[1] += sizes[spec.head_matrix.name]
        self._output = (spec.hidden_size if spec.is_encoder else spec.vocab_size) * spec.hidden_size
        self._attention = [
            AttentionCost(
                _PER_PAIR * sum(each.num_heads * each.head_dim for _, each in group.layers),
                _PER_KEY * sum(each.num_kv_heads * each.head_dim for _, each in group.layers),
                group.sliding_window,
            )
            for group in spec.cache_groups
        ]
        self._step_seconds = step_seconds
        self._unit_seconds = [1 / bytes_per_second, *[1 / products_per_second] * 3]
        self._evidence = [0.0] * len(self._unit_seconds)
        """For each part, the sum of its shares of the steps so far. It learns more slowly as that grows."""
        self._is_warm = False
        self.cost = self._estimate()

    def observe(self, batch: StepBatch, seconds: float) -> None:
        if not self._is_warm:  # The first step also waits for the weights to be paged in.
            self._is_warm = True
            return
        reading, matmuls, *attention = (
            amount * unit for amount, unit in zip(self._amounts(batch), self._unit_seconds, strict=True)
        )
        # Matmuls run while the weights are being read, so together they take little more than the longer.
        both = math.hypot(reading, matmuls)
        parts = [reading**2 / both, matmuls**2 / both, *attention]
        expected = sum(parts)
        error = min(max(seconds / expected, 1 / _MAX_ERROR), _MAX_ERROR)
        for n, part in enumerate(parts):
            rate = max(_FIRST_RATE / (1 + self._evidence[n] / 4), _LAST_RATE)
            self._unit_seconds[n] *= error ** (rate * part / expected)
            self._evidence[n] += part / expected
        self.cost = self._estimate()

    def _amounts(self, batch: StepBatch) -> tuple[float, ...]:
        starts = [span.start for span in batch.spans if len(span.tokens) == 1]
        longer = [span for span in batch.spans if len(span.tokens) > 1]
        rows = len(starts) + sum(len(span.tokens) for span in longer)
        products = rows * self._token + sum([len(span.requests) for span in batch.spans]) * self._output
        pairs = keys = 0.0
        for group in self._attention:
            seen = group.total_keys(starts)
            pairs += group.per_pair * (seen + len(starts))
            keys += group.per_key * seen
            for span in longer:
                pairs += group.per_pair * group.pairs(span.start, len(span.tokens))
                keys += group.per_key * group.keys(span.start)
        return self._weight_bytes(rows) + len(batch.spans) * self._state_bytes, products, pairs, keys

    def _weight_bytes(self, rows: int) -> float:
        """What a step reads, if its rows choose their experts at random."""
        return sum(size * (1 - (1 - share) ** rows) for share, size in self._bytes.items())

    def _estimate(self) -> StepCost:
        byte, product, pair, key = self._unit_seconds
        return StepCost(
            per_token=self._token * product,
            per_output=self._output * product,
            attention=tuple(
                AttentionCost(g.per_pair * pair, g.per_key * key, g.sliding_window) for g in self._attention
            ),
            per_step=self._weight_bytes(1) * byte,
            per_draft_token=(self._weight_bytes(2) - self._weight_bytes(1) + self._state_bytes / 2) * byte,
            budget=max(self._step_seconds, self._min_tokens * (self._token + self._output) * product),
        )
