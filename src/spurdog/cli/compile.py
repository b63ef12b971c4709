"""`spurdog compile`."""

from pathlib import Path

import click

from spurdog.cli.options import say, weights_option


@click.command("compile")
@click.argument("model")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to make.",
)
@weights_option
def compile_model(model: str, output: Path, weights: str | None) -> None:
    """Compile MODEL to a bundle folder, which can be served offline."""
    from spurdog.compiler.store import export

    export(model, output, weights)
    say(f"Wrote the bundle to {output}")
