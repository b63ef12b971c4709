"""What a program of Triton kernels and its executor agree on.

It has no `step`. It exports `record_forward` and, unless it is an encoder, `record_sampling`. Each takes
`buffer_names` and then its counts, and gives a command buffer that can be run many times. That starts by
copying `words` from "upload", and `record_sampling`'s ends by copying `result_words` to "download".

A vision tower has a function like `record_forward` for each of its stages.

Counts are padded, so that few recordings are needed. A padding entry is zeros, but a padding row has -1 for
its state and its pages. The plan holds these, at `plan_offsets`:

- rows: a token, its position, the slot that takes the state after it or -1, and for each cache group the
  page that takes its key and value. The token -1 - n stands for the one that the last step's output n chose.
- extras, if the spec has them: each row's `Extra` words.
- outputs: a row.
- spans, with recurrent layers: the first row, the row count, and the slot with the state before it.
- for each group, tiles and then segments: the first row, the row count, its position, where in `tables` the
  page table starts, and the first key and the end of the keys. A tile takes all the keys that its rows see.
  A segment takes some of one row's.
- for each group, merges: a row, its first segment, and how many it has.

`record_sampling` reads a `REQUEST` for each output, an `ADJUSTMENT` for each that has one, and their lists.
It writes four words for each output: the token, its logit, the row's logsumexp, and a scored token's rank.
Processed logits are written less their largest, which is then the fourth word.
"""

import struct
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from spurdog.core.bundle import EXTRA_WORDS
from spurdog.core.layouts import PackedModel
from spurdog.core.spec import ModelSpec, Rope

TRITON_SERIES = "3.6."
INPUT_ORDER = (1, 3, 0, 2)
"""How the axes of a group of inputs, as [4][2][2][2], are permuted for tensor cores.

Quantized weights are read as the bundle has them, and activations are stored in this order to match. On the
device, each bf16 panel is [32 outputs][inputs], in this order too.
"""
ITEM_WORDS = 8
REQUEST = struct.Struct("<i3f2iQ7i4x")
"""The token to score or -1; temperature, top_p and min_p; top_k and the vocabulary's size; the seed, choice
and position; whether it is adjusted; how many (token, logit) pairs to list, where in the results they go,
and where the tokens to list are, or 0 for the likeliest; and whether it wants processed logits."""
ADJUSTMENT = struct.Struct("<if5i4x")
"""The output; the repetition penalty; where its lists start; the counts of repeated, biased and suppressed
tokens; and the words of its bitmask or -1. The lists are in that order, with biases after their tokens."""
SAMPLING_COUNTS = ("outputs", "adjusted", "truncates", "reports", "lists", "words", "result_words")
_ALIGNMENT = 256


def triton_version() -> str | None:
    """None unless the extra "gpu" is installed. PyTorch may have brought another version."""
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None
    return version if version.startswith(TRITON_SERIES) else None


def power_of_two(count: int) -> int:
    """The least that is no smaller, or 0 for 0."""
    return count and 1 << (count - 1).bit_length()


def buffer_names(groups: int) -> list[str]:
    pools = [f"pool{group}" for group in range(groups)]
    shared = ["weights", "work", "partials", "logits", "scratch", "results", "adapters", "embeddings"]
    return [*shared, *pools, "states", "plan", "upload", "download"]


def forward_counts(groups: int) -> list[str]:
    items = [f"{kind}{group}" for group in range(groups) for kind in ("tiles", "segments")]
    return ["rows", "extras", "outputs", "spans", "merges", *items, "words"]


def row_words(groups: int) -> int:
    return (groups + 6) // 4 * 4


def plan_offsets(counts: Mapping[str, Any], groups: int) -> dict[str, Any]:
    """In words. The counts may be symbolic."""
    sizes = {
        "rows": counts["rows"] * row_words(groups),
        "extras": counts["extras"] * EXTRA_WORDS,
        "outputs": (counts["outputs"] + 3) // 4 * 4,
        "spans": counts["spans"] * 4,
    }
    for group in range(groups):
        sizes |= {name: counts[name] * ITEM_WORDS for name in (f"tiles{group}", f"segments{group}")}
        sizes[f"merges{group}"] = counts["merges"] * 4
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name], end = end, end + size
    return offsets | {"tables": end}


def rope_names(spec: ModelSpec) -> dict[Rope, str]:
    """Each has its frequencies among the weights, as i64 counts of 2**-64 of a turn, and then any axes."""
    ropes = dict.fromkeys(attention.rope for _, attention in spec.attentions if attention.rope)
    return {rope: f"rope{number}" for number, rope in enumerate(ropes)}


def weight_offsets(model: PackedModel) -> dict[str, int]:
    """Where each parameter starts in "weights", in bytes, and under "end" that buffer's size."""
    ropes = {name: 8 * len(rope.frequencies + rope.axes) for rope, name in rope_names(model.spec).items()}
    offsets, end = {}, 0
    for name, size in (model.without_mtp.parameter_sizes | ropes).items():
        offsets[name], end = end, end + size + -size % _ALIGNMENT
    return offsets | {"end": end}
