"""`spurdog bench`."""

import asyncio
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import spurdog
from spurdog.cli.mlperf import mlperf
from spurdog.cli.options import llm_arguments, model_options, say

if TYPE_CHECKING:
    from spurdog.core.bundle import Bundle


class _Bench(click.Command):
    """`mlperf` in place of MODEL is a command of its own."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        if args[:1] == ["mlperf"]:
            return mlperf.make_context(f"{info_name} mlperf", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


def _counts(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    return [
        click.IntRange(1, 4096)(part, parameter, context) for part in text.replace(",", " ").split() or [""]
    ]


@click.command(cls=_Bench)
@click.argument("model", required=False)
@click.option(
    "--url", metavar="URL", help="Measures an OpenAI-compatible server. MODEL is then its name there."
)
@click.option("--api-key", metavar="KEY", help="The server's key.")
@click.option(
    "--clients",
    default="1,4,16",
    show_default=True,
    callback=_counts,
    metavar="N,N",
    help="The counts of clients to try.",
)
@click.option(
    "--tokens-in",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    metavar="N",
    help="Each prompt's length.",
)
@click.option(
    "--tokens-out",
    type=click.IntRange(1),
    default=64,
    show_default=True,
    metavar="N",
    help="Each reply's length.",
)
@click.option(
    "--repeats",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    metavar="N",
    help="Runs to take the median of.",
)
@click.option(
    "--vocab-size",
    type=click.IntRange(1),
    metavar="N",
    help="Prompts' ids are below this.  [default: a local model's, else 30000]",
)
@click.option("--profile", is_flag=True, help="Also times each kernel of a local model.")
@click.option(
    "--json",
    "output",
    type=click.File("w", lazy=True),
    metavar="FILE",
    help="Also writes the figures here. With -, only to stdout.",
)
@model_options
def bench(
    model: str | None,
    url: str | None,
    api_key: str | None,
    clients: list[int],
    tokens_in: int,
    tokens_out: int,
    repeats: int,
    vocab_size: int | None,
    profile: bool,
    output: Any,
    **load: Any,
) -> None:
    """Measure MODEL, or a server, with random prompts and greedy replies.

    `spurdog bench mlperf` drives a model with MLPerf's load generator instead.
    """
    from spurdog.bench.load import BenchError, Load
    from spurdog.bench.remote import Remote
    from spurdog.bench.sweep import Local, sweep, sweep_table

    def loads(ids: int) -> list[Load]:
        return [Load(count, tokens_in, tokens_out, vocab_size=vocab_size or ids) for count in clients]

    async def measure_server(url: str) -> list[dict[str, Any]]:
        return await sweep(await Remote(url, url, model, api_key).connect(), loads(30_000), repeats, say)

    report: dict[str, Any]
    if url:
        if local := [
            name
            for name, value in (load | {"profile": profile or None}).items()
            if value is not None and value is not False
        ]:
            raise click.UsageError(
                f"--{local[0].replace('_', '-')} is for a local model. Leave it or --url out."
            )
        try:
            report, notes = {"url": url, "sweep": asyncio.run(measure_server(url))}, []
        except BenchError as error:
            raise click.ClickException(str(error)) from None
    elif model and not api_key:
        # Replies to random prompts repeat themselves, which would flatter speculation.
        load["speculate"] = load["speculate"] or ("on" if load["draft"] else "off")
        with spurdog.LLM(model, **llm_arguments(load)) as llm:
            say(str(llm.info))
            if tokens_in + tokens_out > llm.max_context:
                raise click.UsageError(f"The tokens in and out must fit the context of {llm.max_context:,}.")
            rows = asyncio.run(sweep(Local(llm), loads(llm.info.vocab_size), repeats, say))
        report = {"model": asdict(llm.info), "sweep": rows}
        notes = _hardware_notes(llm._bundle, llm.info, report, profile)
    else:
        raise click.UsageError("Give a MODEL or --url. --api-key goes with --url.")
    if not output or output.name not in ("-", "<stdout>"):
        click.echo("\n\n".join([sweep_table(report["sweep"]), *notes]))
    if output:
        output.write(json.dumps(report, indent=2) + "\n")


def _hardware_notes(
    bundle: "Bundle | None", info: "spurdog.ModelInfo", report: dict[str, Any], profile: bool
) -> list[str]:
    """Adds the machine's limits and the profile to `report`, and gives them as text."""
    from spurdog.api import limits as probes
    from spurdog.bench.load import table
    from spurdog.compiler.installed import require_compiler

    if not bundle or info.device != "local-task":
        return ["Limits and profiles are measured only on the CPU."]
    try:
        require_compiler("Measuring this machine's limits needs a program to be compiled")
    except spurdog.ModelError as error:
        if profile:
            raise
        return [str(error)]
    say("Measuring this machine's limits...")
    limits, rows = probes.measure_limits(bundle, info.threads), report["sweep"]
    report["limits"], lines = asdict(limits), [["Clients", "Prompts, of the limit", "Gaps, of the limit"]]
    for row in rows:
        row["prompt_share"] = row["prompt_tokens_per_s"] / limits.prompt_rate
        if "gap_ms_median" in row:
            best = limits.decode_rate(row["clients"], row["tokens_in"] + row["tokens_out"] / 2)
            row["decode_share"] = 1000 * row["clients"] / row["gap_ms_median"] / best
        lines.append(
            [
                str(row["clients"]),
                *(f"{row[key]:.0%}" if key in row else "" for key in ("prompt_share", "decode_share")),
            ]
        )
    notes = [
        f"Each second this machine reads {limits.bytes_per_s / 1e9:.1f} GB, "
        f"or does {limits.products_per_s / 1e9:,.0f} billion int8 products.",
        table(lines),
    ]
    if profile:
        depth = rows[0]["tokens_in"]
        steps = {"A prompt": (1, 0, min(depth, 512))} | {
            f"{row['clients']} decoding": (min(row["clients"], 128), depth, 1) for row in rows
        }
        times = report["profile_seconds"] = {
            name: probes.profile(bundle, info.threads, *step) for name, step in steps.items()
        }
        lines = [
            [kernel, *(f"{1000 * step[kernel]:.2f}" for step in times.values())]
            for kernel in times["A prompt"]
        ]
        notes.append(table([["Kernel, ms a step", *times], *lines]))
    return notes
