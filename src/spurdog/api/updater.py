"""Takes new weights from their source to the executors."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from spurdog.core.bundle import Bundle
from spurdog.core.errors import ModelError
from spurdog.core.files import read_optional_object
from spurdog.core.step import WeightHolder
from spurdog.engine.loop import Engine
from spurdog.runtime.archive_memory import ArchiveMemory


class WeightUpdater:
    """A model and its aliases share one. Updates take turns."""

    def __init__(
        self, engine: Engine, bundle: Bundle, executors: Sequence[WeightHolder], tower: WeightHolder | None
    ) -> None:
        self.updated_at: float | None = None
        self._engine, self._bundle, self._executors, self._tower = engine, bundle, executors, tower
        self._config, self._lock = read_optional_object(bundle.text / "config.json"), threading.Lock()
        self._memory = ArchiveMemory()

    def update(self, weights: Any, abort: bool) -> None:
        from spurdog.store.updates import pack_update

        with self._lock, ExitStack() as stack:
            try:
                text, vision = pack_update(self._bundle, self._config, weights, self._memory.allocate)
            except OSError as error:
                where = error.filename or "the weights"
                raise ModelError(f"Can't read {where}: {error.strerror or error}.") from error
            self._engine.check()
            swaps = [stack.enter_context(each.staged_weights(text.archive)) for each in self._executors]
            fingerprint = replace(self._engine.fingerprint, weights=text.digest)
            if vision and self._tower:
                swaps.append(stack.enter_context(self._tower.staged_weights(vision.archive)))
                fingerprint = replace(fingerprint, vision_weights=vision.digest)

            def record() -> None:
                self._bundle, self.updated_at = replace(self._bundle, updated=text.archive), time.time()

            stack.callback(self._engine.release, self)
            self._engine.hold(self, abort=abort)
            old = self._bundle.updated
            self._engine.swap_weights([*swaps, record], fingerprint)
            if old is not None:
                self._memory.recycle(old)

    def close(self) -> None:
        self._bundle = replace(self._bundle, updated=None)
        self._memory.clear()
