"""A sharktank export: its config.json, of either generation, and the files that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from spurdog.core.errors import ModelError
from spurdog.core.files import read_object

FEWEST_PAGES = 2
"""The narrowest page table, and the shortest prefill, that an export is compiled for."""
USE_MLIR = "Pass the export's .mlir in its place, which is compiled for this machine."
NORMALIZATIONS = ("none", "softmax", "log_softmax")


@dataclass(frozen=True, slots=True)
class ExportConfig:
    """A field is None where the file doesn't record it, which leaves it to the module."""

    path: Path
    max_seq_len: int
    prefill_batch_sizes: tuple[int, ...]
    decode_batch_sizes: tuple[int, ...]
    page_tokens: int
    page_elements: int
    device_block_count: int
    cache_type: str | None
    has_prefill_position: bool | None
    normalization: str | None
    top_k: int | None

    @property
    def most_pages(self) -> int:
        """The widest page table that the export is compiled for. It is a page short of `max_seq_len`."""
        return -(-self.max_seq_len // self.page_tokens) - 1

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = read_object(path)
        cache = fields.get("paged_kv_cache")

        def wrong(cause: str) -> ModelError:
            return ModelError(f"{path}: {cause}. Use the config that sharktank wrote with the MLIR.")

        def count(name: str, value: Any, least: int = 1) -> int:
            if type(value) is not int or not least <= value < 2**31:
                raise wrong(f"{name} must be an integer of at least {least}, not {value!r}")
            return value

        def sizes(name: str) -> tuple[int, ...]:
            if not isinstance(values := fields.get(name), list) or not values:
                raise wrong(f"{name} must be a list of sizes, not {values!r}")
            return tuple(sorted({count(name, value) for value in values}))

        def one_of(name: str, *allowed: object) -> Any:
            if (value := fields.get(name)) is not None and value not in allowed:
                raise wrong(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")
            return value

        if not isinstance(cache, dict):
            raise wrong("it has no paged_kv_cache, so it does not describe an export")
        one_of("module_abi_version", 1)
        page_tokens = count("block_seq_stride", cache.get("block_seq_stride"))
        elements = 2 * page_tokens * count("attention_head_count_kv", cache.get("attention_head_count_kv"))
        for name in ("transformer_block_count", "attn_head_dim"):
            elements *= count(name, fields.get(name))
        if (recorded := cache.get("paged_kv_block_size_elements_per_device")) is not None:
            if not isinstance(recorded, list) or len(recorded) != 1:
                raise ModelError(
                    f"{path} does not describe a cache on one device. Export the model with a tensor and "
                    "pipeline parallelism of 1."
                )
            elements = count("paged_kv_block_size_elements_per_device", recorded[0])
        cache_type = cache.get("kv_cache_dtype") or fields.get("attn_dtype")
        return cls(
            path=path,
            max_seq_len=count("max_seq_len", fields.get("max_seq_len"), FEWEST_PAGES * page_tokens + 1),
            prefill_batch_sizes=sizes("prefill_batch_sizes"),
            decode_batch_sizes=sizes("decode_batch_sizes"),
            page_tokens=page_tokens,
            page_elements=elements,
            device_block_count=count("device_block_count", cache.get("device_block_count")),
            cache_type=None if cache_type is None else str(cache_type),
            has_prefill_position=one_of("has_prefill_position", True, False),
            normalization=one_of("logits_normalization", *NORMALIZATIONS),
            top_k=None if fields.get("top_k") is None else count("top_k", fields["top_k"]),
        )


@dataclass(frozen=True, slots=True)
class Export:
    """An export whose VMFB is for this machine."""

    source: Path
    """The VMFB or MLIR that the user named."""
    vmfb: Path
    config: ExportConfig
    parameter_bytes: Mapping[str, int]
    """The size of each parameter that the module reads."""
    most_pages: int

    def mismatch(self, cause: str) -> ModelError:
        return ModelError(
            f"{self.config.path} does not match {self.source}: {cause}. "
            "Use the config that sharktank wrote with this export."
        )
