"""How LoRA adapters lie in the buffer "adapters". Ranks are data, so one program serves any adapter.

An adapter starts with an entry for each of `ModelSpec.lora_matrices`: the rank, and where A and B start, in
words from the adapter's own start. A rank of 0 leaves the matrix alone. The buffer starts with an adapter
whose ranks are all 0, which the base model's rows use.

Every segment of a fused matrix has the same padded rank, and A has that many rows for each in turn.

- With a `step` function, A is in `a_layout`, and B is bf16, as [panels][rank / 2][32 outputs][2].
- With Triton's kernels both are bf16. A is [rows][inputs] like the weights, and B is [outputs][rank].
"""

from dataclasses import dataclass

from spurdog.core.layouts import BF16, INT8, INT8_ROTATED, ActivationEncoding, Layout

ALIGNMENT = 16
"""In words, of an adapter and of each A and B."""
MAX_RANK = 512
ENTRY_WORDS = 4
MAX_POOL_WORDS = 2**31
"""Kernels take an adapter's place as an i32."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """One that is on the device. It stays there for as long as anything refers to it."""

    key: str
    """For the prefix cache. It changes with the name and the weights."""
    start: int

    @property
    def digest(self) -> str:
        """Of its weights. The key starts with it."""
        return self.key.partition(" ")[0]


def a_layout(encoding: ActivationEncoding) -> Layout:
    """A reads the input that the base's weights do."""
    return BF16 if not encoding.quantized else INT8_ROTATED if encoding.rotated else INT8
