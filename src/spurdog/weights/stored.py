"""A checkpoint's tensors as its files hold them, in safetensors or in PyTorch's own two formats."""

import json
import math
import mmap
import os
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from spurdog.core.errors import ModelError
from spurdog.core.layouts import Layout
from spurdog.weights.pickles import MAX_PICKLE_BYTES, ForbiddenError, Storage, TensorView, Unpickler
from spurdog.weights.reader import Floats, Quantized

Index = tuple[slice, ...]
_FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")
_SAFETENSORS_TYPES = {
    **dict(zip(("BF16", "F16", "F32", "F64"), _FLOAT_TYPES, strict=True)),
    **{"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
}
_ZIP_MAGIC, _LEGACY_MAGIC, _LEGACY_VERSION = b"PK\3\4", 0x1950A86A20F9469CFC6C, 1001
_ZIP_LOCAL_HEADER = struct.Struct("<4s22x2H")  # The magic, then the lengths of the name and the extra field.
_RESAVE = "Save the model again with transformers, which writes safetensors."


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    shape: tuple[int, ...]
    dtype: str
    """numpy's name for it, if it is a type that we read."""
    read: Callable[[Index], NDArray[Any]]
    """It opens the file each time, so that the pages already read don't stay in this process."""

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_TYPES

    @property
    def layout(self) -> Layout | None:
        return None

    @property
    def quantization(self) -> str | None:
        return None

    def floats(self, rows: slice, transposed: bool = False) -> Floats:
        return np.ascontiguousarray(self.rows(rows, transposed), np.float32)

    def quantized(self, rows: slice) -> Quantized:
        raise TypeError("Its values are floats.")

    def rows(self, rows: slice, transposed: bool = False) -> NDArray[Any]:
        """As `Stored.floats` gives them, but in its own type. Of a stack, it reads only what it must."""
        if len(self.shape) not in (2, 3):
            return self.read((slice(None),)).reshape(-1, self.shape[-1])[rows]
        height, whole = self.shape[-1 if transposed else -2], slice(None)
        first, last = rows.start // height, (rows.stop - 1) // height + 1
        wanted = slice(rows.start - first * height, rows.stop - first * height)
        within = wanted if last == first + 1 else whole
        index = (slice(first, last), *((whole, within) if transposed else (within, whole)))
        values = self.read(index[-len(self.shape) :])
        values = values.swapaxes(-1, -2) if transposed else values
        return values.reshape(-1, values.shape[-1])[whole if last == first + 1 else wanted]


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        return _safetensors(path) if path.suffix == ".safetensors" else _pytorch(path)
    except ForbiddenError as error:
        raise ModelError(
            f"{path} holds {error}, but only plain tensors are read from a pickle, which could otherwise run "
            "code. Use an unquantized safetensors checkpoint."
        ) from None
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror or error}. Fetch it again.") from error
    except (SafetensorError, ValueError, zipfile.BadZipFile, NotImplementedError, struct.error) as error:
        raise ModelError(f"{path} is truncated or damaged ({str(error)[:200]}). Fetch it again.") from error


def _safetensors(path: Path) -> dict[str, StoredTensor]:
    # The library checks the header. It can't read FP8 into numpy, and would parse the header at each read.
    with safe_open(path, "numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items()):
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):
            raise ValueError("its header is malformed")
        shape, dtype = tuple(entry["shape"]), _SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"])
        read = partial(_read_array, path, 8 + length + entry["data_offsets"][0], shape, dtype)
        tensors[name] = StoredTensor(path, shape, dtype, read)
    return tensors


def _read_array(path: Path, start: int, shape: tuple[int, ...], dtype: str, index: Index) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size >= start + size:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            whole: Any = np.ndarray(shape, dtype, mapped, start)
            if not (view := whole[(*index, ...)]).flags.c_contiguous:
                return np.array(view)
            # Reading is quicker than the mapping, and safe if a trainer overwrites the file meanwhile.
            file.seek(start + view.ctypes.data - whole.ctypes.data)
            values = np.empty(view.nbytes, np.uint8)
            if file.readinto(values.data) == view.nbytes:
                return values.view(dtype).reshape(view.shape)
    raise ModelError(f"{path} was cut short while it was being read. Let its writer finish first.")


