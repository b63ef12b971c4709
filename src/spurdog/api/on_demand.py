"""Loads cached models when they are asked for, and unloads idle ones to stay within memory."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from spurdog.api.catalog import Entry, list_entries
from spurdog.api.llm import LLM
from spurdog.core.errors import ClosedError, ModelError, SpurdogError
from spurdog.core.outputs import ModelDetails
from spurdog.runtime.manager import SystemManager

_FOR_EVER = 1e9
_LEAST_CACHE_SHARE = 0.1
"""A model waits for busy ones until there is room for its weights and this much more, for a KV cache."""

_log = logging.getLogger(__name__)


class Lease(NamedTuple):
    """Keeps a model loaded until it is released."""

    model: Future[LLM]
    release: Callable[[float | None], None]
    """Takes how many seconds the model should then stay for, or None for the default."""


@dataclass(eq=False)
class _Slot:
    entry: Entry
    future: Future[LLM] = field(default_factory=Future)
    llm: LLM | None = None
    size: int = 0
    users: int = 0
    last_used: float = 0.0
    expires_at: float | None = None
    timer: threading.Timer | None = None


class OnDemandModels:
    """Any thread may use it. One model loads at a time, and requests for the loaded ones never wait."""

    def __init__(
        self,
        manager: SystemManager,
        arguments: Mapping[str, Any],
        memory: int | None,
        unload_after: float | None,
    ) -> None:
        """`arguments` are `LLM`'s. `memory` is for all the manager's models. Its default is what is free."""
        self._manager, self._arguments, self._unload_after = manager, dict(arguments), unload_after
        self._weights = self._arguments.pop("weights", None)
        manager._memory_limit, manager._idle_models = memory or manager.device.memory, self
        self._changed, self._loading = threading.Condition(), threading.Lock()
        self._slots: dict[str, _Slot] = {}
        self._listed: dict[str, Entry] = {}
        self._closed = False

    def available(self) -> list[ModelDetails]:
        """It reads the cache's folder."""
        with self._changed:
            loaded = {name: slot.entry for name, slot in self._slots.items()}
        listed = self._listed = list_entries(self._weights) | loaded
        return [self._within_limits(entry.details) for entry in listed.values()]

    def loaded(self) -> list[tuple[LLM, float | None]]:
        """Each with the time at which it will be unloaded, if one is set."""
        with self._changed:
            return [(slot.llm, slot.expires_at) for slot in self._slots.values() if slot.llm]

    def lease(self, name: str) -> Lease:
        """The name is one that `available` gave. It doesn't wait."""
        with self._changed:
            slot = self._slots.get(name)
            entry = slot.entry if slot else self._listed.get(name)
            if self._closed or not entry:
                raise ClosedError(f"{name} is no longer served.")
            if not slot or (slot.llm and not _is_healthy(slot.llm)):
                failed, slot = slot, _Slot(entry)
                self._slots[name] = slot
                threading.Thread(
                    target=self._load, args=[slot, failed], name="spurdog-load", daemon=True
                ).start()
            slot.users += 1
            self._set_timer(slot, None)
        return Lease(slot.future, partial(self._release, slot))

    def close(self) -> None:
        """Shutting the manager down then closes the models."""
        with self._changed:
            self._closed = True
            for slot in self._slots.values():
                self._set_timer(slot, None)
            self._changed.notify_all()

    def idle_bytes(self) -> int:
        with self._changed:
            return sum(slot.size for slot in self._slots.values() if not slot.users)

    def unload_idle(self, size: int) -> None:
        """Frees that many bytes, from the models that were used least recently."""
        while size > 0 and (slot := self._unload_one()):
            size -= slot.size

    def _within_limits(self, details: ModelDetails) -> ModelDetails:
        context = min(details.max_context, self._arguments.get("max_context") or details.max_context)
        takes_images = details.takes_images and self._arguments.get("max_images") != 0
        return replace(details, max_context=context, takes_images=takes_images)

    def _release(self, slot: _Slot, keep_alive: float | None) -> None:
        with self._changed:
            slot.users, slot.last_used = slot.users - 1, time.monotonic()
            if not slot.users and slot.llm:
                self._set_timer(slot, self._unload_after if keep_alive is None else keep_alive)
            self._changed.notify_all()

    def _set_timer(self, slot: _Slot, seconds: float | None) -> None:
        if slot.timer:
            slot.timer.cancel()
        slot.timer = slot.expires_at = None
        if seconds is not None and seconds < _FOR_EVER and not self._closed:
            slot.expires_at = time.time() + seconds
            slot.timer = threading.Timer(seconds, self._expire, [slot])
            slot.timer.daemon = True
            slot.timer.start()

    def _expire(self, slot: _Slot) -> None:
        with self._loading:  # Or a model that is loading would count memory that isn't free yet.
            with self._changed:
                if slot.timer is not threading.current_thread():
                    return
                self._forget(slot)
            self._close(slot)

    def _forget(self, slot: _Slot) -> None:
        """The next request for its model loads it again."""
        self._set_timer(slot, None)
        if self._slots.get(slot.entry.details.name) is slot:
            del self._slots[slot.entry.details.name]

    def _close(self, slot: _Slot) -> None:
        if slot.llm:
            slot.llm.close()
            _log.info("Unloaded %s", slot.llm.name)

    def _unload_one(self, wanted_by: _Slot | None = None) -> _Slot | None:
        """For `wanted_by`, it takes even a busy model, once the requests that it has are done."""
        with self._changed:
            candidates = [each for each in self._slots.values() if each.llm and (wanted_by or not each.users)]
            if not (slot := min(candidates, key=lambda each: (each.users > 0, each.last_used), default=None)):
                return None
            self._forget(slot)
            self._changed.wait_for(lambda: not slot.users or self._closed)
            self._forget(slot)
        self._close(slot)
        return slot

    def _load(self, slot: _Slot, failed: _Slot | None) -> None:
        """`failed` is the one that it replaces."""
        with self._loading:
            if failed:
                self._close(failed)
            with self._changed:
                if not slot.users:  # Its clients left while another model loaded.
                    return self._forget(slot)
            try:
                llm = self._open(slot)
            except Exception as error:
                with self._changed:
                    self._forget(slot)
                return slot.future.set_exception(error)
            with self._changed:
                slot.llm, slot.size = llm, self._manager._memory_of(llm._engine)
                if not slot.users:
                    self._set_timer(slot, self._unload_after)
            _log.info("Loaded %s", llm.info)
            slot.future.set_result(llm)

    def _open(self, slot: _Slot) -> LLM:
        details, manager = self._within_limits(slot.entry.details), self._manager
        with self._changed:
            others = sum(each.size for each in self._slots.values())
        most = (manager._memory_limit or 0) - (manager._reserved_memory() - others)
        if details.weight_bytes > most:
            raise ModelError(
                f"Its weights take {details.weight_bytes / 1e6:,.0f} MB, but this server has only "
                f"{max(most, 0) / 1e6:,.0f} MB for them. Use a smaller model, or raise --on-demand-memory."
            )
        folder = slot.entry.current_folder()
        needed = details.weight_bytes * (1 + _LEAST_CACHE_SHARE)
        while manager._available_memory() < needed and self._unload_one(wanted_by=slot):
            pass
        arguments = dict(self._arguments)
        if "max_context" in arguments:
            arguments["max_context"] = details.max_context
        return LLM(folder, manager=manager, **arguments).named(details.name)


def _is_healthy(llm: LLM) -> bool:
    try:
        llm.check_health()
    except SpurdogError:
        return False
    return True
