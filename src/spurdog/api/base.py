"""What every loaded model has: its description, tokenizer, adapters and engine."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, Unpack

from spurdog.api.loading import start
from spurdog.api.models import Model
from spurdog.api.prompts import Messages, checked_ids
from spurdog.api.requests import Request, chat_ids
from spurdog.core.config import EngineConfig
from spurdog.core.errors import ClosedError, ConfigError, RequestError
from spurdog.core.fingerprint import Fingerprint, with_adapter
from spurdog.core.lora import Adapter
from spurdog.core.options import TemplateOptions
from spurdog.core.outputs import ModelDetails, ModelInfo, Stats, Task
from spurdog.engine.loop import Engine
from spurdog.engine.output.handle import GenerationHandle
from spurdog.runtime.devices.base import Device
from spurdog.runtime.manager import SystemManager
from spurdog.runtime.worker import Worker

_USES = {
    "generate": "generate(), chat() or /v1/chat/completions",
    "embed": "embed() or /v1/embeddings",
    "rerank": "rerank() or /v1/rerank",
}


class LoadedModel:
    def _start(
        self, open_model: Callable[[Device], Model], config: EngineConfig, manager: SystemManager | None
    ) -> None:
        started = start(open_model, config, manager)
        self._engine, self._processor, self._info = started.engine, started.processor, started.info
        self._own_manager, self._bundle, self._pooling = started.own_manager, started.bundle, started.pooling
        self._loras, self._images, self._details = started.loras, started.images, started.details
        self._updater = started.updater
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

    @property
    def details(self) -> ModelDetails:
        fingerprint, modified = self.fingerprint, self._updater and self._updater.updated_at
        return replace(
            self._details,
            name=self.name,
            digest=fingerprint.weights,
            modified=modified or self._details.modified,
            fingerprint=fingerprint,
        )

    @property
    def fingerprint(self) -> Fingerprint:
        """All that decides the bits of a request that is submitted now."""
        return with_adapter(self._engine.fingerprint, self._adapter(None))

    @property
    def tokenizer_info(self) -> Mapping[str, str | None]:
        """The special tokens, by names such as `eos_token`, and the `chat_template`."""
        return MappingProxyType(self._processor.info)

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The options whose defaults come from the model or from `override_generation_config`."""
        return MappingProxyType(self._processor.sampling_defaults)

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

    def _adapter(self, lora: object) -> Adapter | None:
        lora = self._default_lora if lora is None else lora
        return self._loras.default if lora is None else self._loras.get(lora)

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
        stream = self._engine.submit(
            request.prompts,
            request.params,
            request.output_format,
            param=request.param,
            bounded=bounded,
            is_list=request.many and request.param == "prompt",
            adapter=self._adapter(request.lora),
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
        if self._updater:
            self._updater.close()
        if self._own_manager:
            self._own_manager.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._info}>"


def _release_later(worker: Worker, engine: Engine, own_manager: SystemManager | None) -> None:
    """Closes a model that nothing refers to. A finalizer may take no lock, so the worker does the closing."""
    with suppress(ClosedError):
        worker.call_soon(own_manager.shutdown if own_manager else engine.close)
