"""The processors that programs are built for, and which CPU this machine is."""

import platform
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from spurdog.compiler.backend import Backend
from spurdog.compiler.backends.cpu.backend import CpuBackend
from spurdog.compiler.backends.cpu.kernel_sets import Avx2, Avx512Vnni, AvxVnni, KernelSet, Neon, Tuning
from spurdog.compiler.backends.portable_gpu.backend import PortableGpuBackend
from spurdog.compiler.backends.triton_gpu.backend import TritonBackend
from spurdog.compiler.backends.triton_gpu.tiles import SHARED_KIB, Tiles
from spurdog.core.errors import ConfigError
from spurdog.core.layouts import PackedModel
from spurdog.core.recording import triton_version

_GPU_FLAGS = {
    "vulkan": "--iree-vulkan-target={}",
    "cuda": "--iree-cuda-target={}",
    "hip": "--iree-rocm-target={}",
    "metal": "--iree-metal-compile-to-metallib=false",  # Source, so that building it needs no Xcode.
}
# These drivers finish compiling for their own GPU, so one program for the oldest suits them all.
_OLDEST = {"vulkan": "vp_android_baseline_2022", "cuda": "sm_60", "metal": ""}
_ARCHITECTURES = {"cuda": ("sm_[0-9]+", "sm_90"), "hip": ("gfx[0-9a-f]+", "gfx1100")}
_GPU_EXTRA = "the extra \"gpu\" (pip install 'spurdog[gpu]')"


@dataclass(frozen=True)
class Target:
    name: str
    backend: Callable[[PackedModel], Backend[Any, Any]]
    processor: str
    features: tuple[str, ...] = ()
    """What a CPU must have to run it, by LLVM's names."""
    machine: str = ""
    """The architecture, if it needs a particular one."""
    driver: str = "local"
    kernel_set: KernelSet | None = None
    """A CPU's."""
    tiles: Tiles | None = None
    """Those of Triton's kernels."""
    card: str = ""
    """The GPU's name, if it is at hand, under which tuned tiles are kept."""
    kv_cache_dtype: str = "auto"

    def with_kv_cache(self, dtype: str) -> "Target":
        if dtype == "auto":
            return self
        if not self.kernel_set:
            raise ConfigError(
                f"Only the CPU's kernels have an {dtype} KV cache. Leave kv_cache_dtype out, or use the CPU."
            )
        return replace(self, backend=partial(CpuBackend, self.kernel_set, cache_bits=8), kv_cache_dtype=dtype)

    @property
    def compiler_flags(self) -> list[str]:
        if self.tiles:  # The module names its own device, and each of its kernels is a whole binary.
            amd = [_GPU_FLAGS["hip"].format(self.processor)] * (self.driver == "hip")
            return ["--iree-hal-link-executables=false", *amd]
        if self.driver in _GPU_FLAGS:
            return [f"--iree-hal-target-device={self.driver}", _GPU_FLAGS[self.driver].format(self.processor)]
        # Without this hint, LLVM splits each 16-bit dot product into two instructions.
        hints = ["fast-dpwssd"] if "vnni" in self.name else []
        features = ",".join(f"+{name}" for name in (*self.features, *hints))
        triple = [f"--iree-llvmcpu-target-triple={self.machine}-unknown-unknown-eabi-elf"] * bool(
            self.machine
        )
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-cpu={self.processor}",
            f"--iree-llvmcpu-target-cpu-features={features}",
            *triple,
        ]


def _cpu(
    name: str, ops: KernelSet, processor: str, features: tuple[str, ...] = (), machine: str = ""
) -> Target:
    return Target(name, partial(CpuBackend, ops), processor, features, machine, kernel_set=ops)


