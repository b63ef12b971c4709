"""Reads an image's size from its header, and only later its pixels."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps, UnidentifiedImageError

from spurdog.images.sources import ImageError, check_size

MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TURNED = (5, 6, 7, 8)


class Picture:
    """An image that is within the limits. Once it is verified, its `size` is that after EXIF's rotation."""

    def __init__(self, source: bytes | PIL.Image.Image) -> None:
        with _explained():
            if isinstance(source, bytes):
                check_size(len(source))
            header = (
                PIL.Image.open(BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
            )
            width, height = self.size = header.size
            if not 0 < width * height <= MAX_PIXELS:
                raise ImageError(
                    f"is {width:,} by {height:,}, and the limit is {MAX_PIXELS:,} pixels. Scale it down"
                )
            self._source, self._header = source, header

    def verify(self) -> bytes:
        """Checks that it can be decoded, and gives its hash."""
        with _explained():
            source, header = self._source, self._header
            header.load()
            if not isinstance(source, bytes):  # A copy, since its owner may go on to change it.
                source = header = self._source = _as_rgb(source)
            is_turned = header.getexif().get(ExifTags.Base.Orientation) in _TURNED
            self.size = (header.height, header.width) if is_turned else header.size
            content = (
                source if isinstance(source, bytes) else struct.pack("2I", *source.size) + source.tobytes()
            )
            del self._header
            return hashlib.sha256(content).digest()

    def pixels(self) -> PIL.Image.Image:
        if not isinstance(self._source, bytes):
            return self._source
        return _as_rgb(PIL.Image.open(BytesIO(self._source), formats=_FORMATS))


def _as_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip it.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    # On white, as a viewer shows it. What lies under a transparent pixel is arbitrary.
    return PIL.Image.alpha_composite(
        PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")
    ).convert("RGB")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF. Convert it to one of those") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ImageError(f"has over {MAX_PIXELS:,} pixels, the limit. Scale it down") from None
    except Exception as error:  # A decoder may fail in any way on a damaged file.
        raise ImageError(f"is truncated or damaged ({error!s:.200}). Send it again") from None
