"""Works out a loaded model's `Fingerprint`."""

import functools
import hashlib
from collections import Counter
from dataclasses import replace
from importlib import metadata, resources

from spurdog.api.details import weights_digest
from spurdog.api.models import Model
from spurdog.compiler.targets import host_target
from spurdog.core.bundle import IMAGE_PROCESSOR
from spurdog.core.fingerprint import Fingerprint
from spurdog.runtime.devices.base import Device
from spurdog.store.cache import key_of
from spurdog.store.sources import source_digest

_PACKAGES = ("api", "core", "engine", "images", "runtime", "text")
_LIBRARIES = ("iree-base-runtime", "llguidance", "numpy", "pillow", "tokenizers")


def fingerprint_of(model: Model, device: Device, context: int) -> Fingerprint:
    processor, bundle = model.processor, model.bundle
    fingerprint = Fingerprint(
        weights=model.details.digest,
        kernels=model.kernels,
        program=model.program_digest,
        kv_cache_dtype=model.kv_cache_dtype,
        max_context=context,  # LongRoPE's frequencies depend on it.
        # The host samples with numpy, whose vector code depends on the CPU.
        device=f"{device.description} ({host_target().name})",
        runtime=_runtime_digest(),
        preprocessing=key_of(processor.tokenizer_digest, repr(sorted(model.processor_kwargs.items()))),
        defaults=key_of(processor.settings_digest, repr(sorted(processor.sampling_defaults.items()))),
    )
    if not bundle:
        return fingerprint
    layouts = Counter(layout.name for layout in bundle.model.layouts.values())
    fingerprint = replace(
        fingerprint, layouts=tuple(sorted(layouts, key=lambda name: (-layouts[name], name)))
    )
    if not (tower := bundle.vision):
        return fingerprint
    return replace(
        fingerprint,
        vision_weights=weights_digest(tower.text),
        program=hashlib.sha256(f"{model.program_digest} {tower.program.sha256}".encode()).hexdigest(),
        preprocessing=key_of(fingerprint.preprocessing, (tower.text / IMAGE_PROCESSOR).read_text()),
    )


@functools.cache
def _runtime_digest() -> str:
    package = resources.files("spurdog")
    return key_of(source_digest(*(package / name for name in _PACKAGES)), *map(metadata.version, _LIBRARIES))
