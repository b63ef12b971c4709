"""Each family's resizing, and the text around an image's tokens, as transformers' processors have them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import PIL.Image
from PIL.Image import Resampling

from spurdog.core.errors import ConfigError, ModelError
from spurdog.core.images import MAX_PATCHES, Crop
from spurdog.core.spec import Projector
from spurdog.images.sources import ImageError
from spurdog.models.common.config import Config
from spurdog.models.vision import TOWERS

_LOW_DETAIL_PIXELS = 512 * 512


class Size(NamedTuple):
    width: int
    height: int


class Resizing(NamedTuple):
    """An image is resized to each of `sizes` in turn."""

    sizes: tuple[Size, ...]
    tile: int | None = None
    """If it is set, the result is cut into squares, and the whole follows them as one more."""


class ImageProcessor(ABC):
    options: ClassVar[tuple[str, ...]] = ()
    """The settings that a user may change."""
    resample: ClassVar[Resampling] = Resampling.BICUBIC
    normalizes: ClassVar[bool] = True
    around: ClassVar[tuple[str, str]] = ("", "")
    """What a chat template writes on each side of the placeholder."""
    wants_parts: ClassVar[bool] = False
    """Whether the model was trained with every message's content as a list."""
    filler: ClassVar[str | None] = None
    """The token that stands for each of an image's, after the placeholder. By default those replace that."""

    def __init__(self, config: Config, head: Projector, placeholder: str) -> None:
        self.placeholder, self._head, self._block = placeholder, head, head.patch_size * head.merge
        for name in ("do_resize", "do_rescale"):
            if not config.flag(name, True):
                raise ModelError(f"In config.json, {name} is false, which is not supported.")
        self._resample = Resampling(config.count("resample", self.resample.value, least=0, most=5))
        mean, std = self._normalization(config)
        levels = np.arange(256)[:, None] * config.number("rescale_factor", 1 / 255)
        self._values = ((levels - mean) / std).astype(np.float32).T

    @abstractmethod
    def resizing(self, width: int, height: int, low_detail: bool) -> Resizing: ...

    @abstractmethod
    def text(self, resizing: Resizing) -> str:
        """What the placeholder becomes. It has a placeholder for each crop."""

    def grids(self, resizing: Resizing) -> list[Size]:
        """Each crop's, in tokens."""
        (width, height), tile = resizing.sizes[-1], resizing.tile
        if tile:
            return [Size(tile // self._block, tile // self._block)] * (width // tile * (height // tile) + 1)
        grid, head = Size(width // self._block, height // self._block), self._head
        is_off_the_table = head.position_table == "axes" and max(grid) * head.merge > head.position_side
        if is_off_the_table or math.prod(grid) * head.merge**2 > MAX_PATCHES:
            raise ImageError(
                f"would be {width:,} by {height:,}, which is too large for this model. Scale it down"
            )
        return [grid]

    def crops(self, image: PIL.Image.Image, resizing: Resizing) -> list[Crop]:
        for size in resizing.sizes:
            image = image.resize(size, self._resample)
        if not (tile := resizing.tile):
            return [self._patches(image)]
        corners = ((x, y) for y in range(0, image.height, tile) for x in range(0, image.width, tile))
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners]
        return [self._patches(each) for each in (*tiles, image.resize((tile, tile), self._resample))]

    def _patches(self, image: PIL.Image.Image) -> Crop:
        merge, size, block = self._head.merge, self._head.patch_size, self._block
        rows, columns = image.height // block, image.width // block
        pixels = np.asarray(image)[: rows * block, : columns * block].reshape(
            rows, merge, size, columns, merge, size, 3
        )
        channels = pixels.transpose(6, 0, 3, 1, 4, 2, 5).reshape(3, -1, size * size)
        patches = np.hstack([values.take(each) for values, each in zip(self._values, channels, strict=True)])
        return Crop(patches, rows * merge, columns * merge)

    def _normalization(self, config: Config) -> tuple[Any, Any]:
        if not config.flag("do_normalize", self.normalizes):
            return np.zeros(3), np.ones(3)
        mean, std = (
            np.broadcast_to(np.array(config.get(name, 0.5), float), 3) for name in ("image_mean", "image_std")
        )
        if not (np.isfinite([mean, std]).all() and std.min() > 0):
            raise ValueError("image_mean or image_std is out of range")
        return mean, std


class Idefics3(ImageProcessor):
    options, resample, wants_parts = ("size", "do_image_splitting"), Resampling.LANCZOS, True
    _MAX_EDGE = 4096

    def __init__(self, config: Config, head: Projector, placeholder: str) -> None:
        super().__init__(config, head, placeholder)
        self._tile = config.section("max_image_size").count(
            "longest_edge", head.position_side * head.patch_size
        )
        if self._tile // head.patch_size != head.position_side:
            raise ValueError("max_image_size is not the tower's")
        self._edge = config.section("size").count("longest_edge", 4 * self._tile, most=self._MAX_EDGE)
        self._splits = config.flag("do_image_splitting", True)

    def resizing(self, width: int, height: int, low_detail: bool) -> Resizing:
        tile = self._tile

        def with_longest(edge: int, size: Size, multiple: int) -> Size:
            ratio = size.width / size.height
            other = int(edge / ratio if ratio >= 1 else edge * ratio)
            other = max(other + -other % multiple, 1)
            return Size(edge, other) if ratio >= 1 else Size(other, edge)

        first = with_longest(self._edge, Size(width, height), 2)
        if low_detail or not self._splits:
            return Resizing((first, Size(tile, tile)))
        whole = Size(
            *(max(each, tile) for each in with_longest(max(first) + -max(first) % tile, first, tile))
        )
        return Resizing((first, whole), tile if max(whole) > tile else None)

    def text(self, resizing: Resizing) -> str:
        fake, (width, height) = "<fake_token_around_image>", resizing.sizes[-1]
        whole = f"{fake}<global-img>{self.placeholder}{fake}"
        if not (tile := resizing.tile):
            return whole
        rows = (
            "".join(f"{fake}<row_{y + 1}_col_{x + 1}>{self.placeholder}" for x in range(width // tile))
            for y in range(height // tile)
        )
        return "\n".join([*rows, "", whole])


class Gemma3(ImageProcessor):
    resample, filler = Resampling.BILINEAR, "<image_soft_token>"

    def __init__(self, config: Config, head: Projector, placeholder: str) -> None:
        super().__init__(config, head, placeholder)
        side = head.position_side * head.patch_size
        self._size = Size(*(config.section("size").count(name, side) for name in Size._fields))
        if {each // head.patch_size for each in self._size} != {head.position_side}:
            raise ValueError("size is not the tower's")

    def resizing(self, width: int, height: int, low_detail: bool) -> Resizing:
        return Resizing((self._size,))

    def text(self, resizing: Resizing) -> str:
        return f"\n\n{self.placeholder}<end_of_image>\n\n"


class Gemma4Unified(ImageProcessor):
    options, normalizes = ("max_soft_tokens",), False
    _LOW_DETAIL_TOKENS = 70

    def __init__(self, config: Config, head: Projector, placeholder: str) -> None:
        super().__init__(config, head, placeholder)
        self._tokens = config.count("max_soft_tokens", 280, most=MAX_PATCHES // head.merge**2)

    def resizing(self, width: int, height: int, low_detail: bool) -> Resizing:
        tokens, block = (
            min(self._tokens, self._LOW_DETAIL_TOKENS) if low_detail else self._tokens,
            self._block,
        )
        factor = math.sqrt(tokens * block**2 / (width * height))
        columns, rows = (math.floor(factor * side / block) for side in (width, height))
        if not rows:
            columns, rows = min(width // height, tokens), 1
        elif not columns:
            columns, rows = 1, min(height // width, tokens)
        return Resizing((Size(max(columns, 1) * block, rows * block),))

    def text(self, resizing: Resizing) -> str:
        return f"<|image>{self.placeholder}<image|>"


class Gemma4(Gemma4Unified):
    def _normalization(self, config: Config) -> tuple[Any, Any]:
        """The tower then takes 2 * (x - 0.5)."""
        mean, std = super()._normalization(config)
        return mean + std / 2, std / 2


class Qwen3Vl(ImageProcessor):
    options, around = ("size", "min_pixels", "max_pixels"), ("<|vision_start|>", "<|vision_end|>")
    _MAX_RATIO = 200

    def __init__(self, config: Config, head: Projector, placeholder: str) -> None:
        super().__init__(config, head, placeholder)
        size = config.section("size")
        self._most = config.count("max_pixels", size.count("longest_edge", 2**24, most=2**31), most=2**31)
        self._least = config.count("min_pixels", size.count("shortest_edge", 2**16))

    def resizing(self, width: int, height: int, low_detail: bool) -> Resizing:
        if max(width, height) > self._MAX_RATIO * min(width, height):
            raise ImageError(
                f"is {width:,} by {height:,}, and this model's limit is a ratio of {self._MAX_RATIO}. Crop it"
            )
        most, block = min(self._most, _LOW_DETAIL_PIXELS) if low_detail else self._most, self._block
        least, blocks = min(self._least, most), [round(side / block) for side in (width, height)]
        if math.prod(blocks) * block**2 > most:
            factor = math.sqrt(width * height / most)
            blocks = [max(1, math.floor(side / factor / block)) for side in (width, height)]
        elif math.prod(blocks) * block**2 < least:
            factor = math.sqrt(least / (width * height))
            blocks = [math.ceil(side * factor / block) for side in (width, height)]
        return Resizing((Size(blocks[0] * block, blocks[1] * block),))

    def text(self, resizing: Resizing) -> str:
        return self.placeholder


_PROCESSORS = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "qwen3_vl": Qwen3Vl,
}


def make_processor(stored: Mapping[str, Any], changes: Mapping[str, Any], head: Projector) -> ImageProcessor:
    """`changes` are the user's `mm_processor_kwargs`."""
    family = next((each for each in TOWERS if each.name == stored.get("tower")), None)
    if family is None:
        raise ModelError(f"The image processor {stored.get('tower')!r:.80} is too new. Upgrade spurdog.")
    kind: Any = _PROCESSORS[family.name]
    if unknown := sorted(set(changes) - set(kind.options), key=str):
        known = f"This model's are: {', '.join(kind.options)}." if kind.options else "This model has none."
        raise ConfigError(f"mm_processor_kwargs has {unknown[0]!r:.80}, which is not a setting. {known}")
    if "size" in changes:  # These would take its place.
        stored = {name: value for name, value in stored.items() if name not in ("min_pixels", "max_pixels")}
    try:
        processor: ImageProcessor = kind(Config({**stored, **changes}), head, family.placeholder)
    except (ModelError, ValueError, TypeError) as error:
        cause = str(error).removeprefix("In config.json, ").removesuffix(".")
        if changes:
            raise ConfigError(f"With these mm_processor_kwargs, {cause}.") from None
        raise ModelError(
            f"In this model's image processor, {cause}. Correct its config, or serve text with max_images=0."
        ) from None
    return processor
