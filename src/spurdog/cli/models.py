"""`spurdog models`."""

from pathlib import Path

import click

from spurdog.cli.options import say
from spurdog.core.errors import ModelError


@click.group(invoke_without_command=True)
@click.pass_context
def models(context: click.Context) -> None:
    """List the models in the cache, or verify, remove or prune them."""
    if context.invoked_subcommand:
        return
    from spurdog.store import cache, inventory

    found = inventory.cached_models()
    if found:
        click.echo(f"{'ID':<8}  {'WEIGHTS':<7}  {'SIZE':>11}  MODEL")
    for model in found:
        click.echo(f"{model.id:<8}  {model.weights:<7}  {_megabytes(model.size):>11}  {model.source}")
    total = _megabytes(sum(model.size for model in found)) if found else "No models"
    say(f"{total} in {cache.root()}")


@models.command()
@click.argument("names", nargs=-1, metavar="[MODEL|ID]...")
@click.option("--all", "everything", is_flag=True, help="Every model, and the compiled programs.")
def remove(names: tuple[str, ...], everything: bool) -> None:
    """Remove every cached copy of MODEL, or the one with an ID. Downloads and your own files stay."""
    if bool(names) == everything:
        raise click.UsageError("Give either the models to remove or --all.")
    from spurdog.store import inventory

    chosen = [model for name in names for model in inventory.find(name)] or inventory.cached_models()
    for model in dict.fromkeys(chosen):
        inventory.remove(model.folder)
        say(f"Removed {model.source} ({model.weights}, {_megabytes(model.size)})")
    if everything:
        inventory.remove_programs()


@models.command()
@click.option("--dry-run", is_flag=True, help="Only lists them.")
def prune(dry_run: bool) -> None:
    """Remove the copies whose source has changed or gone, and those left incomplete."""
    from spurdog.store import inventory, pruning

    stale = [(model, why) for model in inventory.cached_models() if (why := pruning.why_stale(model))]
    for model, why in stale:
        if not dry_run:
            inventory.remove(model.folder)
        what = f"{model.source} ({model.weights}, {_megabytes(model.size)})"
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {what}: {why}")
    if not stale:
        say("There is nothing to prune.")


@models.command()
@click.argument("names", nargs=-1, metavar="[MODEL|ID|BUNDLE]...")
def verify(names: tuple[str, ...]) -> None:
    """Check every byte of cached models, or of bundles, against their checksums. The default is the cache."""
    from spurdog.core.bundle import WEIGHTS
    from spurdog.store import inventory

    bundles = [name for name in names if (Path(name) / WEIGHTS).is_file()]
    cached = [model for name in names if name not in bundles for model in inventory.find(name)]
    subjects = [(name, Path(name), "Copy or compile the bundle again.") for name in bundles] + [
        (f"{each.source} ({each.weights})", each.folder, f"Run `spurdog models remove {each.id}`.")
        for each in (cached if names else inventory.cached_models())
        if each.folder.suffix != ".partial"
    ]
    damaged = 0
    for label, folder, way_out in subjects:
        try:
            verdict = (
                "OK" if inventory.verify(folder) else "not verified: an earlier spurdog kept no checksums"
            )
        except ModelError as error:
            damaged, verdict = (
                damaged + 1,
                f"DAMAGED. {error} {way_out * (way_out not in str(error))}".strip(),
            )
        click.echo(f"{label}: {verdict}")
    if damaged:
        raise click.ClickException(f"{damaged} of {len(subjects)} failed verification.")
    if not subjects:
        say("There are no models in the cache.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
