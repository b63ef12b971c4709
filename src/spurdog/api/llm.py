"""A model, ready to generate, embed or rerank."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from spurdog.api.embedding import Embedding
from spurdog.api.generating import Generating
from spurdog.api.images import ImageConfig
from spurdog.api.loras import find_all
from spurdog.api.models import open_bundle, open_export, with_draft, with_loras
from spurdog.api.updating import Updating
from spurdog.core.config import EngineConfig
from spurdog.core.errors import ConfigError
from spurdog.core.options import LogprobsMode
from spurdog.runtime.devices.discovery import CPU, parse_device
from spurdog.runtime.manager import SystemManager


class LLM(Generating, Embedding, Updating):
    """A model and the engine that serves it. Any thread or task may call it, and their requests are batched.

    Args:
        model: A Hugging Face Hub id, a checkpoint folder, a GGUF, a bundle folder or a PEFT adapter.
        weights: How the weights are stored. The default is int8, or whatever a bundle has.
        device: The default is "cpu". GPUs are "vulkan", "cuda", "hip"
            and "metal", with a number if there are several, as in "cuda:1". "auto" is a GPU if there is one.
        target: The CPU's kernel set, or "portable" for a GPU's portable kernels. The default is the fastest.
        threads: The CPU's threads.
        kv_cache_tokens: The size of the KV pool. The default holds a full context and 16 ordinary chats.
            With Triton's kernels it takes most of the GPU's free memory.
        max_context: A lower limit than the model's own on prompt plus reply.
        manager: Shares that manager's device and threads. Without it, the model has its own.
        max_queue: How many prompts may wait before more are refused. The default is 4,096.
        step_timeout: Seconds without a step after which the engine counts as stuck. The default is 120.
        device_block_count: The size of the KV pool in pages, in place of `kv_cache_tokens`.
        prefix_caching: Whether a prompt reuses the pages of earlier ones that start the same way.
        chat_template: A Jinja file to use in place of the model's own template.
        speculate: Whether to use speculative decoding when a step has time to spare. It changes no output.
            On a CPU the default is "on".
        draft: A smaller model with the same tokenizer, to propose draft tokens.
        max_num_batched_tokens: The tokens in a full step. By default a step is what takes about 0.1 s, up
            to 512 tokens, or 2,048 with Triton's kernels.
        max_num_seqs: The most sequences that run at once. The default is 128, or 256 with Triton's.
        kv_cache_dtype: "int8" halves the KV cache, at a small cost in accuracy. It needs the CPU. The
            default, "auto", has 16 bits.
        loras: LoRA adapters by name, each a PEFT folder, a GGUF or a Hub id. A request chooses one as `lora`.
        enable_lora: Lets `load_lora` be used even if there are no `loras`.
        max_images: The most images in a request. The default is 100, and 0 leaves the vision tower out.
        mm_processor_kwargs: Changes the image processor's settings, such as `{"max_pixels": 1_000_000}`.
        allowed_media_domains: The hosts from which an image's URL may be fetched. By default there are none.
        allowed_local_media_path: The folder in which an image's file:// URL may be opened.
        kv_cache_dir: A folder that keeps the prefix cache, so that it outlives this model.
        kv_cache_dir_size: The most that the folder may hold, in GiB. The default is 16.
        override_generation_config: Defaults for sampling options, which win over the model's own.
        include_eos: The default for that option, which keeps the token that ends a reply in its ids.
        logprobs_mode: The default for that option. "processed_logprobs" follow temperature and truncation.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        weights: str | None = None,
        device: str | None = None,
        target: str | None = None,
        threads: int | None = None,
        kv_cache_tokens: int | None = None,
        max_context: int | None = None,
        manager: SystemManager | None = None,
        max_queue: int | None = None,
        step_timeout: float | None = None,
        device_block_count: int | None = None,
        prefix_caching: bool = True,
        chat_template: str | Path | None = None,
        speculate: Literal["on", "off"] | None = None,
        draft: str | Path | None = None,
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int | None = None,
        kv_cache_dtype: Literal["auto", "int8"] | None = None,
        loras: Mapping[str, str | Path] | None = None,
        enable_lora: bool = False,
        max_images: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        allowed_media_domains: Sequence[str] | None = None,
        allowed_local_media_path: str | Path | None = None,
        kv_cache_dir: str | Path | None = None,
        kv_cache_dir_size: float | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        include_eos: bool = False,
        logprobs_mode: LogprobsMode | None = None,
    ) -> None:
        engine_config = EngineConfig.from_arguments(locals())
        if kv_cache_dtype not in (None, "auto", "int8"):
            raise ConfigError(f"kv_cache_dtype must be 'auto' or 'int8', not {kv_cache_dtype!r}.")
        if draft is not None and speculate == "off":
            raise ConfigError(
                "A draft model is only for speculation, which is off. Leave out one of the two."
            )
        if not isinstance(enable_lora, bool):
            raise ConfigError(f"enable_lora must be True or False, not {enable_lora!r}.")
        open_base = partial(
            open_bundle,
            weights=weights,
            target=target,
            chat_template=chat_template,
            kv_cache_dtype=kv_cache_dtype or "auto",
            images=ImageConfig.of(
                max_images, mm_processor_kwargs, allowed_media_domains, allowed_local_media_path
            ),
        )
        open_model = partial(
            with_loras, open_base, model, {} if loras is None else find_all(loras), enable_lora
        )
        self._start(
            open_model if draft is None else partial(with_draft, open_model, draft, target),
            engine_config,
            manager,
        )

    @classmethod
    def from_vmfb(
        cls,
        vmfb: str | Path,
        *,
        config: str | Path,
        tokenizer: str | Path,
        parameters: str | Path | Sequence[str | Path] = (),
        tokenizer_config: str | Path | None = None,
        chunk_block_size: int | None = None,
        device: str | None = None,
        threads: int | None = None,
        kv_cache_tokens: int | None = None,
        max_context: int | None = None,
        manager: SystemManager | None = None,
        max_queue: int | None = None,
        step_timeout: float | None = None,
        device_block_count: int | None = None,
        prefix_caching: bool = True,
        chat_template: str | Path | None = None,
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        include_eos: bool = False,
        logprobs_mode: LogprobsMode | None = None,
    ) -> Self:
        """Loads a sharktank export. The arguments from `device` on are `LLM`'s. It runs only on the CPU.

        Args:
            vmfb: The compiled export, or its `.mlir`, which is compiled for this machine and cached.
            config: The config.json that sharktank wrote.
            tokenizer: A tokenizer.json.
            parameters: The weights: one or more `.irpa`, `.gguf` or `.safetensors` files.
            tokenizer_config: Names the EOS token. The default is `<tokenizer's stem>_config.json`.
            chunk_block_size: The most pages of a prompt in one call, if the export can chunk prompts.
        """
        engine_config = EngineConfig.from_arguments(locals())
        if (manager._driver if manager else parse_device(device or CPU)[0]) != CPU:
            raise ConfigError(
                "A sharktank export runs only on the CPU. Leave the device out, or for a GPU serve the "
                "checkpoint itself."
            )
        llm = cls.__new__(cls)
        files = (vmfb, config, tokenizer, tokenizer_config, parameters)
        llm._start(partial(open_export, *files, chunk_block_size, chat_template), engine_config, manager)
        return llm
