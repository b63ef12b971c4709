"""`LLM`'s methods that a trainer uses: replacing the weights, pausing, and emptying the prefix cache."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from spurdog.api.base import LoadedModel
from spurdog.core.errors import ConfigError

_PAUSE = "pause"


class Updating(LoadedModel):
    def update_weights(
        self,
        weights: str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        abort: bool = False,
    ) -> None:
        """Replaces the weights. Afterwards the bits are those that loading the new ones would give.

        Earlier requests end on the old weights, and later ones wait for the new. If it raises, the old ones
        go on serving.

        Args:
            weights: A checkpoint or bundle folder, or numpy or DLPack arrays by a checkpoint's names, such
                as `model.named_parameters()`. A tensor that isn't among the arrays keeps its values.
            abort: Stops the earlier requests, in place of waiting for them.
        """
        _check_abort(abort)
        self._engine.check()
        if not self._updater:
            raise ConfigError("A sharktank export's weights can't be updated. Serve the checkpoint itself.")
        self._updater.update(weights, abort)

    def pause(self, *, abort: bool = False) -> None:
        """Keeps new requests queued until `resume`. It waits for the others, or stops them."""
        _check_abort(abort)
        self._engine.hold(_PAUSE, abort=abort)

    def resume(self) -> None:
        self._engine.release(_PAUSE)

    @property
    def is_paused(self) -> bool:
        return self._engine.is_held_by(_PAUSE)

    def reset_prefix_cache(self) -> None:
        """Forgets what earlier prompts left in memory. No result depends on it, and an update does it too."""
        self._engine.reset_prefix_cache()


def _check_abort(abort: object) -> None:
    if not isinstance(abort, bool):
        raise ConfigError(f"abort must be True or False, not {abort!r}.")