def _pytorch(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        is_zip = file.read(4) == _ZIP_MAGIC
        state, storages, starts = (_read_zip if is_zip else _read_legacy)(path, file)
    length = path.stat().st_size
    for key, storage in storages.items():
        if key not in starts:
            raise ValueError(f"it lacks the storage {key!r}")
        if (end := starts[key] + _size(storage)) > length:
            raise ValueError(f"it has {length:,} bytes, but a tensor ends at {end:,}")
    named = state.items() if isinstance(state, dict) else ()
    views = {name: view for name, view in named if isinstance(view, TensorView)}
    if not views:
        raise ModelError(f"{path} is not a dictionary of tensors. {_RESAVE}")
    return {
        name: StoredTensor(
            path, view.shape, view.storage.dtype, partial(_read_view, path, starts[view.storage.key], view)
        )
        for name, view in views.items()
    }


_Contents = tuple[object, dict[str, Storage], dict[str, int]]
"""What was saved, its storages, and where in the file each one's bytes start."""


def _read_zip(path: Path, file: IO[bytes]) -> _Contents:
    with zipfile.ZipFile(file) as archive:
        # Every record is in one folder, which is named for the file that it was first saved as.
        records = {each.filename.partition("/")[2]: each for each in archive.infolist()}

    def seek(name: str, least: int = 0) -> int:
        """Goes to a record's bytes, and gives their number."""
        if (record := records.get(name)) is None or record.file_size < least:
            raise ValueError(f"its record {name!r} is missing or cut short")
        if record.compress_type != zipfile.ZIP_STORED:
            raise ModelError(f"{path} has been compressed, so it can't be mapped. {_RESAVE}")
        file.seek(record.header_offset)
        magic, *lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        if magic != _ZIP_MAGIC:
            raise ValueError(f"its record {name!r} is misplaced")
        file.seek(sum(lengths), 1)
        return record.file_size

    _check_byte_order(path, "byteorder" not in records or file.read(min(seek("byteorder"), 8)) == b"little")
    if (size := seek("data.pkl")) > MAX_PICKLE_BYTES:
        raise _too_long(path)
    unpickler, starts = Unpickler(BytesIO(file.read(size))), {}
    state = unpickler.load()
    for key, storage in unpickler.storages.items():
        seek(f"data/{key}", _size(storage))
        starts[key] = file.tell()
    return state, unpickler.storages, starts


def _read_legacy(path: Path, file: IO[bytes]) -> _Contents:
    """Before PyTorch 1.6: five pickles, then each storage as its number of values and its bytes."""
    file.seek(0)
    head = BytesIO(file.read(MAX_PICKLE_BYTES))
    unpickler = Unpickler(head)
    if head.getvalue()[:1] != b"\x80" or unpickler.load() != _LEGACY_MAGIC:
        raise ValueError("it doesn't start as PyTorch's files do")
    try:
        version, system, state, keys = (unpickler.load() for _ in range(4))
    except ValueError as error:
        raise (_too_long(path) if head.tell() == MAX_PICKLE_BYTES else error) from None
    if version != _LEGACY_VERSION or not isinstance(system, dict) or not isinstance(keys, list):
        raise ValueError("its header is malformed")
    _check_byte_order(path, bool(system.get("little_endian", True)))
    at, starts = head.tell(), {}
    for key in keys:
        file.seek(at)
        storage = unpickler.storages.get(key) if isinstance(key, str) else None
        if not storage or key in starts or file.read(8) != storage.count.to_bytes(8, "little"):
            raise ValueError("its storages are not those that its pickle lists")
        starts[key], at = at + 8, at + 8 + _size(storage)
    return state, unpickler.storages, starts


def _check_byte_order(path: Path, is_little: bool) -> None:
    if not is_little:
        raise ModelError(f"{path} is big-endian, which is not supported. {_RESAVE}")


def _too_long(path: Path) -> ModelError:
    return ModelError(f"{path} lists its tensors in over {MAX_PICKLE_BYTES >> 20} MiB, the limit. {_RESAVE}")


def _size(storage: Storage) -> int:
    return storage.count * np.dtype(storage.dtype).itemsize


def _read_view(path: Path, start: int, view: TensorView, index: Index) -> NDArray[Any]:
    dtype = np.dtype(view.storage.dtype)
    mapped = np.memmap(path, np.uint8, "r", start, (_size(view.storage),))
    strides = [stride * dtype.itemsize for stride in view.strides]
    return np.array(np.ndarray(view.shape, dtype, mapped, view.offset * dtype.itemsize, strides)[index])
