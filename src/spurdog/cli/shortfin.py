"""Shortfin's flags on `spurdog serve`. Each is honoured, or accepted with a note if it can't matter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

import spurdog
from spurdog.cli.options import say
from spurdog.core.errors import ConfigError
from spurdog.core.files import read_object

_Command = TypeVar("_Command", bound=Callable[..., Any])

_LISTS = ("--parameters", "--device_ids")
_SHARING = ("none", "trie")
_OWN_MEMORY = "spurdog manages a device's memory itself"
_WITHOUT_EFFECT = {
    "device_ids": "the CPU is one device",
    "program_isolation": "one thread makes every call",
    "use_native_impls": "there is one sampler",
    "amdgpu_async_allocations": _OWN_MEMORY,
    "amdgpu_async_caching": _OWN_MEMORY,
    "amdgpu_allow_device_reuse": _OWN_MEMORY,
    "amdgpu_allocators": _OWN_MEMORY,
}
_NOT_FOR_EXPORTS = {
    "loras",
    "enable_lora",
    "max_images",
    "mm_processor_kwargs",
    "allowed_media_domains",
    "allowed_local_media_path",
}
_EXPORT_FILES = {
    "model_config": "config",
    "tokenizer_json": "tokenizer",
    "tokenizer_config_json": "tokenizer_config",
    "parameters": "parameters",
}


class ListsCommand(click.Command):
    """Takes `--parameters a b`, as argparse does. click alone wants the flag before each value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_spread(args)))


def _spread(arguments: list[str]) -> Iterator[str]:
    flag = None
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument in _LISTS else None
        elif flag:
            yield flag
        if argument != flag:
            yield argument


