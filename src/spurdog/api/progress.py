"""A progress bar for a list of prompts."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from spurdog.core.outputs import GenerationOutput


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def progress_bar(prompts: int) -> Iterator[Callable[[Mapping[int, GenerationOutput]], None]]:
    """Gives a function to call with each read."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("Generating", BarColumn(), MofNCompleteColumn(), "{task.fields[tokens]:,} tokens")
    console = Console(stderr=True)
    with Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=prompts, tokens=0)
        tokens = 0

        def show(outputs: Mapping[int, GenerationOutput]) -> None:
            nonlocal tokens
            tokens += sum(len(output.generated_ids) for output in outputs.values())
            finished = sum(output.finish_reason is not None for output in outputs.values())
            bar.update(task, advance=finished, tokens=tokens)

        yield show
