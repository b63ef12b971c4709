"""The served models: which one a request means, and keeping it loaded while the request runs."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import ClientDisconnect

from spurdog import LLM, ConfigError, ModelDetails, ModelError, RequestError
from spurdog.server.http.errors import APIError

Found = LLM | ModelDetails
"""A model that is loaded for good, or one to load on demand."""


class ModelLoader(Protocol):
    def available(self) -> Sequence[ModelDetails]:
        """It reads the disk."""

    def loaded(self) -> Sequence[tuple[LLM, float | None]]:
        """Each with the time at which it will be unloaded, if one is set."""

    def lease(self, name: str) -> tuple[Future[LLM], Callable[[float | None], None]]:
        """The model, and what releases it. That takes how long it should then stay loaded."""


@dataclass
class InUse:
    llm: LLM
    keep_loaded: float | None = None
    """In seconds after the request, if the request says."""


class ModelRegistry:
    def __init__(
        self,
        models: LLM | Sequence[LLM] | Mapping[str, LLM],
        default: str | None = None,
        loader: ModelLoader | None = None,
    ) -> None:
        self.llms = () if loader and not models else _named(models)
        """Those that are loaded for good."""
        self._default, self._loader = default, loader
        if taken := next(
            (llm.name for llm in self.llms if any(llm.name in each.loras for each in self.llms)), None
        ):
            raise ConfigError(f"A model and an adapter are both named {taken!r}. Rename one.")
        if default is not None and not (isinstance(default, str) and self._lookup(default)):
            raise ConfigError(f"The default model, {default!r}, is not served. {self._choices()}")

    def listed(self) -> list[tuple[ModelDetails, str | None]]:
        """Each model or adapter, with an adapter's base. It may read the disk."""
        own: list[tuple[ModelDetails, str | None]] = []
        for llm in self.llms:
            own.append((llm.details, None))
            for name in llm.loras:
                with suppress(RequestError):  # It has just been unloaded.
                    own.append((llm.with_lora(name).details, llm.name))
        names = {_plain(details.name) for details, _ in own}
        cached = []
        if self._loader:
            loaded = {llm.name: llm.details for llm, _ in self._loader.loaded()}
            cached = [loaded.get(each.name, each) for each in self._loader.available()]
        every = own + [(details, None) for details in cached if _plain(details.name) not in names]
        return sorted(every, key=lambda each: each[0].name != self._default)

    def loaded(self) -> list[tuple[LLM, float | None]]:
        return [*((llm, None) for llm in self.llms), *(self._loader.loaded() if self._loader else ())]

    def find(self, name: object, task: str = "generate") -> Found:
        """It may read the disk. A lone model has any name, unless a mistyped adapter could get the base."""
        if len(self.llms) == 1 and not (self._loader or self.llms[0].info.takes_loras):
            return self.llms[0]
        if name is not None and not isinstance(name, str):
            raise APIError(400, f"model must be a string, not {type(name).__name__}.", param="model")
        if name and (found := self._lookup(name)):
            return found
        if not name or self._default:
            return self._default_for(task)
        way_out = " To add one, run `spurdog pull MODEL` on the server." if self._loader else ""
        message = f"There is no model named {name[:200]!r}. {self._choices()}{way_out}"
        raise APIError(404, message, code="model_not_found", param="model")

    @asynccontextmanager
    async def using(self, found: Found, client_gone: "asyncio.Future[None]") -> AsyncIterator[InUse]:
        if isinstance(found, LLM):
            yield InUse(found)
            return
        assert self._loader
        (model, release), in_use = self._loader.lease(found.name), None
        try:
            in_use = InUse(await _wait_for(model, client_gone, found.name))
            yield in_use
        finally:
            release(in_use.keep_loaded if in_use else None)

    def _lookup(self, name: str) -> Found | None:
        for llm in self.llms:
            if llm.name == name:
                return llm
        for llm in self.llms:
            if name in llm.loras:
                return llm.with_lora(name)
        for llm, _ in self._loader.loaded() if self._loader else ():
            if llm.name == name:
                return llm.details
        names = {details.name: details for details, _ in self.listed()}
        # As in Ollama, a repository of GGUFs with no tag means its usual quantization, or its only one.
        tagged = [each for each in names if _plain(each).startswith(f"{_plain(name)}:")]
        matches = [each for each in names if each == name] or [
            each for each in names if _plain(each) in (_plain(name), f"{_plain(name)}:q4_k_m")
        ]
        chosen = next(iter(matches or (tagged if len(tagged) == 1 else [])), None)
        if chosen is None or not any(chosen in (llm.name, *llm.loras) for llm in self.llms):
            return names[chosen] if chosen else None
        return self._lookup(chosen)

    def _default_for(self, task: str) -> Found:
        """The default model if it does that task, and otherwise the only one that does."""
        default = self._lookup(self._default) if self._default else next(iter(self.llms), None)
        if default and details_of(default).task == task:
            return default
        able: list[Found] = [llm for llm in self.llms if llm.info.task == task]
        if able and task == "generate":
            return able[0]
        able = able or [each for each, base in self.listed() if each.task == task and not base]
        if len(able) == 1:
            return able[0]
        if default and not able:  # It says what it can do instead.
            return default
        names = ", ".join(each.name for each in able)
        message = (
            f"Say which model to use: {names}." if able else f"No model here can {task}. {self._choices()}"
        )
        raise APIError(400, message, code="model_not_found", param="model")

    def _choices(self) -> str:
        return f"This server has: {', '.join(details.name for details, _ in self.listed()) or 'none'}."


def details_of(found: Found) -> ModelDetails:
    return found.details if isinstance(found, LLM) else found


async def _wait_for(model: Future[LLM], client_gone: "asyncio.Future[None]", name: str) -> LLM:
    if not model.done():
        # Others may be waiting too, so this one's end must not cancel the load.
        loaded: asyncio.Future[Any] = asyncio.wrap_future(model)
        loaded.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([loaded, client_gone], return_when=asyncio.FIRST_COMPLETED)
    if not model.done():
        raise ClientDisconnect
    try:
        return model.result()
    except (ConfigError, ModelError) as error:
        raise APIError(500, f"{name} can't be loaded. {error}", code="model_not_loaded") from None


def _plain(name: str) -> str:
    """Ollama's clients ignore case, and write hf.co/owner/name and name:latest."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/|:latest$", "", name.casefold())


def _named(models: LLM | Sequence[LLM] | Mapping[str, LLM]) -> tuple[LLM, ...]:
    given = models.values() if isinstance(models, Mapping) else models
    llms = tuple(given) if isinstance(given, Iterable) else (given,)
    if not llms or not all(isinstance(llm, LLM) for llm in llms):
        raise ConfigError(f"Give an LLM, a list of them, or a dict of them by name, not {models!r}.")
    if isinstance(models, Mapping):
        return tuple(llm.named(name) for name, llm in models.items())
    if len({llm.name for llm in llms}) < len(llms):
        raise ConfigError("Two models have the same name. Give a dict, with a name for each.")
    return llms
