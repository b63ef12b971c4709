"""A compiled model and its manifest, which is all that the compiler and the runtime share."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spurdog.core.layouts import PackedModel

MANIFEST, PROGRAM, WEIGHTS = "manifest.json", "program.vmfb", "weights.irpa"
VISION, IMAGE_PROCESSOR = "vision", "preprocessor_config.json"
"""The folder of a model's vision tower, which is a bundle too, and the file with its preprocessing."""
MORE_PROGRAMS = "programs"
"""The folder of a bundle's other programs, each in a folder with its own manifest."""
INTERFACE_VERSION = 1
"""Raise it when the runtime can no longer call the programs of an earlier release, or those were wrong."""
PARAMETER_SCOPE = "model"
MAX_WORKERS = 64
"""The most threads that a program can share its work among. It is IREE's limit too."""
EXTRA_WORDS = 8


class Extra(IntEnum):
    """The words that a row's plan also has, if the spec `has_extras`."""

    ADAPTER = 0
    """Where its LoRA adapter starts in "adapters"."""
    EMBEDDING = 1
    """Where its input embedding starts in "embeddings". A token has 0, where there is a row of zeros."""
    VISIBLE_END = 2
    """The position after the last that it sees, in attention with `image_blocks`."""
    POSITIONS = 3
    """Its position along each of the three axes of multimodal RoPE."""


def stage_name(stage: int) -> str:
    return f"stage{stage}"


@dataclass(frozen=True)
class RecordingInterface:
    """The sizes that are particular to a program of Triton kernels. `core.recording` has the rest."""

    tile_rows: tuple[int, ...]
    """For each cache group."""
    segment_tokens: int
    segment_bytes: int
    """Of "partials", for each segment."""
    scratch_bytes: int
    """For each output."""
    choices: tuple[str, ...] = ()
    """If it was built for tuning: the kernels whose tiles `record_forward` takes, after its counts."""


@dataclass(frozen=True)
class ProgramInterface:
    """What a program's caller must know.

    Unless it has a `recording`, it exports `step(plan, work, *pools, logits, rows, outputs, tiles, spans,
    workers, context)`: i32 buffers, which it updates in place, and six i32 counts, the last being the context
    limit. There is a pool for each cache group, and then one of state slots if the model has recurrent
    layers. `plan` holds:

    - for each row: its token, its position, for each group the page that takes its key and value, and the
      slot that takes the state after it, and any `Extra` words;
    - for each output, its row;
    - for each span: its first row, its row count, and the slot with the state before it;
    - for each tile (up to `tile_rows` rows of one span): its first row, its row count, and for each group
      where in `plan` its page table starts;
    - the page tables, each after one word with the position where its span ends.

    Each output's row of `logits` is `logits_words` long: the logits as f32, padding, and in the last two
    words the first argmax as i32 and the logsumexp as f32. If the program `samples`, the word before those
    is a sampled token, and the caller fills the six before that: log2(e) over the temperature (0 for
    greedy), top_p and min_p as f32, how many tokens may be sampled, and a 64-bit random key. `work`
    and the padding must start as zeros.

    An encoder's row holds the mean of the span's hidden states, its first and its last, each padded to a
    multiple of 32.

    With `hidden_words`, the buffer `hidden` comes before `logits`. It takes each row's hidden state after the
    final norm, as f32. A layer for multi-token prediction first reads its input from there.
    Then come "adapters", if the spec has `lora`, and "embeddings", if it has an `embedding_width`.

    A vision tower has a function for each of its stages in place of `step`. `core.spec.vision` lists them.
    """

    page_tokens: int
    page_bytes: tuple[int, ...]
    """For each cache group."""
    tile_rows: int
    work_words: int
    """Of `work`, for each row and one more."""
    logits_words: int
    products_per_second: float
    """An estimate of one thread's multiplications, which sizes steps until some have been timed."""
    samples: bool
    state_bytes: int = 0
    """Of one slot, which has the state of all the recurrent layers."""
    recording: RecordingInterface | None = None
    hidden_words: int = 0
    fixed_words: int = 0
    """Of `work`, before the rows' words."""

    def work_size(self, rows: int) -> int:
        """In words."""
        return self.fixed_words + (rows + 1) * self.work_words


@dataclass(frozen=True)
class Program:
    """What a VMFB was built for."""

    key: str
    """Changes with the spec, the layouts, the target, IREE and the compiler's source."""
    sha256: str
    target: str
    cpu_features: tuple[str, ...]
    iree_version: str
    interface: ProgramInterface
    model_key: str = ""
    """Changes with the spec, the layouts, the KV cache's type and `INTERFACE_VERSION`."""
    machine: str = ""
    """A CPU's architecture."""
    record_checksum: str = ""
    """Of the fields above. The kernels check no bounds, so a wrong size in `interface` would crash them."""


@dataclass(frozen=True)
class Bundle:
    """A model that is ready to run on this machine."""

    model: PackedModel
    program: Program
    vmfb: Path
    weights: Path
    text: Path
    """The folder with the tokenizer, the chat template and the generation defaults."""
    vision: "Bundle | None" = None
    """Its `text` has only `IMAGE_PROCESSOR`."""
    updated: NDArray[np.uint8] | None = field(default=None, compare=False)
    """After an update, the archive in memory that takes the place of `weights`."""

    def read_weights(self, start: int, size: int) -> NDArray[np.uint8]:
        """A copy of part of the archive."""
        if self.updated is not None:
            return self.updated[start : start + size].copy()
        data = np.fromfile(self.weights, np.uint8, size, offset=start)
        if len(data) < size:
            raise OSError("the file ends early")
        return data
