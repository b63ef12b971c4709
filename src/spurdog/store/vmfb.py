"""Reads from a VMFB what IREE's runtime doesn't check: the CPU that it needs, and its parameters' sizes."""

import re
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from spurdog.core.errors import ModelError

# Fields of the FlatBuffer tables BytecodeModuleDef and RodataSegmentDef.
_RODATA_SEGMENTS, _EMBEDDED_DATA = 9, 2
# The module describes its device in the message that it raises when there is none.
_DEVICE = re.compile(rb'not found or unavailable: .{0,1000}?#hal\.device\.target<"([^"]{1,99})"')
_FORMAT = re.compile(rb'#hal\.executable\.target<"llvm-cpu", "([^"]{1,99})"')
_FEATURES = re.compile(rb'cpu_features = "([^"]*)"')
_MOST_PAGES = re.compile(rb"most_pages=(\d{1,9})")
_LONGEST_NAME = 1024
_KEY, _SPAN = struct.Struct("<2I"), struct.Struct("<3Q")


@dataclass(frozen=True, slots=True)
class Needs:
    devices: frozenset[str]
    formats: frozenset[str]
    """Of its CPU code, such as "embedded-elf-x86_64"."""
    cpu_features: frozenset[str]
    parameter_bytes: dict[str, int]
    most_pages: int
    """Of a page table, if spurdog compiled it and found a bound. Otherwise 0."""

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            module, comment = _read(path)
            constants = _constants(module)
        except (
            zipfile.BadZipFile,
            struct.error,
            KeyError,
            EOFError,
            ValueError,
            OSError,
            RuntimeError,
        ) as error:
            cause = f"{path} is not a VMFB, or is damaged ({error!s:.200})"
            raise ModelError(f"{cause}. Copy it again, or pass the export's .mlir.") from None
        variants = [
            set(re.findall(r"\+([\w.-]+)", text.decode("latin-1"))) for text in _FEATURES.findall(module)
        ]
        return cls(
            devices=frozenset(name.decode("latin-1") for name in _DEVICE.findall(module)),
            formats=frozenset(name.decode("latin-1") for name in _FORMAT.findall(module)),
            cpu_features=frozenset(set.intersection(*variants) if variants else ()),
            parameter_bytes=_parameter_bytes(constants),
            most_pages=int(found[1]) if (found := _MOST_PAGES.fullmatch(comment)) else 0,
        )


def record_most_pages(path: Path, count: int) -> None:
    """A VMFB is a ZIP archive, whose comment IREE doesn't read."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"most_pages=%d" % count


def _read(path: Path) -> tuple[bytes, bytes]:
    """The module's FlatBuffer, and the archive's comment."""
    with path.open("rb") as file:
        start = file.read(12)
        if start[8:] == b"IREE":
            return start[4:] + file.read(
                min(int.from_bytes(start[:4], "little") - 8, path.stat().st_size)
            ), b""
    with zipfile.ZipFile(path) as archive:
        stored = sum(each.file_size for each in archive.filelist if each.compress_type == zipfile.ZIP_STORED)
        if any(each.compress_type for each in archive.filelist) or stored > path.stat().st_size:
            raise ValueError("its members are compressed, or overlap")
        # Damaged machine code would crash the process.
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
        return archive.read("module.fb")[4:], archive.comment


def _constants(module: bytes) -> list[bytes]:
    """The module's embedded read-only data, in order."""

    def number(kind: str, at: int) -> int:
        return int(struct.unpack_from(f"<{kind}", module, at)[0])

    def vector(table: int, field: int) -> tuple[int, int]:
        """Where its items start, and how many there are."""
        layout, slot = table - number("i", table), 4 + 2 * field
        if slot >= number("H", layout) or not (offset := number("H", layout + slot)):
            return 0, 0
        at = table + offset + number("I", table + offset)
        return at + 4, number("I", at)

    first, count = vector(number("I", 0), _RODATA_SEGMENTS)
    segments = [vector(at + number("I", at), _EMBEDDED_DATA) for at in range(first, first + 4 * count, 4)]
    if sum(size for _, size in segments) > len(module):
        raise ValueError("its constants are larger than it is")
    return [module[start : start + size] for start, size in segments]


def _parameter_bytes(constants: list[bytes]) -> dict[str, int]:
    """A load of parameters is three constants in a row: the names' ranges, the names, and the spans read."""
    sizes: dict[str, int] = {}
    for table, names, spans in zip(constants, constants[1:], constants[2:], strict=False):
        if not table or len(table) % _KEY.size or len(spans) // _SPAN.size * _KEY.size != len(table):
            continue
        keys = list(_KEY.iter_unpack(table))
        if len(spans) % _SPAN.size or max(start + length for start, length in keys) != len(names):
            continue
        if max(length for _, length in keys) > _LONGEST_NAME:
            continue
        for (start, length), (offset, _, size) in zip(keys, _SPAN.iter_unpack(spans), strict=True):
            name = names[start : start + length].decode(errors="replace")
            sizes[name] = max(sizes.get(name, 0), offset + size)
    return sizes
