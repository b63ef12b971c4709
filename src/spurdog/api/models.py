"""Opens a bundle or a sharktank export as a `Model`, so that loading treats them alike."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spurdog.api.details import bundle_details, export_details, task_of
from spurdog.api.images import ImageConfig
from spurdog.api.loras import Loras, find
from spurdog.api.rerankers import read_pooling
from spurdog.compiler.targets import faster_kernels, runnable_targets, target_for
from spurdog.core.bundle import Bundle
from spurdog.core.config import EngineConfig, check_count
from spurdog.core.errors import ConfigError, ModelError
from spurdog.core.export import ExportConfig
from spurdog.core.outputs import ModelDetails, Task
from spurdog.core.pooling import PoolingConfig
from spurdog.core.step import Executor
from spurdog.runtime.adapters import AdapterPool
from spurdog.runtime.devices.base import Device
from spurdog.runtime.devices.cpu import Cpu
from spurdog.runtime.executor import BundleExecutor
from spurdog.runtime.hidden_states import HiddenStates
from spurdog.runtime.recorded.executor import RecordedExecutor, workspace_bytes
from spurdog.runtime.sharktank.executor import ExportExecutor
from spurdog.runtime.sharktank.module import Module
from spurdog.runtime.sharktank.parameters import Parameters
from spurdog.runtime.sharktank.traits import find_traits
from spurdog.runtime.vision.tower import tower_bytes
from spurdog.store.checksums import checksum
from spurdog.store.exports import prepare_export
from spurdog.store.prepare import prepare, prepare_mtp
from spurdog.text.chat.pairs import PairTemplate
from spurdog.text.processor import TextProcessor
from spurdog.weights.files import IsAdapterError

if TYPE_CHECKING:
    from spurdog.images.prompt import ImageSupport

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    details: ModelDetails
    processor: TextProcessor
    kernels: str
    program_digest: str
    kv_cache_dtype: str
    weights: str
    weight_bytes: int
    max_context: int
    page_tokens: int
    page_bytes: tuple[int, ...]
    """For each cache group, as are the windows."""
    sliding_windows: tuple[int | None, ...]
    executor: Callable[..., Executor]
    """From the config, the cache groups, the context limit and the number of state slots."""
    state_bytes: int = 0
    step_timeout: float = 120.0
    device_block_count: int | None = None
    """The size of pool that the model asks for, in pages."""
    bundle: Bundle | None = None
    draft: "Model | None" = None
    """Its weights are counted in this model's `weight_bytes`."""
    task: Task = "generate"
    pooling: PoolingConfig | None = None
    """Set if it embeds or reranks, as a generator also may."""
    pair_template: PairTemplate | None = None
    whole_prompts: bool = False
    """Whether it is an encoder that takes each text in one step."""
    loras: Loras = field(default_factory=Loras)
    images: "ImageSupport | None" = None
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_triton_kernels(self) -> bool:
        return bool(self.bundle and self.bundle.program.interface.recording)

    def workspace_bytes(self, config: EngineConfig, context: int) -> int:
        """Only that of Triton's kernels is large enough to count."""
        own = workspace_bytes(self.bundle, config, context) if self.bundle and self.has_triton_kernels else 0
        return own + (self.draft.workspace_bytes(EngineConfig(), context) if self.draft else 0)


