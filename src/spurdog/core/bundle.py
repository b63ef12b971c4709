"""A compiled model and its manifest, which is all that the compiler and the runtime share."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from spurdog.core.shape import Shape

FORMAT_VERSION = 1
MANIFEST, PROGRAM, WEIGHTS = "manifest.json", "program.vmfb", "weights.irpa"
PARAMETER_SCOPE = "model"


@dataclass(frozen=True)
class Program:
    """What a VMFB was built for, and the sizes that its caller needs.

    It exports `step(plan, work, pool, logits, rows, outputs, tiles, workers, context)`: four i32
    buffers, updated in place, and five i32 counts, the last being the context limit. `plan`
    holds, one after another:

    - for each row, its token, its position and the page that takes its key and value;
    - for each output, its row;
    - for each tile (up to `tile_rows` rows of one span), its first row, its row count, and
      where in `plan` its page table starts;
    - the page tables, each after one word with the position where its span ends.

    Each output's row of `logits` is `logits_words` long: the logits as f32, padding, and in the
    last two words the first best token as i32 and the log of the sum of exponentials as f32.
    If the program `draws`, the word before those is a sampled token, and the caller fills the six
    before that: log2(e) over the temperature (0 for no draw), top_p and min_p as f32, how many
    tokens may be drawn, and a 64-bit key.

    An encoder's row holds the mean of the span's states and then its first state, each padded to a
    multiple of 32, and then its score.
    """

    key: str
    """Changes with the shape, the layout, the target, IREE and the kernel generator."""
    sha256: str
    target: str
    cpu_features: tuple[str, ...]
    iree_version: str
    page_tokens: int
    page_bytes: int
    tile_rows: int
    work_words: int
    """Of `work`, for each row and one more."""
    logits_words: int
    products_per_second: float
    """The nominal speed of one thread, from which a step's budget is sized."""
    draws: bool = False


@dataclass(frozen=True)
class Manifest:
    shape: Shape
    layout: str
    """The name and version of the weights' layout."""
    program: Program
    pinned_target: str | None = None
    """The kernel set to use wherever it runs, even if a faster one would."""

    @property
    def page_tokens(self) -> int:
        return self.program.page_tokens

    @property
    def page_bytes(self) -> int:
        return self.program.page_bytes

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"


@dataclass(frozen=True)
class Bundle:
    """The files of a model that is ready to run on this machine."""

    manifest: Manifest
    program: Path
    weights: Path
    text: Path
    """The folder with the tokenizer, the chat template and the generation defaults."""