def shortfin_options(command: _Command) -> _Command:
    file = partial(click.option, metavar="FILE")
    accepted = partial(click.option, hidden=True)
    options = [
        file("--vmfb", help="A sharktank export, compiled or as .mlir, to serve in place of MODEL."),
        file("--model_config", help="The export's config.json."),
        file("--tokenizer_json", help="The export's tokenizer."),
        file("--tokenizer_config_json", help="Names its EOS.  [default: <tokenizer's stem>_config.json]"),
        click.option("--parameters", multiple=True, metavar="FILE...", help="The export's weights."),
        click.option(
            "--chunk_block_size", type=int, metavar="N", help="The most pages of a prompt in a call to it."
        ),
        click.option(
            "--prefix_sharing_algorithm",
            type=click.Choice(_SHARING),
            help="Whether prompts reuse cached pages.  [default: trie]",
        ),
        click.option(
            "--num_beams", type=click.IntRange(1), metavar="N", help="The default for /generate's beams."
        ),
        file("--server_config", help="Shortfin's file of settings. Flags win over it."),
        accepted("--device_ids", multiple=True),
        accepted("--program_isolation", "--isolation", type=click.Choice(["none", "per_fiber", "per_call"])),
        accepted("--use_native_impls", is_flag=True),
        accepted("--amdgpu_async_allocations", is_flag=True),
        accepted("--amdgpu_async_caching", is_flag=True),
        accepted("--amdgpu_allow_device_reuse", is_flag=True),
        accepted("--amdgpu_allocators"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True, slots=True)
class Launch:
    load: Callable[[], "spurdog.LLM"]
    num_beams: int | None
    arguments: dict[str, Any]


def launch_of(model: str | None, flags: dict[str, Any]) -> Launch:
    """`flags` holds those of `shortfin_options`, and `LLM`'s arguments."""
    given = {name: value for name, value in flags.items() if value not in (None, ()) and value is not False}
    if path := given.pop("server_config", None):
        given = _server_config(Path(path)) | given
    if given.get("device", "cpu") not in ("cpu", "local-task") and (ids := given.pop("device_ids", None)):
        if not isinstance(ids, list | tuple) or len(ids) > 1 or ":" in given["device"]:
            raise click.UsageError("A model runs on one GPU. Give one number, in --device_ids or --device.")
        given["device"] += f":{ids[0]}"
    for name, reason in _WITHOUT_EFFECT.items():
        if given.pop(name, None):
            say(f"Note: {name} has no effect, since {reason}.")
    is_off, sharing = given.pop("no_prefix_caching", False), given.pop("prefix_sharing_algorithm", None)
    if is_off and flags.get("prefix_sharing_algorithm") == "trie":
        raise click.UsageError("--no-prefix-caching contradicts --prefix_sharing_algorithm trie. Give one.")
    given["prefix_caching"] = not is_off and sharing != "none"
    num_beams, vmfb = given.pop("num_beams", None), given.pop("vmfb", None)
    if (model is None) == (vmfb is None):
        raise click.UsageError("Give either MODEL or --vmfb.")

    if model is not None:
        if stray := [name for name in _EXPORT_FILES if name in given]:
            raise click.UsageError(f"--{stray[0]} goes with --vmfb. MODEL has its own, so leave it out.")
        if given.pop("chunk_block_size", None) is not None:
            say("Note: chunk_block_size has no effect, since MODEL's prompts are chunked to fit a step.")
        return Launch(lambda: spurdog.LLM(model, **given), num_beams, given)

    if missing := [f"--{name}" for name in ("model_config", "tokenizer_json") if name not in given]:
        raise click.UsageError(f"--vmfb also needs {' and '.join(missing)}.")
    if "weights" in given:
        raise click.UsageError("--weights goes with MODEL. An export's are given with --parameters.")
    if "target" in given:
        raise click.UsageError("--target goes with MODEL. An export has its own kernels, so leave it out.")
    if given.pop("kv_cache_dtype", "auto") != "auto":
        raise click.UsageError("--kv-cache-dtype goes with MODEL. An export's cache has its own type.")
    if "kv_cache_dir" in given or "kv_cache_dir_size" in given:
        raise click.UsageError("--kv-cache-dir goes with MODEL. An export's pages can't be reused exactly.")
    if "draft" in given or given.pop("speculate", None) == "on":
        raise click.UsageError("Speculation goes with MODEL. An export's kernels can't make it exact.")
    if given.keys() & _NOT_FOR_EXPORTS:
        raise click.UsageError("LoRA adapters and images go with MODEL. An export's kernels take neither.")
    arguments = {_EXPORT_FILES.get(name, name): value for name, value in given.items()}
    return Launch(lambda: spurdog.LLM.from_vmfb(vmfb, **arguments), num_beams, arguments)


def _server_config(path: Path) -> dict[str, Any]:
    """Its settings, by the names of their flags."""
    settings = {name: value for name, value in read_object(path).items() if value is not None}
    decoding = settings.pop("decode_config", {})
    if not isinstance(decoding, dict):
        raise ConfigError(f"decode_config in {path} must be an object, not {decoding!r}.")
    known = [*_WITHOUT_EFFECT, "prefix_sharing_algorithm", "chunk_block_size"]
    if unknown := sorted(settings.keys() - known):
        raise ConfigError(f"{path} has {unknown[0]}, which is not one of Shortfin's settings. Remove it.")
    if (sharing := settings.get("prefix_sharing_algorithm", "trie")) not in _SHARING:
        raise ConfigError(f"prefix_sharing_algorithm in {path} must be 'none' or 'trie', not {sharing!r}.")
    for name, value in decoding.items():
        if name == "num_beams":
            settings[name] = value
        elif name in ("eos_token_id", "logits_normalization"):
            say(f"Note: decode_config.{name} has no effect, since the model's own files give it.")
        elif value not in (None, {"max_completion_tokens": 50, "temperature": 1}.get(name)):
            raise ConfigError(
                f"{path} sets decode_config.{name}, for which the server has no default to change. "
                "Remove it, and send it in each request's sampling_params."
            )
    return settings