def open_bundle(
    model: str | Path,
    weights: str | None,
    target: str | None,
    chat_template: str | Path | None,
    device: Device,
    kv_cache_dtype: str = "auto",
    lora: bool = False,
    images: ImageConfig | None = None,
) -> Model:
    template = _template_file(chat_template)  # Checked before any download.
    chosen = target_for(device.name, target, device.architecture, device.description)
    bundle = prepare(
        model,
        weights,
        chosen,
        memory=device.free_memory,
        kv_cache_dtype=kv_cache_dtype,
        lora=lora,
        images=bool(images and images.max_images),
        runnable=() if target else runnable_targets(device.name, device.architecture),
    )
    is_portable = chosen and not (chosen.kernel_set or bundle.program.interface.recording)
    if is_portable and (advice := faster_kernels(device.name, device.architecture, device.description)):
        _log.warning("%s", advice)
    spec, program = bundle.model.spec, bundle.program.interface
    name, size = max(bundle.model.parameter_sizes.items(), key=lambda parameter: parameter[1])
    device.check_size(f"This model's {name}", size, "Use a smaller model or another device.")
    processor = TextProcessor(bundle.text, chat_template=template, generates=not spec.is_encoder)
    pooling, pair_template = read_pooling(bundle, os.fspath(model), processor, bool(template))
    _drop_unknown_biases(processor, min(processor.vocab_size, spec.vocab_size))
    pool = AdapterPool(spec, device) if lora else None
    return Model(
        name=os.fspath(model),
        details=bundle_details(os.fspath(model), bundle, processor),
        processor=processor,
        kernels=bundle.program.target,
        program_digest=bundle.program.sha256,
        kv_cache_dtype=kv_cache_dtype,
        weights=bundle.model.weight_format,
        weight_bytes=bundle.weights.stat().st_size + (tower_bytes(bundle.vision) if bundle.vision else 0),
        max_context=pooling.max_tokens if pooling and spec.is_encoder else spec.max_context,
        page_tokens=program.page_tokens,
        page_bytes=program.page_bytes,
        sliding_windows=tuple(
            None if spec.whole_prompts else group.sliding_window for group in spec.cache_groups
        ),
        executor=partial(
            RecordedExecutor if program.recording else BundleExecutor, bundle, device, adapters=pool
        ),
        state_bytes=program.state_bytes,
        step_timeout=device.step_timeout,
        bundle=bundle,
        task=task_of(spec),
        pooling=pooling,
        pair_template=pair_template,
        whole_prompts=spec.whole_prompts,
        loras=Loras(bundle, pool),
        images=images.support(bundle, processor) if images else None,
        processor_kwargs=images.processor_kwargs if images else {},
    )


def with_loras(
    open_model: Callable[..., Model],
    name: str | Path,
    loras: dict[str, tuple[str | Path, Path]],
    enabled: bool,
    device: Device,
) -> Model:
    """If `name` turns out to be an adapter, its base is opened, with that as the default."""
    enabled = enabled or bool(loras)
    try:
        model = open_model(name, device=device, lora=enabled)
    except IsAdapterError:
        from spurdog.store.adapters import base_of

        own, base = os.fspath(name), base_of(folder := find(name))
        try:
            model = replace(open_model(base, device=device, lora=True), name=own)
        except ModelError as error:
            advice = f"To use another base, serve that with --lora NAME={name}."
            raise type(error)(f"The base of {name} can't be opened. {error} {advice}") from error
        model.loras.load_default(name, folder)
    model.loras.is_enabled = enabled
    for each, (adapter, found) in loras.items():
        model.loras.load(each, adapter, found=found)
    return replace(model, weight_bytes=model.weight_bytes + model.loras.size)


def with_mtp(model: Model, device: Device) -> Model:
    """Makes the model's layer for multi-token prediction its draft, if its program has one."""
    if not (model.bundle and model.bundle.program.interface.hidden_words):
        return model
    layer, states = prepare_mtp(model.bundle), HiddenStates(model.bundle.program.interface)
    draft = replace(
        model,
        bundle=layer,
        weight_bytes=0,
        page_bytes=(sum(layer.program.interface.page_bytes) + states.page_bytes,),
        state_bytes=0,
        executor=partial(BundleExecutor, layer, device, hidden_states=states),
    )
    return replace(model, draft=draft, executor=partial(model.executor, hidden_states=states))


