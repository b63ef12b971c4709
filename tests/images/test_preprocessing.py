"""Decoding, and each family's resizing against transformers' processor."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from PIL import ImageFile
from vision_models import CASES, REFERENCES, SHAPES, encoded, picture

from spurdog.images.decoding import Picture
from spurdog.images.processors import make_processor
from spurdog.images.sources import ImageError
from spurdog.models import identify
from spurdog.models.common.config import Config
from spurdog.models.vision import TOWERS

REFERENCE = np.load(REFERENCES / "vision.npz")


def processor_of(case):
    config, _, settings = CASES[case]
    [family] = [each for each in TOWERS if config["model_type"] in each.model_types]
    head = family.read_spec(Config(config), identify(config)[1]).head
    return make_processor(
        settings | {"tower": family.name},
        {},
        replace(head, position_side=head.position_side * 9) if head.position_table == "axes" else head,
    )


def pixels(source):
    found = Picture(source)
    found.verify()
    assert found.size == found.pixels().size and found.pixels().mode == "RGB"
    return np.asarray(found.pixels()).astype(int)


@pytest.mark.parametrize("case", CASES)
def test_the_tower_gets_what_transformers_processor_gives(case):
    processor = processor_of(case)
    for shape, expected in zip(SHAPES, REFERENCE[f"{case} pixels"], strict=True):
        resizing = processor.resizing(*shape, False)
        values = np.concatenate([crop.patches for crop in processor.crops(picture(*shape), resizing)]).astype(
            float
        )
        np.testing.assert_allclose(
            [values.size, values.sum(), np.square(values).sum()], expected, rtol=1e-6, atol=0.01
        )


@pytest.mark.parametrize("case", CASES)
def test_any_shape_has_as_many_tokens_as_its_crops_give(case):
    processor, random = processor_of(case), np.random.RandomState(0)
    for width, height in [(1, 1), (1, 199), (199, 1), *random.randint(1, 150, (30, 2)).tolist()]:
        resizing = processor.resizing(width, height, bool(random.randint(2)))
        crops, merge = processor.crops(picture(width, height), resizing), processor._head.merge
        assert [(crop.width // merge, crop.height // merge) for crop in crops] == processor.grids(resizing)
        assert all(len(crop.patches) == crop.width * crop.height > 0 for crop in crops)
        assert processor.text(resizing).count(processor.placeholder) == len(crops)


FLAT = PIL.Image.new("RGB", (16, 8), (200, 100, 50))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(FLAT), (200, 100, 50)),
        (encoded(FLAT, "JPEG", quality=100), (200, 100, 50)),
        (encoded(FLAT, "JPEG", quality=100, progressive=True), (200, 100, 50)),
        (encoded(FLAT.convert("CMYK"), "JPEG", quality=100), (200, 100, 50)),
        (encoded(FLAT, "WEBP", lossless=True), (200, 100, 50)),
        (encoded(FLAT, "GIF", save_all=True, append_images=[picture(16, 8)]), (200, 100, 50)),
        (encoded(PIL.Image.new("L", (16, 8), 77)), (77, 77, 77)),
        (encoded(PIL.Image.new("I;16", (16, 8), 77 * 257)), (77, 77, 77)),
        (encoded(PIL.Image.new("1", (16, 8), 1)), (255, 255, 255)),
        (encoded(PIL.Image.new("RGBA", (16, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(PIL.Image.new("LA", (16, 8), (0, 128))), (127, 127, 127)),
        (encoded(PIL.Image.new("P", (16, 8), 0), "GIF", transparency=0), (255, 255, 255)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_format_and_mode_gives_its_colour(data, colour):
    assert pixels(data).shape == (8, 16, 3) and abs(pixels(data) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_exif_turns_a_picture_upright(kind):
    exif, upright = PIL.Image.Exif(), picture(2, 3).resize((32, 48), PIL.Image.Resampling.NEAREST)
    exif[0x0112] = 6
    options = {"exif": exif, "lossless": True, "quality": 100, "subsampling": 0}
    data = encoded(upright.transpose(PIL.Image.Transpose.ROTATE_90), kind, **options)
    for source in (data, PIL.Image.open(io.BytesIO(data))):
        assert abs(pixels(source) - np.asarray(upright)).max() <= 3


def png_of(width, height):
    """Its header claims that size."""
    data = encoded(FLAT)
    header = b"IHDR" + struct.pack(">2I", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_too_many_pixels_are_refused_before_decoding(monkeypatch, side):
    data = png_of(side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(ImageError, match="67,108,864 pixels"):
        Picture(data)


@pytest.mark.parametrize("data", [b"", b"<svg/>", encoded(FLAT, "BMP"), encoded(FLAT, "TIFF")], ids=range(4))
def test_other_formats_are_refused(data):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        Picture(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_refused_or_else_decodes_later_too(kind):
    random, whole, refused = np.random.RandomState(0), encoded(picture(), kind), 0
    for _ in range(100):
        data = bytearray(whole[: random.choice([len(whole), random.randint(1, len(whole))])])
        data[random.randint(min(len(data), 200))] = random.randint(256)
        try:
            pixels(bytes(data))
        except ImageError:
            refused += 1
    assert refused > 30