_AVX2 = ("avx", "avx2", "f16c", "fma")
_AVX512 = (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl", "avx512vnni")

AVX512_VNNI = _cpu("avx512-vnni", Avx512Vnni(Tuning(16, 4, 6, 24, 150e9, 1)), "x86-64-v4", _AVX512, "x86_64")
AVX_VNNI = _cpu("avx-vnni", AvxVnni(Tuning(8, 3, 4, 12, 110e9)), "x86-64-v3", (*_AVX2, "avxvnni"), "x86_64")
AVX2 = _cpu("avx2", Avx2(Tuning(8, 2, 4, 8, 80e9)), "x86-64-v3", _AVX2, "x86_64")
NEON = _cpu("neon", Neon(Tuning(4, 2, 4, 16, 60e9)), "generic", ("dotprod",), "aarch64")
PORTABLE = _cpu("portable", KernelSet(Tuning(8, 1, 2, 4, 20e9)), "generic")
TARGETS = (AVX512_VNNI, AVX_VNNI, AVX2, NEON, PORTABLE)
"""Fastest first."""
_LLVM_NAMES = {"FMA3": "fma", "ASIMDDP": "dotprod"}


def _tested_features() -> dict[str, bool]:
    found = import_module("numpy._core._multiarray_umath").__cpu_features__
    tested = {_LLVM_NAMES.get(name, name.lower()): present for name, present in found.items()}
    if sys.platform == "darwin" and platform.machine() == "arm64":
        tested["dotprod"] = True
    # numpy doesn't look for this one, so it is used only where Linux lists it.
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        tested["avxvnni"] = (
            "avx_vnni" in next((line for line in lines if line.startswith("flags")), "").split()
        )
    return tested


def host_features() -> frozenset[str]:
    """What both the CPU and the operating system support, as numpy found when it was imported."""
    return frozenset(name for name, present in _tested_features().items() if present)


def missing_features(features: Iterable[str]) -> list[str]:
    """Those that this machine is known to lack. numpy tests for the vector extensions, not for everything."""
    tested = _tested_features()
    return sorted(name for name in features if not tested.get(name, True))


def host_targets() -> list[Target]:
    """Those that run here, fastest first."""
    features = host_features()
    return [target for target in TARGETS if features.issuperset(target.features)]


def host_target() -> Target:
    return host_targets()[0]


def gpu_target(driver: str, asked: str | None, found: str | None) -> Target:
    """`asked` is the user's target, and `found` is the architecture of the GPU, if it is at hand."""
    architecture = found if asked in (None, PORTABLE.name) else asked
    if driver not in _ARCHITECTURES:
        if asked not in (None, PORTABLE.name):
            raise ConfigError(f"One {driver} program suits every GPU, so it takes no target. Leave it out.")
        return Target(driver, PortableGpuBackend, _OLDEST[driver], driver=driver)
    pattern, example = _ARCHITECTURES[driver]
    if (architecture is not None or driver == "hip") and not re.fullmatch(pattern, str(architecture)):
        raise ConfigError(
            f"A {driver} program suits one architecture. Give it as the target, such as {example}."
        )
    if found not in (None, architecture):
        raise ConfigError(f"The target is {architecture} but this GPU is {found}. Leave the target out.")
    if architecture in SHARED_KIB and asked != PORTABLE.name and triton_version():
        return triton_target(driver, Tiles(architecture))
    if driver == "hip":
        return Target(f"hip-{architecture}", PortableGpuBackend, str(architecture), driver=driver)
    if asked not in (None, PORTABLE.name):
        known = ", ".join(name for name in SHARED_KIB if name.startswith("sm_"))
        cause = f"need {_GPU_EXTRA}" if asked in SHARED_KIB else f"don't exist. There are some for {known}"
        raise ConfigError(f"Kernels for {asked} {cause}. Without a target, portable ones suit every GPU.")
    return Target(driver, PortableGpuBackend, _OLDEST[driver], driver=driver)


def triton_target(driver: str, tiles: Tiles) -> Target:
    name = tiles.architecture
    return Target(f"triton-{name}", partial(TritonBackend, tiles), name, driver=driver, tiles=tiles)


def faster_kernels(driver: str, architecture: str | None, description: str) -> str | None:
    """What to tell a user whose GPU runs the portable kernels."""
    if driver == "metal":
        way = "The device 'cpu' may be faster"
    elif driver == "vulkan":
        way = f"On an NVIDIA or AMD card, the device 'cuda' or 'hip' with {_GPU_EXTRA} is faster"
    elif architecture not in SHARED_KIB:
        way = f"The faster ones don't support {architecture or 'it'}"
    elif triton_version():
        return None  # They were asked for.
    else:
        way = f"For faster ones, install {_GPU_EXTRA}"
    return f"{description} runs the portable kernels, which use no tensor cores. {way}."


def target_for(driver: str, asked: str | None, found: str | None, card: str = "") -> Target | None:
    """For a device that is at hand. It is None if the choice of a CPU's kernel set is left to the bundle."""
    if driver in _GPU_FLAGS:
        return replace(gpu_target(driver, asked, found), card=card)
    return None if asked is None else target_named(asked, to_run=True)


def target_named(name: str, *, to_run: bool) -> Target:
    target = next((target for target in TARGETS if target.name == name), None)
    if target is None:
        raise ConfigError(f"There is no target {name!r}. These are: {', '.join(t.name for t in TARGETS)}.")
    if to_run and target not in host_targets():
        lacking, usable = sorted(set(target.features) - host_features()), [t.name for t in host_targets()]
        raise ConfigError(f"For {name}, this CPU lacks {', '.join(lacking)}. It can run {', '.join(usable)}.")
    return target


def runnable_targets(driver: str, architecture: str | None) -> list[str]:
    """The names of those whose programs a device can run. Running Triton's kernels doesn't need Triton."""
    if driver in _GPU_FLAGS:
        return [driver, f"{driver}-{architecture}", f"triton-{architecture}"]
    return [target.name for target in host_targets()]
