"""Chooses each tensor's bits for `--weights int4`, within the size that llama.cpp's Q4_K_M would have."""

import math

from spurdog.core.parameters import Matrix, Tensor
from spurdog.core.spec import ModelSpec

_VALUES = ("value", "delta_value", "kv_latent", "value_up")
_DOWN = ("down", "shared_down", "expert_down")
_UPGRADES = (
    (_VALUES, 5),
    (_DOWN, 5),
    (_VALUES, 6),
    (("output",), 5),
    (("key",), 5),
    (None, 5),
    (("head",), 8),
    (_VALUES, 8),
    (_DOWN, 6),
)
"""Roles, or None for all, and their new width. Those that gain the most accuracy for their size are first."""


def has_superblocks(matrix: Matrix) -> bool:
    return matrix.inputs.padded % 256 == 0


def int4_widths(spec: ModelSpec) -> dict[str, int]:
    """By the tensor's name. Each upgrade is made if there is still room for it."""
    tensors = {tensor: matrix for matrix in spec.matrices if not matrix.precise for tensor in matrix.weights}
    roles = {
        tensor: "head" if matrix == spec.head_matrix else tensor.role for tensor, matrix in tensors.items()
    }

    def size(widths: dict[Tensor, int]) -> float:
        return sum(math.prod(t.shape) * _with_scales(widths[t], matrix) for t, matrix in tensors.items())

    room = sum(math.prod(t.shape) * _q4_k_m_bits(roles[t], matrix) for t, matrix in tensors.items())
    widths = {tensor: 6 if role == "head" else 4 for tensor, role in roles.items()}
    for chosen, bits in _UPGRADES:
        wider = {t: max(old, bits) if not chosen or roles[t] in chosen else old for t, old in widths.items()}
        widths = wider if size(wider) <= room else widths
    return {tensor.name: bits for tensor, bits in widths.items()}


def _with_scales(bits: int, matrix: Matrix) -> float:
    return bits + (0.3125 if has_superblocks(matrix) and bits < 8 else 0.5)


def _q4_k_m_bits(role: str, matrix: Matrix) -> float:
    """It has Q6_K for the head, and for the values and down projections of about half the layers.

    Without whole superblocks it has Q5_0 and Q8_0.
    """
    usual, wide = (4.5, 6.5625) if has_superblocks(matrix) else (5.5, 8.5)
    return wide if role == "head" else (usual + wide) / 2 if role in ("value", *_DOWN) else usual
