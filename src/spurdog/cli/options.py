"""Flags that several commands share. Those of `model_options` are `LLM`'s arguments."""

import json
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, TypeVar

import click

from spurdog.core.config import EngineConfig

_Command = TypeVar("_Command", bound=Callable[..., Any])

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen."
)
port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="N",
    help="0 picks a free one.",
)
weights_option = click.option(
    "--weights", metavar="FORMAT", help="How the weights are stored.  [default: int8, or what a bundle has]"
)
device_option = click.option(
    "--device",
    metavar="NAME",
    help="cpu, vulkan, cuda, hip or metal; one GPU as in cuda:1; or auto, for any GPU.  [default: cpu]",
)
target_option = click.option(
    "--target",
    metavar="NAME",
    help="The CPU's kernel set, a GPU's architecture such as sm_90, or portable.  [default: the fastest]",
)


def _config_options() -> Iterator[Callable[[Any], Any]]:
    for field in fields(EngineConfig):
        flag, text = field.name.replace("_", "-"), field.metadata.get("help")
        if text and field.default is True:
            yield click.option(f"--no-{flag}", is_flag=True, help=text)
        elif text:
            spellings = filter(None, (f"--{flag}", field.metadata["alias"]))
            yield click.option(*spellings, type=int, metavar="N", help=text)


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON ({error}). Put it in single quotes.") from None


def llm_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """From the values of `model_options`."""
    arguments = dict(flags)
    arguments["prefix_caching"] = not arguments.pop("no_prefix_caching")
    return arguments


def model_options(command: _Command) -> _Command:
    options = [
        weights_option,
        device_option,
        target_option,
        *_config_options(),
        click.option(
            "--kv-cache-dtype",
            type=click.Choice(["auto", "int8"]),
            help="int8 halves the KV cache, at a small cost in accuracy.  [default: auto, 16 bits]",
        ),
        click.option(
            "--kv-cache-dir", metavar="FOLDER", help="Keeps the prefix cache there, across restarts."
        ),
        click.option("--kv-cache-dir-size", type=float, metavar="GIB", help="Its limit.  [default: 16]"),
        click.option(
            "--override-generation-config",
            metavar="JSON",
            callback=_json_object,
            help="""Sampling defaults, in place of the model's, as in '{"temperature": 0.2}'.""",
        ),
        click.option(
            "--chat-template", metavar="FILE", help="A Jinja chat template.  [default: the model's]"
        ),
        click.option(
            "--speculate",
            type=click.Choice(["on", "off"]),
            help="Speculative decoding. It changes no output.  [default: on, on a CPU]",
        ),
        click.option("--draft", metavar="MODEL", help="A smaller model to propose draft tokens."),
        click.option(
            "--max-images",
            type=int,
            metavar="N",
            help="In one request. 0 leaves the vision tower out.  [default: 100]",
        ),
        click.option(
            "--mm-processor-kwargs",
            metavar="JSON",
            callback=_json_object,
            help="""Changes how images are resized, as in '{"max_pixels": 1000000}'.""",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def mention_idle_gpu(device: str | None) -> None:
    """`device` is the flag's value. A user who chose the CPU needs no advice."""
    from spurdog.runtime.devices.vendors import installed_gpu

    if device is None and (found := installed_gpu()):
        say(f"This machine's {found.name} GPU is idle. To use it, add --device {found.driver}.")


def say(message: str) -> None:
    """Everything but a model's answer goes to stderr."""
    click.echo(message, err=True)