def with_draft(
    open_model: Callable[[Device], Model], draft: str | Path, target: str | None, device: Device
) -> Model:
    model = open_model(device)
    if model.task != "generate":
        raise ConfigError(f"{model.name} is an encoder, so it has no use for a draft model. Leave it out.")
    small = open_bundle(draft, None, target, None, device)
    if small.task != "generate":
        raise ConfigError(f"{small.name} is an encoder, so it can't draft. Use a model that generates.")
    shared = range(0, min(model.processor.vocab_size, small.processor.vocab_size), 37)
    same = sum(model.processor.token_bytes(token) == small.processor.token_bytes(token) for token in shared)
    # Members of a family may differ in a few control tokens.
    if same < 0.98 * len(range(0, model.processor.vocab_size, 37)):
        raise ConfigError(
            f"{small.name} can't draft for {model.name}: their tokenizers differ. Use one of its family."
        )
    return replace(
        model,
        draft=small,
        weight_bytes=model.weight_bytes + small.weight_bytes,
    )


def open_export(
    vmfb: str | Path,
    config: str | Path,
    tokenizer: str | Path,
    tokenizer_config: str | Path | None,
    parameters: str | Path | Sequence[str | Path],
    chunk_block_size: int | None,
    chat_template: str | Path | None,
    device: Device,
) -> Model:
    assert isinstance(device, Cpu)  # `from_vmfb` has refused any other.
    # What is quick to check comes before a compile, which can take minutes.
    check_count("chunk_block_size", chunk_block_size)
    source, export_config = _file("vmfb", vmfb), ExportConfig.read(_file("config", config))
    processor = _export_processor(
        _file("tokenizer", tokenizer), tokenizer_config, _template_file(chat_template)
    )
    paths = parameters if isinstance(parameters, list | tuple) else [parameters]
    files = [_file("parameters", path) for path in paths]
    weights = Parameters(files)

    export = prepare_export(source, export_config)
    module = Module(export, weights, device)
    traits = find_traits(module, export, device, weights.embedding_rows() or processor.vocab_size)
    if chunk_block_size and not traits.resumes:
        raise ConfigError(
            f"chunk_block_size is set, but {source} takes only whole prompts. Leave it out, or export the "
            "model with --has-prefill-position and without --prefill-final-logits."
        )
    return Model(
        name=os.fspath(vmfb),
        details=export_details(os.fspath(vmfb), [source, *files], weights.total_bytes, processor),
        processor=processor,
        kernels="sharktank",
        program_digest=checksum(export.vmfb),
        kv_cache_dtype="exported",
        weights="exported",
        weight_bytes=weights.total_bytes,
        max_context=export.most_pages * export_config.page_tokens,
        page_tokens=export_config.page_tokens,
        page_bytes=(export_config.page_elements * traits.cache_type.size,),
        sliding_windows=(None,),
        executor=lambda engine_config, groups, context, _: ExportExecutor(
            module, traits, chunk_block_size, device, engine_config, groups, context
        ),
        # Its kernels are far slower than a bundle's, and one call may have to take whole prompts.
        step_timeout=1200.0,
        device_block_count=export_config.device_block_count,
    )


def _export_processor(
    tokenizer: Path, tokenizer_config: str | Path | None, template: Path | None
) -> TextProcessor:
    if tokenizer_config is None:
        settings = tokenizer.with_name(f"{tokenizer.stem}_config.json")
    else:
        settings = _file("tokenizer_config", tokenizer_config)
    processor = TextProcessor(tokenizer.parent, tokenizer.name, settings, template)
    if not processor.eos_ids and not settings.exists():
        raise ModelError(
            f"There is no {settings} to name the eos_token, so no reply would end. Put it there, or give "
            "its path as tokenizer_config (--tokenizer_config_json)."
        )
    _drop_unknown_biases(processor, processor.vocab_size)
    return processor


def _drop_unknown_biases(processor: TextProcessor, vocab_size: int) -> None:
    """A checkpoint may suppress a padding id that is never sampled. A request that named it is refused."""
    biases = processor.sampling_defaults.get("logit_bias", {})
    for token in [token for token in biases if token >= vocab_size]:
        del biases[token]


def _template_file(value: str | Path | None) -> Path | None:
    return None if value is None else _file("chat_template", value)


def _file(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a path, not {type(value).__name__}.")
    path = Path(value).expanduser()
    try:
        path.open("rb").close()
    except OSError as error:
        raise ModelError(f"Can't read {path}, given as {name}: {error.strerror}. Check the path.") from None
    return path
