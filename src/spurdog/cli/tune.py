"""`spurdog tune`."""

import click

from spurdog.cli.options import say, weights_option
from spurdog.cli.suggestions import ModelArgument


@click.command()
@click.argument("model", cls=ModelArgument)
@weights_option
@click.option(
    "--device",
    default="auto",
    show_default=True,
    metavar="NAME",
    help="cuda or hip, or one GPU as in cuda:1.",
)
def tune(model: str, weights: str | None, device: str) -> None:
    """Find the fastest tiles for MODEL on this GPU. They change no output."""
    from spurdog.api import tuning

    for each in tuning.tune(model, weights, device):
        click.echo(
            f"{each.rows:>5,} rows: {1e3 * each.default_seconds:.2f} ms with the default tiles, "
            f"{1e3 * each.seconds:.2f} ms tuned. {each.discarded} of {each.tried} tiles were discarded."
        )
    say("The tiles are saved. This model now uses them on this kind of GPU.")
