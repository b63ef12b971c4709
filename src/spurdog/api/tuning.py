"""Measures which tiles are fastest for a model on this GPU, and keeps those that change no bit."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from spurdog.compiler.backends.triton_gpu.backend import TritonBackend
from spurdog.compiler.backends.triton_gpu.candidates import is_worth_trying
from spurdog.compiler.backends.triton_gpu.tiles import BUCKETS, Table, Tile
from spurdog.compiler.forward import forward
from spurdog.compiler.targets import faster_kernels, target_for, triton_target
from spurdog.core.bundle import Bundle
from spurdog.core.config import TensorCoreConfig
from spurdog.core.errors import ConfigError
from spurdog.core.step import KvCacheGroup
from spurdog.runtime.devices.base import Device
from spurdog.runtime.manager import SystemManager
from spurdog.runtime.recorded import trial_steps
from spurdog.runtime.recorded.executor import RecordedExecutor, workspace_bytes
from spurdog.runtime.recorded.trial_steps import TrialSteps
from spurdog.store.prepare import prepare
from spurdog.store.programs import program_for
from spurdog.store.tuned import save_tiles

_LEAST_GAIN = 0.003
"""Of a whole step's time. A smaller gain may be noise."""
_POOL_SHARE = 0.5


class Tuned(NamedTuple):
    """The result for steps of one size."""

    rows: int
    default_seconds: float
    seconds: float
    tried: int
    discarded: int
    """Tiles that changed a bit, or didn't fit the card."""


def tune(model: str | Path, weights: str | None, device_name: str) -> Iterator[Tuned]:
    """The tiles are saved once the last result has been taken."""
    with SystemManager(device_name) as manager:
        device = manager.device
        target = target_for(device.name, None, device.architecture, device.description)
        if not (target and target.tiles):
            advice = target and faster_kernels(device.name, device.architecture, device.description)
            raise ConfigError(
                f"Only the kernels for NVIDIA's and AMD's GPUs have tiles to tune. "
                f"{advice or 'Use the device cuda or hip, on a machine that has one.'}"
            )
        bundle = prepare(model, weights, target, memory=device.free_memory)
        backend = TritonBackend(target.tiles, bundle.model)
        forward(backend)
        kernels = backend.program.tunable
        trials = {name: kernel.candidates() for name, kernel in kernels.items()}
        with_trials = triton_target(device.name, replace(target.tiles, trials=trials))
        program, vmfb = program_for(bundle.model, with_trials, bundle.text)
        table = {name: list(kernel.default) for name, kernel in kernels.items()}
        with closing(_executor(replace(bundle, program=program, vmfb=vmfb), device)) as executor:
            steps = TrialSteps(executor)
            for bucket in range(len(BUCKETS)):
                yield _tune_bucket(steps, executor.tiles, trials, table, bucket)
        save_tiles(bundle.model, target, table)
        program_for(bundle.model, target, bundle.text)  # So that the next start needn't compile.


def _executor(bundle: Bundle, device: Device) -> RecordedExecutor:
    config, program = TensorCoreConfig(), bundle.program.interface
    context = min(bundle.model.spec.max_context, 2 * trial_steps.DEPTH)
    spare = device.free_memory - bundle.weights.stat().st_size - workspace_bytes(bundle, config, context)
    least, most = (
        trial_steps.pages_needed(prompts, config, context, program.page_tokens)
        for prompts in (0, config.seqs_per_step)
    )
    pages = max(least, min(most, int(_POOL_SHARE * spare) // sum(program.page_bytes)))
    groups = [KvCacheGroup(pages)] * len(program.page_bytes)
    return RecordedExecutor(bundle, device, config, groups, context, trial_steps.STATE_SLOTS)


def _tune_bucket(
    steps: TrialSteps, chosen: dict[str, int], trials: Table, table: dict[str, list[Tile]], bucket: int
) -> Tuned:
    """One kernel at a time, with the best tiles so far for the others."""
    rows, tried, discarded = BUCKETS[bucket], 0, 0
    chosen.update(dict.fromkeys(chosen, 0))
    expected = steps.bits(rows)
    for name, tiles in trials.items():
        best, times = 0, {}
        for number, tile in enumerate(tiles, 1):
            if is_worth_trying(tile, rows):
                chosen[name], tried = number, tried + 1
                if steps.bits(rows) == expected:
                    times[number] = steps.seconds(rows)
                else:
                    discarded += 1
        if times:  # The winner is timed again beside the default, since the clock drifts as the card warms.
            winner, again = min(times, key=times.__getitem__), []
            for number in (0, winner) * 2:
                chosen[name] = number
                again.append(steps.seconds(rows))
            if min(again[1::2]) < min(again[::2]) * (1 - _LEAST_GAIN):
                best, table[name][bucket] = winner, tiles[winner - 1]
        chosen[name] = best
    seconds = steps.seconds(rows)
    chosen.update(dict.fromkeys(chosen, 0))
    return Tuned(rows, steps.seconds(rows), seconds, tried, discarded)
