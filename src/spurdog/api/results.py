"""Whole replies, from a handle's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from spurdog.api.requests import Request
from spurdog.core.outputs import GenerationOutput, GenerationResult


def results_of(outputs: Sequence[GenerationOutput], request: Request) -> list[GenerationResult]:
    """One for each prompt, whose other choices or beams are its alternatives."""
    width = len(outputs) // len(request.prompts)
    results = [_result(output, request.parse) for output in outputs]
    return [
        replace(results[first], alternatives=tuple(results[first + 1 : first + width]))
        for first in range(0, len(outputs), width)
    ]


def _result(output: GenerationOutput, parse: Callable[[str], object] | None) -> GenerationResult:
    assert output.finish_reason is not None
    return GenerationResult(
        text=output.text,
        token_ids=output.generated_ids,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
        logprobs=output.generated_log_probs,
        top_logprobs=output.top_logprobs,
        usage=output.usage,
        reasoning_content=output.reasoning_content,
        tool_calls=output.tool_calls,
        prompt_token_ids=output.prompt_token_ids,
        prompt_logprobs=output.prompt_logprobs,
        prompt_top_logprobs=output.prompt_top_logprobs,
        parsed=parse(output.text) if parse and output.finish_reason == "stop" else None,
        prompt_ranks=output.prompt_ranks,
        seed=output.seed,
        system_fingerprint=output.system_fingerprint,
    )
