"""Wires a model to a device and an engine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from spurdog.api.fingerprints import fingerprint_of
from spurdog.api.loras import Loras
from spurdog.api.models import Model, with_mtp
from spurdog.api.pooling import PoolingRequests
from spurdog.api.sizing import PoolSizer, choose_context
from spurdog.api.updater import WeightUpdater
from spurdog.core.bundle import Bundle
from spurdog.core.config import DEFAULT_KV_CACHE_DIR_GIB, DEFAULT_MAX_QUEUE, EngineConfig, TensorCoreConfig
from spurdog.core.errors import ConfigError
from spurdog.core.outputs import ModelDetails, ModelInfo, device_label
from spurdog.core.step import Executor, KvCacheGroup, WeightHolder
from spurdog.engine.loop import Engine
from spurdog.engine.speculative.draft_model import DRAFT_STATE_SLOTS
from spurdog.engine.speculative.speculator import Speculator
from spurdog.runtime.descriptors import require_descriptors
from spurdog.runtime.devices.base import Device
from spurdog.runtime.devices.discovery import parse_device
from spurdog.runtime.executor import BundleExecutor
from spurdog.runtime.manager import SystemManager
from spurdog.runtime.recorded.executor import RecordedExecutor
from spurdog.runtime.vision.tower import VisionTower
from spurdog.runtime.worker import Worker
from spurdog.store.pages import DiskPageStore, PageFolder
from spurdog.text.processor import TextProcessor

if TYPE_CHECKING:
    from spurdog.images.prompt import ImageSupport

FIRST_PREFIX_TOKENS = 4096
"""A default pool caches no more finished text than this, until a prompt misses a page that it evicted."""


class Started(NamedTuple):
    engine: Engine
    processor: TextProcessor
    info: ModelInfo
    details: ModelDetails
    own_manager: SystemManager | None
    worker: Worker
    bundle: Bundle | None
    pooling: PoolingRequests | None
    loras: Loras
    images: "ImageSupport | None"
    updater: WeightUpdater | None


def start(
    open_model: Callable[[Device], Model], config: EngineConfig, manager: SystemManager | None
) -> Started:
    require_descriptors(12, "Loading a model")
    with ExitStack() as undo:
        own_manager = None
        if manager is None:
            manager = own_manager = SystemManager(config.device or "cpu", threads=config.threads)
            undo.callback(manager.shutdown)
        # Before the download, so that a wrong device is reported at once.
        device = manager.device
        _check_device(device, config)

        # Measured first, since opening an export already reads its weights in.
        available = manager._available_memory()
        folder = None
        if config.kv_cache_dir:
            limit = int((config.kv_cache_dir_size or DEFAULT_KV_CACHE_DIR_GIB) * 2**30)
            folder = PageFolder(Path(config.kv_cache_dir), limit)
        model = open_model(device)
        model.processor.sampling_defaults |= config.sampling_defaults
        if config.speculate != "off" and not model.draft:
            model = with_mtp(model, device)
        if model.has_triton_kernels:
            config = TensorCoreConfig(**asdict(config))
        context = choose_context(config.max_context, model.max_context)
        model.processor.context = context
        pooling = None
        if model.pooling and model.bundle:
            spec, longest = model.bundle.model.spec, min(context, model.pooling.max_tokens)
            pooling = PoolingRequests(model.processor, spec, model.pooling, longest, model.pair_template)
            if config.speculate == "on" and spec.is_encoder:
                raise ConfigError(f"{model.name} is an encoder, so it can't speculate. Leave that out.")
        fixed = model.weight_bytes + model.workspace_bytes(config, context)
        idle_models, sizer = manager._idle_models, PoolSizer(model, device, config, context)
        spare = available - fixed + (idle_models.idle_bytes() if idle_models else 0)
        pages = sizer.choose_pages(spare if config.sizes_the_pool else spare // manager._models_to_load)
        if idle_models:
            idle_models.unload_idle(fixed + sizer.bytes_of(pages) - available)
        info = ModelInfo(
            name=model.name,
            device=device.name,
            threads=device.threads,
            kernels=model.kernels,
            weights=model.weights,
            vocab_size=model.processor.vocab_size,
            max_context=context,
            kv_cache_tokens=pages * model.page_tokens,
            kv_cache_bytes=sizer.bytes_of(pages),
            kv_page_tokens=model.page_tokens,
            max_queue=config.max_queue or DEFAULT_MAX_QUEUE,
            task=model.task,
            takes_images=bool(model.images),
            takes_loras=model.loras.is_enabled,
        )

        worker = manager._model_fiber().worker
        executor = model.executor(config, sizer.groups(pages), context, sizer.state_slots(pages))
        tower = VisionTower(model.bundle.vision, device) if model.bundle and model.bundle.vision else None
        speculator = _speculator(model, executor, device, config)
        saves_memory = device.allocates_lazily and not config.sizes_the_pool and not folder
        engine = Engine(
            executor,
            model.processor,
            manager._time_share(),
            info.max_queue,
            config.step_timeout or model.step_timeout,
            prefix_caching=config.prefix_caching,
            max_idle_tokens=FIRST_PREFIX_TOKENS if saves_memory else None,
            speculator=speculator,
            image_encoder=tower,
            page_store=_page_store(folder, model, executor) if folder else None,
            fingerprint=fingerprint_of(model, device, context),
        )
        undo.callback(engine.close)
        updater = None
        if model.bundle:
            # A layer for multi-token prediction is among the model's own weights. A draft model is not.
            draft = speculator.executor if speculator else None
            executors = [executor, draft] if draft and draft.capabilities.is_mtp else [executor]
            updater = WeightUpdater(engine, model.bundle, cast(list[WeightHolder], executors), tower)
        manager._register(engine, fixed + info.kv_cache_bytes)
        undo.pop_all()
    images = model.images and replace(model.images, max_context=context)
    return Started(
        engine,
        model.processor,
        info,
        replace(model.details, name=model.name, max_context=context),
        own_manager,
        worker,
        model.bundle,
        pooling,
        model.loras,
        images,
        updater,
    )


def _check_device(device: Device, config: EngineConfig) -> None:
    if config.device and parse_device(config.device) not in (
        (device.name, None),
        (device.name, device.number),
    ):
        own = device_label(device.name) if device.number is None else f"{device.name}:{device.number}"
        raise ConfigError(f"device is {config.device} but the manager's is {own}. Leave it out.")
    if config.threads is not None and not device.threads:
        raise ConfigError(f"threads is for the CPU, but the device is {device.name}. Leave it out.")
    if config.threads is not None and config.threads != device.threads:
        raise ConfigError(
            f"threads is {config.threads} but the manager has {device.threads}, and it owns them. "
            "Pass threads to SystemManager instead."
        )


def _page_store(folder: PageFolder, model: Model, executor: Executor) -> DiskPageStore | None:
    """An encoder that takes whole texts has no prefix cache."""
    assert isinstance(executor, BundleExecutor | RecordedExecutor)
    sizes = (*model.page_bytes, model.state_bytes)
    return None if model.whole_prompts else DiskPageStore(folder, sizes, executor.page_buffer)


def _speculator(model: Model, executor: Executor, device: Device, config: EngineConfig) -> Speculator | None:
    limits, draft = executor.capabilities, model.draft
    usual = "on" if draft or device.speculates_by_default else "off"
    if not limits.can_verify_drafts or (config.speculate or usual) == "off":
        return None
    if not draft:
        return Speculator(executor.cost)
    groups = [KvCacheGroup(limits.cache_groups[0].total_pages)] * len(draft.page_bytes)
    context = min(limits.max_context, draft.max_context)
    return Speculator(executor.cost, draft.executor(EngineConfig(), groups, context, DRAFT_STATE_SLOTS))
