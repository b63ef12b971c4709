"""A prompt's images, as the engine and the executors see them."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
MAX_PATCHES = 2**16
"""In one crop."""


class Crop(NamedTuple):
    """A picture that the vision tower takes whole."""

    patches: Floats
    """Each is [channel][y][x]. They come block by block, as `patch_coordinates` gives them."""
    height: int
    width: int
    """In patches."""


def patch_coordinates(height: int, width: int, merge: int) -> NDArray[np.int32]:
    """The y and the x of each patch."""
    blocks = np.indices((height, width), np.int32).reshape(2, height // merge, merge, width // merge, merge)
    return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


@dataclass(eq=False)
class Image:
    key: bytes
    """A hash of its content."""
    num_tokens: int
    crops: Callable[[], Sequence[Crop]]
    """Decodes and resizes it. That is put off, so that a waiting request holds no pixels."""
    embeddings: Floats | None = None
    """A row for each of its tokens, once the vision tower has run."""


@dataclass(frozen=True, slots=True)
class ImageTokens:
    """A crop's tokens in a prompt. They are a grid, row by row."""

    image: Image
    first: int
    """Its first row of the image's embeddings."""
    start: int
    height: int
    width: int
    rope_start: int
    """With multimodal RoPE, `start` less the positions that earlier images saved."""

    @property
    def end(self) -> int:
        return self.start + self.height * self.width

    @property
    def rope_end(self) -> int:
        return self.rope_start + max(self.height, self.width)


class ImageEncoder(Protocol):
    def encode(self, crops: Sequence[Crop]) -> Generator[None, None, Floats]:
        """Runs the vision tower, a short piece between each two yields, and returns the embeddings."""

    def close(self) -> None: ...
