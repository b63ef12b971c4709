"""The models that `spurdog serve` is given: their names, and loading them on one device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import spurdog
from spurdog.cli.shortfin import launch_of
from spurdog.cli.suggestions import no_model_error
from spurdog.core.config import EngineConfig, check_amount

if TYPE_CHECKING:
    from spurdog.api.on_demand import OnDemandModels

_FOR_ONE_MODEL = {
    "draft": "draft",
    "chat-template": "chat_template",
    "lora": "loras",
    "mm-processor-kwargs": "mm_processor_kwargs",
}
_ON_DEMAND = ("on_demand", "on_demand_memory", "unload_after")


class ServedModels:
    """`models` holds each MODEL or NAME=MODEL, and `flags` is what `launch_of` takes."""

    def __init__(self, models: Sequence[str], flags: dict[str, Any]) -> None:
        self._models, adapters = _by_name(models), flags.get("lora", ())
        _by_name([*models, *adapters])
        flags = {**flags, "lora": None, "loras": _by_name(adapters) or None}
        self._on_demand, self._memory, self._unload_after = map(flags.pop, _ON_DEMAND)
        check_amount("--on-demand-memory", self._memory, "GiB")
        check_amount("--unload-after", self._unload_after, "seconds")
        if not self._on_demand and (self._memory or self._unload_after):
            raise click.UsageError("--on-demand-memory and --unload-after need --on-demand.")
        if self._on_demand and (flags["enable_lora"] or flags["vmfb"]):
            raise click.UsageError("--on-demand can't go with --allow-lora-updates or --vmfb. Leave one out.")
        for flag, argument in _FOR_ONE_MODEL.items():
            if (len(models) > 1 or self._on_demand) and flags[argument] is not None:
                others = "--on-demand serves several" if self._on_demand else f"there are {len(models)}"
                raise click.UsageError(
                    f"--{flag} is for one model, but {others}. Leave it out, or serve that model alone."
                )
        if not (models or self._on_demand or flags["vmfb"]):
            raise no_model_error(click.get_current_context(), "MODEL, --on-demand or --vmfb")
        self._launch = launch_of(next(iter(self._models.values()), "" if self._on_demand else None), flags)
        EngineConfig.from_arguments(self._launch.arguments)  # On demand, no model would check them yet.
        self.num_beams = self._launch.num_beams

    @contextmanager
    def load(self) -> Iterator[tuple[dict[str, "spurdog.LLM"], "OnDemandModels | None"]]:
        if len(self._models) < 2 and not self._on_demand:
            with self._launch.load() as llm:
                yield {next(iter(self._models), llm.name): llm}, None
            return
        from spurdog.api.on_demand import OnDemandModels

        arguments, on_demand = dict(self._launch.arguments), None
        device, threads = arguments.pop("device", "cpu"), arguments.pop("threads", None)
        with spurdog.SystemManager(device, threads=threads) as manager, ExitStack() as stack:
            if self._on_demand:
                memory = int(self._memory * 2**30) if self._memory else None
                on_demand = stack.enter_context(
                    closing(OnDemandModels(manager, arguments, memory, self._unload_after))
                )
            llms: dict[str, spurdog.LLM] = {}
            for name, model in self._models.items():
                # Those on demand get one share between them.
                manager._models_to_load = len(self._models) - len(llms) + bool(on_demand)
                try:
                    llms[name] = stack.enter_context(spurdog.LLM(model, manager=manager, **arguments))
                except spurdog.ConfigError as error:
                    raise spurdog.ConfigError(f"{name}: {error}") from None
            manager._models_to_load = 1
            yield llms, on_demand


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
