"""The models that `spurdog serve` is given: their names, and loading them on one device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

import spurdog
from spurdog.cli.shortfin import launch_of

_FOR_ONE_MODEL = ("draft", "chat_template", "lora", "mm_processor_kwargs")


class ServedModels:
    """`models` holds each MODEL or NAME=MODEL, and `flags` is what `launch_of` takes."""

    def __init__(self, models: Sequence[str], flags: dict[str, Any]) -> None:
        self._models, adapters = _by_name(models), flags.get("lora", ())
        _by_name([*models, *adapters])
        for flag in _FOR_ONE_MODEL:
            if len(models) > 1 and flags.get(flag) not in (None, ()):
                raise click.UsageError(
                    f"--{flag.replace('_', '-')} is for one model, but there are {len(models)}. "
                    "Leave it out, or serve that model alone."
                )
        flags = {**flags, "lora": None, "loras": _by_name(adapters) or None}
        self._launch = launch_of(next(iter(self._models.values()), None), flags)
        self.num_beams = self._launch.num_beams

    @contextmanager
    def load(self) -> Iterator[dict[str, "spurdog.LLM"]]:
        if len(self._models) < 2:
            with self._launch.load() as llm:
                yield {next(iter(self._models), llm.name): llm}
            return
        arguments = dict(self._launch.arguments)
        device, threads = arguments.pop("device", "cpu"), arguments.pop("threads", None)
        with spurdog.SystemManager(device, threads=threads) as manager, ExitStack() as stack:
            llms: dict[str, spurdog.LLM] = {}
            for name, model in self._models.items():
                manager._models_to_load = len(self._models) - len(llms)
                try:
                    llms[name] = stack.enter_context(spurdog.LLM(model, manager=manager, **arguments))
                except spurdog.ConfigError as error:
                    raise spurdog.ConfigError(f"{name}: {error}") from None
            yield llms


def _by_name(arguments: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, model in map(_split_name, arguments):
        if name in found:
            raise click.UsageError(f"Two models are named {name!r}. Rename one, as in NAME={model}.")
        found[name] = model
    return found


def _split_name(argument: str) -> tuple[str, str]:
    if "=" not in argument or Path(argument).exists():
        return argument, argument
    name, model = argument.split("=", 1)
    if not (name and model):
        raise click.UsageError(f"{argument!r} lacks a side. Write NAME=MODEL, or just MODEL.")
    # Not every shell expands a ~ after a =.
    return name, str(Path(model).expanduser()) if model.startswith("~/") else model
