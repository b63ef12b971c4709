"""The `spurdog` command. Heavy imports wait until a command runs, so `--help` answers at once."""

import errno
import os
import signal
import sys
from typing import Any

import click

from spurdog.cli.batch import batch
from spurdog.cli.bench import bench
from spurdog.cli.chat import chat
from spurdog.cli.compile import compile_model
from spurdog.cli.devices import devices
from spurdog.cli.environment import read_flags_from_environment
from spurdog.cli.models import models
from spurdog.cli.pull import pull
from spurdog.cli.route import route
from spurdog.cli.run import run
from spurdog.cli.serve import serve
from spurdog.cli.suggestions import fitting_models
from spurdog.cli.tune import tune
from spurdog.core.errors import SpurdogError


def _interrupt(*_: object) -> None:
    """Ctrl-C is ignored while an earlier one is cleaning up, which it would only interrupt."""
    if not isinstance(sys.exception(), KeyboardInterrupt | SystemExit | click.exceptions.Exit):
        raise KeyboardInterrupt


class _Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return super().__call__(*args, **kwargs)
        signal.signal(signal.SIGINT, _interrupt)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            # The process is exiting. An interrupt in an exit handler would print a traceback.
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            click.echo(
                f"{ctx.get_help()}\n\nTo start, run `spurdog chat MODEL`. {fitting_models()}", err=True
            )
            ctx.exit(2)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        # Nothing here multiplies matrices in numpy, so its thread pool would only take memory and cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        read_flags_from_environment(self)
        try:
            return super().invoke(ctx)
        except SpurdogError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # As in `| head`. click ends quietly.
                raise
            way_out = " Free some space." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            where = f": {error.filename}" if error.filename else ""
            raise click.ClickException(f"{error.strerror or error}{where}.{way_out}") from None
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(130)


@click.group(
    cls=_Commands,
    commands=[serve, route, run, chat, batch, pull, compile_model, tune, models, devices, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="spurdog", message="spurdog %(version)s")
def main() -> None:
    """Run large language models compiled to IREE VMFBs.

    MODEL is a Hugging Face Hub id, a checkpoint folder, a GGUF or a bundle folder.
    Flags have variables: SPURDOG_MAX_QUEUE for --max-queue.
    """
