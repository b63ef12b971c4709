"""`spurdog run`."""

import io
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

import spurdog
from spurdog.cli.options import llm_arguments, mention_idle_gpu, model_options, say
from spurdog.cli.suggestions import ModelArgument


@click.command()
@click.argument("model", cls=ModelArgument)
@click.argument("prompt")
@click.option(
    "--max-tokens", type=int, metavar="N", help="The longest answer.  [default: the rest of the context]"
)
@click.option("--temperature", type=float, metavar="T", help="0 is greedy.  [default: the model's, or 1]")
@click.option("--seed", type=int, metavar="N", help="Gives the same answer each time.")
@click.option(
    "--image",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="A picture to ask about. Repeat it.",
)
@click.option("--lora", metavar="ADAPTER", help="A PEFT folder, a GGUF or a Hub id to apply to MODEL.")
@model_options
def run(
    model: str,
    prompt: str,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    image: tuple[Path, ...],
    lora: str | None,
    **load: Any,
) -> None:
    """Print MODEL's answer to PROMPT.

    PROMPT is a user message if the model has a chat template, and otherwise text to continue.
    """
    from spurdog.core.options import SamplingParams

    options: spurdog.Options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    SamplingParams.of(options)  # A mistake should not cost a download.
    if not prompt:
        raise click.BadParameter("it is empty.", param_hint="PROMPT")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model writes characters that some encodings lack.

    if lora is not None:
        load["loras"], options["lora"] = {"adapter": lora}, "adapter"
    with spurdog.LLM(model, **llm_arguments(load)) as llm:
        say(str(llm.info))
        mention_idle_gpu(load["device"])
        start = time.perf_counter()
        chat = partial(llm.submit_chat, images=image or None)
        with (chat if llm.has_chat_template or image else llm.submit)(prompt, **options) as handle:
            for outputs in handle:
                last = outputs[0]
                print(last.text, end="", flush=True)
        print(flush=True)
        tokens, seconds = last.usage.completion_tokens, time.perf_counter() - start
        cut = ", cut at the length limit" if last.finish_reason == "length" else ""
        say(f"{tokens:,} tokens in {seconds:.2f} s ({tokens / seconds:,.0f} a second), seed {last.seed}{cut}")
