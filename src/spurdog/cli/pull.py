"""`spurdog pull`."""

import re
from pathlib import Path

import click

from spurdog.cli.options import device_option, say, target_option, weights_option
from spurdog.cli.suggestions import ModelArgument


@click.command()
@click.argument("models", cls=ModelArgument, nargs=-1, required=True, metavar="MODEL...")
@weights_option
@device_option
@target_option
def pull(models: tuple[str, ...], weights: str | None, device: str | None, target: str | None) -> None:
    """Download or update each MODEL, and pack and compile it, so that it starts at once and offline."""
    from spurdog.api.images import ImageConfig
    from spurdog.api.models import open_bundle, with_mtp
    from spurdog.runtime.manager import SystemManager
    from spurdog.store.inventory import hub_id

    with SystemManager(device or "cpu") as manager:
        for model in models:
            # A plain id would stay at the commit that was first downloaded.
            is_plain_id = not Path(model).exists() and re.fullmatch(
                r"\w[\w.-]*(/[\w.-]+(:[\w.-]+)?)?", hub_id(model)
            )
            name = (
                f"{hub_id(model)}@main" if is_plain_id and not re.search(r"^[^:]*\.gguf$", model) else model
            )
            images = ImageConfig.of(None, None, None, None)
            opened = with_mtp(
                open_bundle(name, weights, target, None, manager.device, images=images), manager.device
            )
            say(f"{model} is ready: {opened.weights} weights, {opened.details.weight_bytes / 1e6:,.0f} MB")
