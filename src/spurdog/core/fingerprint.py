"""What decides a reply's bits, besides the request."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from spurdog.core.lora import Adapter


@dataclass(frozen=True)
class Fingerprint:
    """Models with equal ones give a seeded request the same bits, whatever their threads, pools and load."""

    weights: str = ""
    """The SHA-256 of the packed weights."""
    vision_weights: str | None = None
    lora: str | None = None
    layouts: tuple[str, ...] = ()
    """Of the weights, commonest first."""
    kernels: str = ""
    program: str = ""
    """The SHA-256 of the VMFB, and of any vision tower's."""
    kv_cache_dtype: str = ""
    max_context: int = 0
    device: str = ""
    runtime: str = ""
    """A digest of spurdog's source and of the versions of its libraries."""
    preprocessing: str = ""
    """A digest of the tokenizer and of the settings for images."""
    defaults: str = ""
    """A digest of the chat template and of the sampling defaults."""

    @cached_property
    def id(self) -> str:
        """OpenAI's `system_fingerprint`."""
        values = [getattr(self, name) for name in self.__dataclass_fields__]
        return f"fp_{hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]}"


def with_adapter(fingerprint: Fingerprint, adapter: Adapter | None) -> Fingerprint:
    return replace(fingerprint, lora=adapter.digest) if adapter else fingerprint


@lru_cache(64)
def page_key(fingerprint: Fingerprint) -> str:
    """What pages must have in common to be shared. The defaults change no key or value."""
    return replace(fingerprint, defaults="").id
