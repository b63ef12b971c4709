"""What the executors of bundles have in common."""

from collections.abc import Sequence

from spurdog.core.bundle import Bundle
from spurdog.core.config import DEFAULT_MAX_NUM_SEQS, EngineConfig
from spurdog.core.errors import ConfigError, ModelError
from spurdog.core.step import Capabilities, KvCacheGroup
from spurdog.runtime.cost_model import CostModel
from spurdog.runtime.devices.base import Device
from spurdog.runtime.mapped_files import MappedFiles

_STEP_SECONDS = 0.1
"""A step this long keeps streams smooth, and ends a dropped request promptly."""
_LONGEST_STEP_SECONDS = 5.0
"""With `max_num_batched_tokens`, steps are sized by tokens. This only keeps them far from the watchdog."""


def capabilities_of(
    bundle: Bundle, config: EngineConfig, groups: Sequence[KvCacheGroup], max_context: int, state_slots: int
) -> Capabilities:
    spec, program = bundle.model.spec, bundle.program.interface
    if spec.whole_prompts and (config.max_num_batched_tokens or max_context) < max_context:
        raise ConfigError(
            f"An encoder takes each text in one step, so max_num_batched_tokens must be at least its "
            f"context of {max_context:,}. Raise it, or lower max_context."
        )
    return Capabilities(
        vocab_size=spec.vocab_size * (spec.embedding.token_types or 1),
        max_context=max_context,
        page_tokens=program.page_tokens,
        cache_groups=tuple(groups),
        max_num_batched_tokens=max(config.tokens_per_step, max_context * spec.whole_prompts),
        max_num_seqs=config.seqs_per_step,
        # Prompt logprobs and draft tokens need outputs too, however few the sequences.
        max_outputs=max(config.seqs_per_step, DEFAULT_MAX_NUM_SEQS),
        whole_prompts=spec.whole_prompts,
        can_verify_drafts=not spec.is_encoder,
        is_mtp=spec.is_mtp,
        whole_images=bool(spec.images and spec.images.bidirectional),
        state_slots=max(2, state_slots) if program.state_bytes else 0,
    )


def cost_model_of(bundle: Bundle, device: Device, config: EngineConfig) -> CostModel:
    return CostModel(
        bundle.model,
        bundle.program.interface.products_per_second * device.relative_speed,
        device.bytes_per_second,
        _LONGEST_STEP_SECONDS if config.max_num_batched_tokens else _STEP_SECONDS,
    )


def mapped_files_of(bundle: Bundle, device: Device) -> MappedFiles:
    return MappedFiles([bundle.weights] if device.maps_weights and bundle.updated is None else [])


def loading_error(bundle: Bundle, device: Device, error: Exception) -> ModelError:
    cause = str(error).strip().partition("\n")[0]
    if bundle.updated is not None:
        return ModelError(
            f"Can't load the new weights on {device.description} ({cause}). For a moment it holds both "
            "versions, so leave room for that, with a smaller cache."
        )
    return ModelError(
        f"Can't load {bundle.weights} on {device.description} ({cause}). If its memory is "
        "full, use a smaller cache or int4 weights. Otherwise remove that folder and compile again."
    )
