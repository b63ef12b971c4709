"""Collects a conversation's images, and puts their tokens into its prompt."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from spurdog.core.errors import RequestError
from spurdog.core.images import Crop, Image, ImageTokens
from spurdog.images.decoding import Picture
from spurdog.images.processors import ImageProcessor, Resizing, Size
from spurdog.images.sources import ImageError, MediaPolicy, read_file

_DETAILS = (None, "auto", "high", "original", "low")
_SOURCE_KEYS = ("image_url", "image_pil", "image", "url", "path")


@dataclass(frozen=True)
class ImageSupport:
    """A model's."""

    processor: ImageProcessor
    policy: MediaPolicy
    max_images: int
    max_context: int
    token_id: Callable[[str], int | None]

    def for_prompt(self) -> "PromptImages":
        return PromptImages(self)


class _Ready(NamedTuple):
    image: Image
    resizing: Resizing
    grids: list[Size]


class PromptImages:
    """One request's. It is `core.text.ImageSlots` for the chat template."""

    def __init__(self, support: ImageSupport) -> None:
        processor, self._support = support.processor, support
        self.marker = str(10**38 + secrets.randbits(120))
        self.placeholder, self.wants_parts = processor.placeholder, processor.wants_parts
        self.inline = processor.placeholder.join(processor.around)
        self._parts: list[tuple[Mapping[str, Any], str]] = []
        self._ready: list[_Ready] = []

    def add(self, part: Mapping[str, Any], where: str) -> None:
        self._parts.append((part, where))
        if len(self._parts) > (most := self._support.max_images):
            message = (
                f"There are over {most:,} images, the limit. Send fewer, or start with a larger max_images."
            )
            raise RequestError(message, param=where)

    def expand(self, text: str) -> str:
        if not self._parts:
            return text
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(self._parts):
            raise RequestError(
                f"The conversation has {len(self._parts)} images, but its prompt has {self.placeholder} "
                f"{len(rest)} times. Put images in user or tool messages, and don't write that token.",
                param="messages",
            )
        self._ready = self._prepare()
        texts = (self._support.processor.text(each.resizing) for each in self._ready)
        return first + "".join(own + after for own, after in zip(texts, rest, strict=True))

    def place(self, ids: list[int]) -> tuple[list[int], list[ImageTokens]]:
        """Gives each placeholder in the encoded prompt its crop's tokens."""
        if not self._ready:
            return ids, []
        support, filler = self._support, self._support.processor.filler
        placeholder = support.token_id(self.placeholder)
        crops = (
            (each.image, sum(grid.width * grid.height for grid in each.grids[:number]), grid)
            for each in self._ready
            for number, grid in enumerate(each.grids)
        )
        tokens, runs, saved = list[int](), list[ImageTokens](), 0
        for token in ids:
            if token != placeholder or filler:
                tokens.append(token)
            if token == placeholder:
                image, first, (width, height) = next(crops)
                runs.append(ImageTokens(image, first, len(tokens), height, width, len(tokens) - saved))
                saved += width * height - max(width, height)
                tokens += [(support.token_id(filler) or 0) if filler else token] * (width * height)
        return tokens, runs

    def _prepare(self) -> list[_Ready]:
        """Every header is checked before any image is decoded."""
        opened, tokens, processor = [], 0, self._support.processor
        for part, where in self._parts:
            with _named(where):
                source, low_detail = self._source(part)
                picture = Picture(source)
                grids = processor.grids(processor.resizing(*picture.size, low_detail))
            opened.append((picture, low_detail, where))
            if (
                tokens := tokens + sum(grid.width * grid.height for grid in grids)
            ) >= self._support.max_context:
                raise RequestError(
                    f"The images up to {where} take {tokens:,} tokens, but this model's context is "
                    f"{self._support.max_context:,}. Send fewer or smaller ones, or ask for low detail.",
                    param="messages",
                    code="context_length_exceeded",
                )
        ready = []
        for picture, low_detail, where in opened:
            with _named(where):
                key = picture.verify() + bytes([low_detail])
                resizing = processor.resizing(*picture.size, low_detail)
                grids = processor.grids(resizing)
            count = sum(grid.width * grid.height for grid in grids)
            ready.append(
                _Ready(Image(key, count, partial(_crops, processor, picture, resizing)), resizing, grids)
            )
        return ready

    def _source(self, part: Mapping[str, Any]) -> tuple[bytes | PIL.Image.Image, bool]:
        source: object = next((part[key] for key in _SOURCE_KEYS if key in part), None)
        detail = part.get("detail")
        if isinstance(source, Mapping):
            detail, source = source.get("detail"), source.get("url")
        if detail not in _DETAILS:
            raise ImageError(f"has the detail {detail!r:.40}. Use auto, low or high")
        if isinstance(source, str):
            source = self._support.policy.read(source)
        elif isinstance(source, os.PathLike):
            source = read_file(Path(source).expanduser())
        elif isinstance(source, bytes | bytearray | memoryview):
            source = bytes(source)
        elif not isinstance(source, PIL.Image.Image):
            raise ImageError("must have a URL, or in Python a path, bytes or a PIL image")
        return source, detail == "low"


def _crops(processor: ImageProcessor, picture: Picture, resizing: Resizing) -> list[Crop]:
    return processor.crops(picture.pixels(), resizing)


@contextmanager
def _named(where: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise RequestError(f"The image in {where} {error}.", param=where, code="invalid_image") from None
