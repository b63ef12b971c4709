"""Checks a request against the model's limits, before any work is done."""

import secrets
from collections.abc import Iterable, Sequence

from spurdog.core.errors import RequestError, naming_index
from spurdog.core.images import ImageTokens
from spurdog.core.options import SamplingParams
from spurdog.core.step import Capabilities
from spurdog.core.text import OutputFormat, Tokenizer
from spurdog.engine.logits_processors import adjusts_logits
from spurdog.engine.request import CheckedRequest

_NEED_ALL_LOGITS = (
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens"),
    *("allowed_token_ids", "bad_words", "prompt_logprobs"),
)
_SEED_BITS = 53  # So that a client that reads JSON's numbers as floats can send one back.


def check_request(
    prompts: list[list[int]],
    params: SamplingParams,
    output_format: OutputFormat,
    limits: Capabilities,
    tokenizer: Tokenizer,
    param: str,
    is_list: bool = False,
) -> CheckedRequest:
    vocab_size = min(tokenizer.vocab_size, limits.vocab_size)
    _check_options(params, output_format, vocab_size)
    _check_limits(params, output_format, limits)
    reply_limits = []
    for index, prompt in enumerate(prompts):
        with naming_index("Prompt", index if is_list else None):
            reply_limits.append(_reply_limit(len(prompt), params.max_tokens, limits, param))
            if (largest := max(prompt)) >= limits.vocab_size:
                raise RequestError(
                    f"The prompt has token {largest:,}, which the tokenizer knows but the model does not: "
                    f"it has {limits.vocab_size:,} tokens. Leave that one out.",
                    param=param,
                )
    seeds = [secrets.randbits(_SEED_BITS) if params.seed is None else params.seed for _ in prompts]
    return CheckedRequest(prompts, reply_limits, seeds, params, output_format, tokenizer, vocab_size)


def check_images(images: Sequence[ImageTokens], params: SamplingParams, limits: Capabilities) -> None:
    if images and params.prompt_logprobs is not None:
        message = "An image's tokens have no logprobs. Leave out prompt_logprobs, or the image."
        raise RequestError(message, param="prompt_logprobs")
    longest = max((run.end - run.start for run in images), default=0)
    if limits.whole_images and longest > limits.max_num_batched_tokens:
        raise RequestError(
            f"This model takes an image's {longest:,} tokens in one step, but a step has at most "
            f"{limits.max_num_batched_tokens:,}. Start it with a larger max_num_batched_tokens.",
            param="messages",
        )


def _check_options(params: SamplingParams, output_format: OutputFormat, vocab_size: int) -> None:
    if params.num_beams > vocab_size:
        raise RequestError(f"num_beams can't pass this model's {vocab_size} tokens.", param="num_beams")
    listed: dict[str, Iterable[int]] = {
        "logit_bias": dict(params.logit_bias),
        "stop_token_ids": params.stop_token_ids,
        "allowed_token_ids": params.allowed_token_ids,
    }
    for name, tokens in listed.items():
        if (largest := max(tokens, default=0)) >= vocab_size:
            message = f"{name} has token {largest:,}, but this model's are from 0 to {vocab_size - 1:,}."
            raise RequestError(message, param=name)
    if params.allowed_token_ids and params.bad_words:
        banned = {word[0] for word in output_format.bad_words if len(word) == 1}
        if banned.issuperset(params.allowed_token_ids):
            message = "bad_words rules out every one of allowed_token_ids. Allow another token."
            raise RequestError(message, param="bad_words")
    if output_format.matcher and (
        other := _first_set(params, "ignore_eos", "num_beams", "allowed_token_ids")
    ):
        message = f"{other} can't be used with structured output or constrained tool calls. Leave it out."
        raise RequestError(message, param=other)


def _check_limits(params: SamplingParams, output_format: OutputFormat, limits: Capabilities) -> None:
    """Refuses what an export lacks the logits for."""
    if params.prompt_logprobs is not None and not limits.scores_prompts:
        raise RequestError(
            "A prompt's logprobs need every position's logits, which this export does not return. "
            "Export it without final-only or top-k logits.",
            param="prompt_logprobs",
        )
    mode = params.logprobs_mode
    if (mode.endswith("logits") and not limits.true_logits) or (
        mode != "raw_logprobs" and limits.known_logits
    ):
        message = f"{mode} needs logits that this export doesn't return. Export it with all, unnormalized."
        raise RequestError(message, param="logprobs_mode")
    if (known := limits.known_logits) is None:
        return
    why = f"this export returns only its top {known} logits"
    for name in ("top_k", "top_logprobs", "num_beams"):
        if (value := getattr(params, name) or 0) > known:
            message = f"{name} is {value}, but {why}. Ask for at most {known}, or export it without top-k."
            raise RequestError(message, param=name)
    if output_format.matcher or adjusts_logits(params) or params.prompt_logprobs is not None:
        raise RequestError(
            "Grammars, penalties, logit_bias, min_tokens, token lists and echo need all the logits, "
            f"but {why}. Leave them out, or export it without top-k.",
            param=output_format.param if output_format.matcher else _first_set(params, *_NEED_ALL_LOGITS),
        )
    if not limits.true_logprobs and (params.top_logprobs is not None or params.num_beams > 1):
        name = "num_beams" if params.num_beams > 1 else "logprobs"
        message = f"{name} needs probabilities, but {why}, unnormalized. Export it with log_softmax."
        raise RequestError(message, param=name)


def _first_set(params: SamplingParams, *names: str) -> str | None:
    neutral = SamplingParams()
    return next((name for name in names if getattr(params, name) != getattr(neutral, name)), None)


def _reply_limit(prompt_tokens: int, max_tokens: int | None, limits: Capabilities, param: str) -> int:
    """The most tokens that a reply may have. With no `max_tokens`, it ends where the context or pool does."""
    context, pool = limits.max_context, limits.cache_groups[0].total_pages * limits.page_tokens
    if not prompt_tokens:
        raise RequestError("The prompt is empty. Send at least one token.", param=param)
    if max_tokens == 0 and prompt_tokens <= min(context, pool):
        return 0
    if prompt_tokens >= context:
        raise RequestError(
            f"The prompt has {prompt_tokens:,} tokens but this model's context is {context:,}, "
            "and the reply needs at least one. Shorten it.",
            param=param,
            code="context_length_exceeded",
        )
    if prompt_tokens >= pool:
        raise RequestError(
            f"The prompt has {prompt_tokens:,} tokens but the KV cache holds {pool:,}, and the reply "
            "needs at least one. Shorten it, or start with a larger kv_cache_tokens.",
            param=param,
            code="context_length_exceeded",
        )
    if max_tokens is None:
        return min(context, pool) - prompt_tokens
    limit = min(max_tokens, context - prompt_tokens)
    if prompt_tokens + limit > pool:
        raise RequestError(
            f"The prompt's {prompt_tokens:,} tokens and a reply of {limit:,} can't fit a KV cache of "
            f"{pool:,}. Set max_tokens to at most {pool - prompt_tokens:,}, or start with a larger "
            "kv_cache_tokens.",
            param="max_tokens",
            code="context_length_exceeded",
        )
    return limit
