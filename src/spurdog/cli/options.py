"""Flags that several commands share. Each of `model_options` is the `LLM` argument of the same name."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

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
    help="cpu, vulkan, cuda, hip or metal, or one GPU as in cuda:1.  [default: cpu]",
)
target_option = click.option(
    "--target",
    metavar="NAME",
    help="The CPU's kernel set, or hip's architecture.  [default: the best for this machine]",
)


def model_options(command: _Command) -> _Command:
    options = [
        weights_option,
        device_option,
        target_option,
        click.option("--threads", type=int, metavar="N", help="The CPU's threads.  [default: one a core]"),
        click.option(
            "--kv-cache-tokens",
            type=int,
            metavar="N",
            help="The KV cache's size.  [default: a full context and 16 chats, where memory allows]",
        ),
        click.option(
            "--device-block-count",
            "--device_block_count",
            type=int,
            metavar="N",
            help="The KV cache's size in pages, in place of --kv-cache-tokens.",
        ),
        click.option(
            "--max-context",
            type=int,
            metavar="N",
            help="The most tokens of prompt plus reply.  [default: the model's]",
        ),
        click.option(
            "--chat-template", metavar="FILE", help="A Jinja chat template.  [default: the model's]"
        ),
        click.option(
            "--speculate",
            type=click.Choice(["on", "off"]),
            help="Checks guessed tokens in spare time. It changes no output.  [default: on, on a CPU]",
        ),
        click.option("--draft", metavar="MODEL", help="A smaller model to guess with."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def say(message: str) -> None:
    """Everything but a model's answer goes to stderr."""
    click.echo(message, err=True)
