"""A model, ready to generate, embed or rerank."""

import asyncio
import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from spurdog.api.images import ImageConfig
from spurdog.api.loading import start
from spurdog.api.loras import find_all
from spurdog.api.models import Model, open_bundle, open_export, with_draft, with_loras
from spurdog.api.pooling import PoolingRequests, checked_count, embeddings_of, ranking_of
from spurdog.api.progress import on_terminal, progress_bar
from spurdog.api.prompts import Messages, Prompt, Prompts, checked_ids
from spurdog.api.requests import Request, chat_ids, chat_request, prompt_request
from spurdog.api.results import results_of
from spurdog.api.text_stream import TextStream
from spurdog.core.config import EngineConfig
from spurdog.core.errors import ClosedError, ConfigError, RequestError
from spurdog.core.options import ChatOptions, Options, TemplateOptions
from spurdog.core.outputs import GenerationResult, ModelInfo, RankedDocument, Stats, Task
from spurdog.engine.loop import Engine
from spurdog.engine.output.handle import GenerationHandle
from spurdog.runtime.devices.base import Device
from spurdog.runtime.devices.discovery import CPU, parse_device
from spurdog.runtime.manager import SystemManager
from spurdog.runtime.worker import Worker
from spurdog.text.processor import TextProcessor

_USES = {
    "generate": "generate(), chat() or /v1/chat/completions",
    "embed": "embed() or /v1/embeddings",
    "rerank": "rerank() or /v1/rerank",
}


