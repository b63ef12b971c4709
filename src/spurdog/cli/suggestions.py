"""Models to suggest to someone who has named none. docs/choosing.md has the same table."""

from typing import NamedTuple

import click

FIRST_TRY = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Suggestion(NamedTuple):
    machine_gb: int
    model: str
    size_gb: float
    use: str


SUGGESTIONS = (
    Suggestion(4, "HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M", 1.1, "simple chat"),
    Suggestion(8, "unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 2.7, "chat, tools and images"),
    Suggestion(8, "Qwen/Qwen2.5-Coder-1.5B", 1.7, "completion in an editor"),
    Suggestion(16, "unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 5.7, "chat, tools and images"),
    Suggestion(32, "openai/gpt-oss-20b", 13, "reasoning and agents"),
    Suggestion(32, "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M", 19, "coding agents"),
    Suggestion(64, "unsloth/Qwen3.6-35B-A3B-GGUF:Q8_0", 37, "chat, agents and images"),
    Suggestion(64, "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q8_0", 33, "coding agents"),
)
_WEIGHTS_SHARE = 0.7
"""Of the free memory. The rest is for the KV cache."""


def fitting_models() -> str:
    from spurdog.runtime.devices.cpu import available_memory

    free = available_memory() / 1e9
    fitting = [each for each in SUGGESTIONS if each.size_gb <= _WEIGHTS_SHARE * free]
    rows = [
        *sorted(fitting, key=lambda each: -each.size_gb)[:3],
        Suggestion(0, FIRST_TRY, 0.4, "a quick first try"),
    ]
    width = max(len(each.model) for each in rows)
    lines = [f"  {each.model:<{width}}  {each.size_gb:>4g} GB  {each.use}" for each in rows]
    return "\n".join(
        [
            f"These fit this machine's {free:,.1f} GB of free memory:",
            *lines,
            "`spurdog models` lists those that you have.",
        ]
    )


def no_model_error(context: click.Context | None, what: str = "MODEL") -> click.UsageError:
    return click.UsageError(f"Give {what}. {fitting_models()}", context)


class ModelArgument(click.Argument):
    def process_value(self, ctx: click.Context, value: object) -> object:
        try:
            return super().process_value(ctx, value)
        except click.MissingParameter:
            raise no_model_error(ctx) from None
