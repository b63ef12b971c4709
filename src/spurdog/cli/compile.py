"""`spurdog compile`."""

from pathlib import Path

import click

from spurdog.cli.options import device_option, say, target_option, weights_option
from spurdog.cli.suggestions import ModelArgument
from spurdog.core.errors import ConfigError


@click.command("compile")
@click.argument("model", cls=ModelArgument)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to make.",
)
@weights_option
@device_option
@target_option
def compile_model(
    model: str, output: Path, weights: str | None, device: str | None, target: str | None
) -> None:
    """Compile MODEL to a bundle folder, which can be served offline."""
    from spurdog.compiler.targets import gpu_target, target_named
    from spurdog.runtime.devices.discovery import CPU, choose_gpu, open_driver, parse_device
    from spurdog.store.prepare import export

    driver, number = parse_device(device or CPU)
    if driver == CPU:
        chosen = None if target is None else target_named(target, to_run=False)
    else:
        found = None
        if driver in ("cuda", "hip") and target in (None, "portable"):  # No other program depends on the GPU.
            try:
                found = choose_gpu(driver, open_driver(driver), number).architecture
            except ConfigError as error:
                if driver == "hip":
                    raise ConfigError(
                        f"{error} To compile without it, give --target, such as gfx1100."
                    ) from error
                if target is None:
                    say("With no GPU here, the program will be portable. For a faster one, give --target.")
        chosen = gpu_target(driver, target, found)
    export(model, output, weights, chosen)
    say(f"Wrote the bundle to {output}")