class LLM:
    """A model and the engine that serves it. Any thread or task may call it, and their requests are batched.

    Args:
        model: A Hugging Face Hub id, a checkpoint folder, a GGUF, a bundle folder or a PEFT adapter.
        weights: How the weights are stored. The default is int8, or whatever a bundle has.
        device: The IREE device. The default is "local-task", the CPU. GPUs are "vulkan", "cuda", "hip"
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

    def _start(
        self, open_model: Callable[[Device], Model], config: EngineConfig, manager: SystemManager | None
    ) -> None:
        started = start(open_model, config, manager)
        self._engine, self._processor, self._info = started.engine, started.processor, started.info
        self._own_manager, self._bundle, self._pooling = started.own_manager, started.bundle, started.pooling
        self._loras, self._images = started.loras, started.images
        self._default_lora: str | None = None
        weakref.finalize(self, _release_later, started.worker, self._engine, self._own_manager)

    # What the model is.

    @property
    def name(self) -> str:
        """`model`, as it was given."""
        return self._info.name

    @property
    def max_context(self) -> int:
        return self._info.max_context

    @property
    def has_chat_template(self) -> bool:
        return self._processor.has_chat_template

    @property
    def info(self) -> ModelInfo:
        """What start-up chose."""
        return self._info

    def named(self, name: str) -> Self:
        """The same model under another name. Closing either closes both."""
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A model's name must be some text, not {name!r}.")
        alias = copy.copy(self)
        alias._info = replace(self._info, name=name)
        vars(alias)["_original"] = self  # Keeps it alive, since its finalizer closes the engine.
        return alias

    def tokenize(self, text: str, *, add_special_tokens: bool = True, as_prompt: bool = False) -> list[int]:
        """With `as_prompt`, a text that is far longer than the context is refused, not encoded whole."""
        if not isinstance(text, str):
            raise RequestError(f"text must be a string, not {type(text).__name__}.", param="text")
        if as_prompt:
            self._processor.check_length(text, "prompt")
        return self._processor.encode(text, add_special_tokens)

    def tokenize_chat(self, messages: Messages, **options: Unpack[TemplateOptions]) -> list[int]:
        """The prompt that a chat call with these options would have."""
        return chat_ids(self._processor, self._images, messages, options)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._processor.decode(checked_ids(token_ids, self._processor.vocab_size, "token_ids"))

    def token_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which may be only part of a character."""
        [token_id] = checked_ids([token_id], self._processor.vocab_size, "token_id")
        return self._processor.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        """One token's text, with U+FFFD for a part of a character."""
        return self.token_bytes(token_id).decode(errors="replace")

    # LoRA adapters.

    @property
    def loras(self) -> tuple[str, ...]:
        """The names of those that are loaded."""
        return self._loras.names

    def load_lora(self, name: str, adapter: str | Path, *, replace: bool = False) -> None:
        """Adds a PEFT folder, a GGUF or a Hub id while requests run. With `replace`, `name` may be taken."""
        self._engine.check()
        self._loras.load(name, adapter, replace)

    def unload_lora(self, name: str) -> None:
        """Requests that have it already run to their end."""
        self._loras.unload(name)

    def with_lora(self, name: str) -> Self:
        """The same model, named for that adapter, which its requests use by default."""
        self._loras.get(name)
        alias = self.named(name)
        alias._default_lora = name
        return alias

    # Generating.

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> GenerationResult: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompts, **options: Unpack[Options]) -> list[GenerationResult]: ...
    def generate(
        self, prompt: Prompt | Prompts, **options: Unpack[Options]
    ) -> GenerationResult | list[GenerationResult]:
        """Continues text or token ids. A list of any length is batched, and its results come in order."""
        request = prompt_request(self._generator, prompt, options)
        with self._submit(request, bounded=not request.many) as handle:
            if request.many and on_terminal():
                with progress_bar(handle.num_sequences) as show:
                    for outputs in handle:
                        show(outputs)
            results = results_of(handle.read_all(), request)
        return results if request.many else results[0]

    @overload
    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> GenerationResult: ...  # type: ignore[overload-overlap]
    @overload
    async def agenerate(self, prompt: Prompts, **options: Unpack[Options]) -> list[GenerationResult]: ...
    async def agenerate(
        self, prompt: Prompt | Prompts, **options: Unpack[Options]
    ) -> GenerationResult | list[GenerationResult]:
        """`generate` for a coroutine. Cancelling the task ends the work."""
        request = await asyncio.to_thread(prompt_request, self._generator, prompt, options)
        with self._submit(request, bounded=not request.many) as handle:
            if request.many and on_terminal():
                with progress_bar(handle.num_sequences) as show:
                    async for outputs in handle:
                        show(outputs)
            results = results_of(await handle.aread_all(), request)
        return results if request.many else results[0]

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerationResult:
        """Answers a conversation. A string is one user message."""
        request = chat_request(self._generator, self._images, messages, options)
        with self._submit(request) as handle:
            return results_of(handle.read_all(), request)[0]

    async def achat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerationResult:
        """`chat` for a coroutine. Cancelling the task ends the work."""
        request = await asyncio.to_thread(chat_request, self._generator, self._images, messages, options)
        with self._submit(request) as handle:
            return results_of(await handle.aread_all(), request)[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> TextStream:
        """The continuation of one prompt, as text deltas."""
        _check_one_reply(options)
        request = prompt_request(self._generator, prompt, options)
        if request.many:
            raise RequestError("stream takes one prompt. For a list, use submit.", param="prompt")
        return TextStream(self._submit(request))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> TextStream:
        """The answer to a conversation, as text deltas."""
        _check_one_reply(options)
        if options.get("tools") and options.get("tool_choice") != "none":
            raise RequestError("A stream of text can't hold tool calls. Use submit_chat.", param="tools")
        return TextStream(self.submit_chat(messages, **options))

    def submit(self, prompt: Prompt | Prompts, **options: Unpack[Options]) -> GenerationHandle:
        """Encodes and checks a request in this thread, and queues it. A list is admitted all or none.

        Raises `RequestError`, `QueueFullError`, `ClosedError` or `EngineError` before any work is done.
        """
        return self._submit(prompt_request(self._generator, prompt, options))

    def submit_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerationHandle:
        """`submit` for a conversation."""
        return self._submit(chat_request(self._generator, self._images, messages, options))

    # Embedding and reranking.

    def embed(
        self,
        texts: Prompt | Prompts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """A vector for text or token ids, or a row for each of a list of any length.

        Args:
            prompt_name: Which of the checkpoint's prompts, such as "query", goes before each text.
            dimensions: Keeps only the first so many, before any normalization.
            truncate: Cuts a text that is longer than the context, in place of refusing it.
        """
        request = self._pooling_requests("embed").embed_request(texts, prompt_name, dimensions, truncate)
        with self._submit(request, bounded=not request.many) as handle:
            return embeddings_of(handle.read_all(), request)

    async def aembed(
        self,
        texts: Prompt | Prompts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """`embed` for a coroutine. Cancelling the task ends the work."""
        make = self._pooling_requests("embed").embed_request
        request = await asyncio.to_thread(make, texts, prompt_name, dimensions, truncate)
        with self._submit(request, bounded=not request.many) as handle:
            return embeddings_of(await handle.aread_all(), request)

    def submit_embed(
        self,
        texts: Prompt | Prompts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> GenerationHandle:
        """`submit` for `embed`. Each text has one output, with its `embedding`."""
        return self._submit(
            self._pooling_requests("embed").embed_request(texts, prompt_name, dimensions, truncate)
        )

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[RankedDocument]:
        """The documents, or the best `top_n`, best first. `truncate` cuts the longer of a pair first."""
        top_n = checked_count("top_n", top_n)
        request = self._pooling_requests("rerank").rerank_request(query, documents, truncate)
        with self._submit(request, bounded=False) as handle:
            return ranking_of(handle.read_all(), top_n)

    async def arerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[RankedDocument]:
        """`rerank` for a coroutine. Cancelling the task ends the work."""
        top_n = checked_count("top_n", top_n)
        make = self._pooling_requests("rerank").rerank_request
        request = await asyncio.to_thread(make, query, documents, truncate)
        with self._submit(request, bounded=False) as handle:
            return ranking_of(await handle.aread_all(), top_n)

    def submit_rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False
    ) -> GenerationHandle:
        """`submit` for `rerank`. Each document has one output, with its `score`."""
        return self._submit(self._pooling_requests("rerank").rerank_request(query, documents, truncate))

    @property
    def _generator(self) -> TextProcessor:
        self._check_task("generate")
        return self._processor

    def _pooling_requests(self, task: Task) -> PoolingRequests:
        self._check_task(task)
        assert self._pooling
        return self._pooling

    def _check_task(self, task: Task) -> None:
        if self._engine.closed:
            self._engine.check()  # Before the tokenizer is read again for nothing.
        also_reranks = self._pooling and self._pooling.pooling.scored_tokens
        if (own := self._info.task) != task and not (also_reranks and task == "rerank"):
            raise RequestError(
                f"{self.name} can {own}, but not {task}. Use {_USES[own]}, or another model.",
                param="model",
                code="wrong_task",
            )

    def _submit(self, request: Request, *, bounded: bool = True) -> GenerationHandle:
        lora = self._default_lora if request.lora is None else request.lora
        stream = self._engine.submit(
            request.prompts,
            request.params,
            request.output_format,
            param=request.param,
            bounded=bounded,
            adapter=self._loras.default if lora is None else self._loras.get(lora),
            images=request.images,
        )
        return GenerationHandle(stream, self)

    # Watching and closing.

    def stats(self) -> Stats:
        return self._engine.stats()

    def check_health(self) -> None:
        """Raises `EngineError` if the engine is dead or stuck, and `ClosedError` once it is closed."""
        self._engine.check()

    def close(self) -> None:
        """Fails the requests in flight with `ClosedError`, and frees the model. It is idempotent."""
        self._engine.close()
        self._engine.join()
        self._processor.release()
        if self._own_manager:
            self._own_manager.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._info}>"


def _check_one_reply(options: Mapping[str, object]) -> None:
    if options.get("n") not in (None, 1):
        raise RequestError("A stream of text is one reply. For n, use submit.", param="n")


def _release_later(worker: Worker, engine: Engine, own_manager: SystemManager | None) -> None:
    """Closes a model that nothing refers to. A finalizer may take no lock, so the worker does the closing."""
    with suppress(ClosedError):
        worker.call_soon(own_manager.shutdown if own_manager else engine.close)
