"""`spurdog compile`."""

import os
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
    help="The folder to make. For an export, it may be a .vmfb.",
)
@weights_option
@device_option
@target_option
@click.option("--enable-lora", is_flag=True, help="Adds the program that takes LoRA adapters.")
@click.option(
    "--kv-cache-dtype", type=click.Choice(["auto", "int8"]), help="Adds the program for that KV cache."
)
def compile_model(
    model: str,
    output: Path,
    weights: str | None,
    device: str | None,
    target: str | None,
    enable_lora: bool,
    kv_cache_dtype: str | None,
) -> None:
    """Compile MODEL to a bundle folder, or a sharktank .mlir to a VMFB. Serving those needs no compiler."""
    from spurdog.compiler.targets import gpu_target, target_named
    from spurdog.core.bundle import PROGRAM
    from spurdog.runtime.devices.discovery import CPU, choose_gpu, open_driver, parse_device
    from spurdog.store.exports import compile_export, is_mlir
    from spurdog.store.prepare import export

    driver, number = parse_device(device or CPU)
    source = Path(os.path.expanduser(model))  # noqa: PTH111  (leaves an unknown "~name" alone)
    is_export = is_mlir(source)
    if is_export and (driver != CPU or weights or enable_lora or kv_cache_dtype == "int8"):
        raise click.UsageError(
            "An export has its own weights and cache, and runs on the CPU. Give only -o and --target."
        )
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
    if is_export:
        vmfb = output if output.suffix == ".vmfb" else output / PROGRAM
        compile_export(source, vmfb, chosen)
        say(f"Wrote {vmfb}. Serve it with --vmfb, --model_config, --tokenizer_json and --parameters.")
    else:
        export(model, output, weights, chosen, kv_cache_dtype=kv_cache_dtype or "auto", lora=enable_lora)
        say(f"Wrote the bundle to {output}")
