"""What follows a model's pooling. It is one vector for each text, so the host computes it."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Bundle
from spurdog.core.parameters import Axis
from spurdog.core.pooling import read_pooling_config
from spurdog.core.spec import Dense, DenseActivation, Pooler
from spurdog.core.spec.pooler import dense_role
from spurdog.core.step import PoolerOutput, SampledToken
from spurdog.weights import archive

Floats = NDArray[np.float32]
_PLACES = {"mean": 0, "cls": 1, "lasttoken": 2}


def _sigmoid(x: Floats) -> Floats:
    return np.asarray((1 + np.tanh(x / 2)) / 2, np.float32)


def _gelu(x: Floats) -> Floats:
    return np.array([each / 2 * (1 + math.erf(each / math.sqrt(2))) for each in x.tolist()], np.float32)


_ACTIVATIONS: dict[DenseActivation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


class HostPooler:
    def __init__(self, bundle: Bundle, head: Pooler) -> None:
        spec, sizes = bundle.model.spec, bundle.model.parameter_sizes
        self._head, self._size, offsets = head, spec.hidden_size, archive.header(sizes)[1]
        self._start = _PLACES[read_pooling_config(bundle.text, spec).pooling] * Axis(self._size).padded
        self._floats: dict[str, Floats] = {
            each.name: bundle.read_weights(offsets[each.name], sizes[each.name]).view(np.float32)
            for each in head.parameters(self._size)
        }

    def answer(self, row: Floats) -> SampledToken:
        vector = self._vector(row)
        return SampledToken(0, 0.0 if np.isfinite(vector).all() else math.nan, pooled=PoolerOutput(vector))

    def _vector(self, row: Floats) -> Floats:
        """A text's embedding or its score's logits, from its row of the program's output."""
        vector = row[self._start : self._start + self._size].copy()
        with np.errstate(all="ignore"):  # The caller reports a result that is not finite.
            for number, dense in enumerate(self._head.dense):
                vector = self._dense(dense, dense_role(number), vector)
            return self._classify(vector) if self._head.classifier else vector

    def _dense(self, dense: Dense, role: str, x: Floats) -> Floats:
        def vector(name: str) -> Floats:
            return self._floats[name][: dense.size]

        y = _product(self._floats[role].reshape(dense.size, -1), x)
        y = _ACTIVATIONS[dense.activation](y + vector(f"{role}.bias") if dense.bias else y)
        if not dense.norm:
            return y
        y = (y - y.mean()) / np.sqrt(y.var() + dense.norm.eps) * vector(f"{role}_norm")
        return np.asarray(y + vector(f"{role}_norm.bias") if dense.norm.has_bias else y, np.float32)

    def _classify(self, x: Floats) -> Floats:
        size = self._size
        rows = self._floats["scorer"].reshape(size + 3, -1)[:, :size]
        hidden = np.tanh(_product(rows[:size], x) + rows[size])
        return np.array([np.einsum("i,i->", rows[size + 1], hidden) + rows[size + 2, 0]], np.float32)


def _product(padded_rows: Floats, x: Floats) -> Floats:
    # einsum doesn't use BLAS, whose threads could change the order of a sum.
    y: Floats = np.einsum("oi,i->o", padded_rows[:, : len(x)], x)
    return y


def pooler_for(bundle: Bundle) -> HostPooler | None:
    head = bundle.model.spec.head
    return HostPooler(bundle, head) if isinstance(head, Pooler) else None
