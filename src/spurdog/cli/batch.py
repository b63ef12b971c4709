"""`spurdog batch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import spurdog
from spurdog.cli.options import llm_arguments, mention_idle_gpu, model_options, say
from spurdog.cli.suggestions import ModelArgument
from spurdog.core.config import EngineConfig, TensorCoreConfig

_AFFECT_RESULTS = (
    "weights",
    "chat_template",
    "kv_cache_dtype",
    "override_generation_config",
    "mm_processor_kwargs",
)


@click.command()
@click.argument("model", cls=ModelArgument)
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The results, as JSON Lines. If it exists, the job resumes.",
)
@click.option("--column", default="prompt", show_default=True, metavar="NAME", help="Holds the prompts.")
@click.option("--encoding", metavar="NAME", help="Of INPUT, such as cp1252.  [default: UTF-8, -16 or -32]")
@click.option("--system", metavar="TEXT", help="A system message before each prompt.")
@click.option(
    "--max-tokens", type=int, metavar="N", help="The longest reply.  [default: the rest of the context]"
)
@click.option("--temperature", type=float, metavar="T", help="0 is greedy.  [default: the model's, or 1]")
@click.option("--seed", type=int, metavar="N", help="Gives the same results each time.")
@model_options
def batch(
    model: str,
    source: Path,
    output: Path,
    column: str,
    encoding: str | None,
    system: str | None,
    **flags: Any,
) -> None:
    """Answer each row of INPUT: OpenAI's batch format, or a CSV or JSONL with a prompt column.

    After an interruption, run the same command again to go on.
    """
    from spurdog.batch.job import Job
    from spurdog.batch.requests import RowFormat
    from spurdog.core.options import SamplingParams

    if not source.is_file():
        raise click.BadParameter("it is read twice, so it must be a file and not a pipe.", param_hint="INPUT")
    if output.exists() and output.samefile(source):
        raise click.BadParameter("it is the input. Name another file.", param_hint="--output")
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise click.BadParameter("the results are JSON Lines, so end it in .jsonl.", param_hint="--output")
    sampling = {
        name: value
        for name in ("max_tokens", "temperature", "seed")
        if (value := flags.pop(name)) is not None
    }
    SamplingParams.of(sampling)
    arguments = llm_arguments(flags)
    config = EngineConfig.from_arguments(arguments)
    arguments["override_generation_config"] = config.sampling_defaults | sampling

    @contextmanager
    def load() -> Iterator["spurdog.LLM"]:
        with spurdog.LLM(model, **arguments) as llm:
            say(str(llm.info))
            mention_idle_gpu(flags["device"])
            yield llm

    name = str(Path(model).resolve()) if Path(model).exists() else model
    settings = {"model": name, **{each: arguments[each] for each in _AFFECT_RESULTS}}
    in_flight = 2 * (
        config.max_num_seqs
        or (EngineConfig if flags["device"] in (None, "cpu") else TensorCoreConfig).default_seqs
    )
    try:
        rows, resumed, failed = Job(
            source, output, encoding, RowFormat(column, system), settings, in_flight
        ).run(load)
    except KeyboardInterrupt:
        say("\nStopped. Run the same command to go on.")
        raise click.exceptions.Exit(130) from None
    say(
        f"{rows - failed:,} of {rows:,} rows are done, in {output}."
        + (f" An earlier run did {resumed:,}." if resumed else "")
    )
    if failed:
        raise click.ClickException(
            f"{failed:,} failed, and have an error there. Run it again to retry only those."
        )
