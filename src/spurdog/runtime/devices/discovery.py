"""The names of devices, and the GPUs that this machine's drivers report."""

import ctypes
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt

from spurdog.core.errors import ConfigError
from spurdog.core.recording import triton_version
from spurdog.runtime.devices.vendors import describe_cuda, lacks_cuda_link

CPU, AUTO = "local-task", "auto"
_NEEDS = {
    "vulkan": "a Vulkan 1.3 driver for the GPU",
    "cuda": "NVIDIA's driver",
    "hip": "ROCm's HIP runtime",
    "metal": "iree-base-runtime on a Mac",
}
GPU_DRIVERS = tuple(_NEEDS)
_BY_PREFERENCE = ("cuda", "hip", "metal", "vulkan")
_SPIRV_BYTES = 2**32 - 4  # Its indices have 32 bits.
_LEAST_VULKAN_RANGE = 2**27


@dataclass(frozen=True)
class GpuInfo:
    number: int
    device_id: int
    name: str
    kind: str
    """As Vulkan says: "discrete_gpu", "cpu" and so on. Other drivers don't."""
    architecture: str | None
    """Under CUDA and HIP, such as "sm_90" or "gfx942"."""
    memory: int | None
    largest_buffer: int

    @property
    def software(self) -> bool:
        return self.kind == "cpu"


def parse_device(name: str) -> tuple[str, int | None]:
    """The driver, and the GPU's number if it is given, as in "cuda:1"."""
    if name in ("cpu", CPU):
        return CPU, None
    if name == AUTO:
        return next(((driver, gpu.number) for driver, gpu in real_gpus()), (CPU, None))
    if isinstance(name, str) and (match := re.fullmatch(f"({'|'.join(GPU_DRIVERS)})(?::([0-9]+))?", name)):
        return match[1], int(match[2]) if match[2] else None
    raise ConfigError(
        f"The device {name!r} is not supported. Use 'cpu', 'vulkan', 'cuda', "
        "'hip', 'metal' or 'auto', or a numbered GPU such as 'cuda:1'."
    )


def open_driver(name: str) -> Any:
    if name == "cuda" and name in rt.query_available_drivers():
        # Triton's steps are recorded once, as CUDA graphs. The portable kernels' are new each time.
        rt.flags.parse_flags(f"--cuda_use_streams={'false' if triton_version() else 'true'}")
    try:
        return rt._binding.create_hal_driver(name)
    except (RuntimeError, ValueError) as error:
        if name == "cuda" and lacks_cuda_link():
            raise ConfigError(
                "NVIDIA's driver is here as libcuda.so.1, but IREE opens it as libcuda.so. Make a link of "
                "that name to it, in a folder on LD_LIBRARY_PATH. `ldconfig -p` shows where it is."
            ) from error
        raise _missing(name, "its driver can't be loaded") from error


def find_gpus(name: str, driver: Any) -> list[GpuInfo]:
    """Raises `ConfigError` if there is none."""
    try:
        listed = driver.query_available_devices()
        reports = [driver.dump_device_info(device["device_id"]) for device in listed]
    except (RuntimeError, ValueError) as error:
        raise _missing(name, "its driver can't be started") from error
    if not listed:
        raise _missing(name, "its driver finds no GPU")
    return [_describe(name, n, *found) for n, found in enumerate(zip(listed, reports, strict=True))]


def choose_gpu(name: str, driver: Any, number: int | None) -> GpuInfo:
    """By default the first, preferring a card to an integrated GPU, and either to software."""
    gpus = find_gpus(name, driver)
    if number is None:
        return min(gpus, key=_preference)
    if number >= len(gpus):
        found = ", ".join(f"{name}:{gpu.number} ({gpu.name})" for gpu in gpus)
        raise ConfigError(f"There is no device {name}:{number}. Use one of: {found}.")
    return gpus[number]


def real_gpus(drivers: Sequence[str] = _BY_PREFERENCE) -> Iterator[tuple[str, GpuInfo]]:
    """Each driver's GPUs but for software ones, cards first. One GPU may appear under two drivers."""
    for name in drivers:
        try:
            gpus = find_gpus(name, open_driver(name))
        except ConfigError:
            continue
        yield from ((name, gpu) for gpu in sorted(gpus, key=_preference) if not gpu.software)


def _preference(gpu: GpuInfo) -> tuple[bool, bool]:
    return gpu.software, not gpu.kind.startswith("discrete")


def _missing(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"There is no {name} device: {cause}. It needs {_NEEDS[name]}, or use the device 'cpu'."
    )


def _describe(driver: str, number: int, listed: dict[str, Any], report: str) -> GpuInfo:
    def field(key: str) -> str:
        match = re.search(rf"^(?:- )?{key}: (.+)$", report, re.M)
        return match[1].strip() if match else ""

    name = field("name") or listed["name"]
    heaps = re.findall(r"\] size=(\d+) flags=(0x\w+)", report)
    sizes = [int(size) for size, flags in heaps if int(flags, 16) & 1]  # The device's own.
    sizes += [int(size) << 20 for size in re.findall(r"memory-total-global-memory-size: (\d+) MB", report)]
    architecture = field("gpu-arch-name").partition(":")[0] or None
    if driver == "cuda":
        memory, architecture = describe_cuda(number)
        sizes += [memory] if memory else []
    largest = sys.maxsize if driver in ("cuda", "hip") else _SPIRV_BYTES
    if driver == "vulkan":
        largest = min(largest, _vulkan_ranges().get(name, _LEAST_VULKAN_RANGE))
    return GpuInfo(
        number, listed["device_id"], name, field("type"), architecture, max(sizes, default=None), largest
    )


def _vulkan_ranges() -> dict[str, int]:
    """Each device's `maxStorageBufferRange`, by name. IREE neither reports it nor checks it."""
    library = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
    try:
        vulkan = ctypes.CDLL(library)
    except OSError:
        return {}
    instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    # A VkInstanceCreateInfo with only its type set.
    if vulkan.vkCreateInstance((ctypes.c_uint32 * 16)(1), None, ctypes.byref(instance)):
        return {}
    ranges = {}
    if not vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices):
        for device in devices[: count.value]:
            properties = ctypes.create_string_buffer(1024)
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
            name, largest = struct.unpack_from("=20x256s48xI", properties)
            ranges[name.partition(b"\0")[0].decode(errors="replace")] = largest
    vulkan.vkDestroyInstance(instance, None)
    return ranges
