"""What IREE doesn't report about a GPU, asked of NVIDIA's and AMD's own libraries."""

import ctypes
import sys
from pathlib import Path
from typing import Any, NamedTuple

_MAJOR, _MINOR = 75, 76  # Of the compute capability.
_DEVICE_FILES = Path("/dev")


class Vendor(NamedTuple):
    name: str
    driver: str
    device_file: str


def installed_gpu() -> Vendor | None:
    """By Linux's device files, since starting a driver costs time and memory."""
    known = Vendor("NVIDIA", "cuda", "nvidia[0-9]*"), Vendor("AMD", "hip", "kfd")
    return next((each for each in known if any(_DEVICE_FILES.glob(each.device_file))), None)


def _library(*names: str) -> Any:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def _cuda() -> Any:
    return _library("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def lacks_cuda_link() -> bool:
    """Whether NVIDIA's driver is here, but not under the name by which IREE opens it."""
    return sys.platform == "linux" and bool(_cuda()) and not _library("libcuda.so")


def describe_cuda(number: int) -> tuple[int | None, str | None]:
    """A GPU's memory in bytes, and its architecture."""
    cuda, device, size = _cuda(), ctypes.c_int(), ctypes.c_size_t()
    if not cuda or cuda.cuDeviceGet(ctypes.byref(device), number):
        return None, None
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in ((major, _MAJOR), (minor, _MINOR)):
        cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    return size.value or None, f"sm_{major.value}{minor.value}" if major.value else None


def free_memory(driver: str) -> int | None:
    """In bytes, on the GPU whose context this thread has."""
    if driver == "cuda":
        ask = getattr(_cuda(), "cuMemGetInfo_v2", None)
    elif driver == "hip":
        ask = getattr(
            _library("amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so"), "hipMemGetInfo", None
        )
    else:
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    return None if not ask or ask(ctypes.byref(free), ctypes.byref(total)) else free.value
