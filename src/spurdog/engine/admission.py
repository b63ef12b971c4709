"""Makes a request's stream and jobs, or refuses it, before any work is done."""

from collections.abc import Callable

from spurdog.core.errors import RequestError
from spurdog.core.options import Params
from spurdog.core.step import Capabilities
from spurdog.core.text import Codec
from spurdog.engine.beams import BeamSearch
from spurdog.engine.jobs import Job, Sampling
from spurdog.engine.reply import Reply
from spurdog.engine.sequence import Sequence
from spurdog.engine.stream import Stream


def admit(
    prompts: list[list[int]],
    params: Params,
    limits: Capabilities,
    codec: Codec,
    param: str,
    abandon: Callable[[Stream], None],
) -> tuple[Stream, list[Job]]:
    vocab_size, width = min(codec.vocab_size, limits.vocab_size), params.width
    _check_options(params, limits, vocab_size)
    rooms = [_reply_room(len(prompt), params.max_tokens, limits, param) for prompt in prompts]
    if (largest := max(map(max, prompts))) >= limits.vocab_size:
        raise RequestError(
            f"The prompt has token {largest:,}, which the tokenizer knows but the model does not: "
            f"it has {limits.vocab_size:,} tokens. Leave that one out.",
            param=param,
        )
    pairs = zip(prompts, rooms, strict=True)
    stream = Stream(
        [Reply(prompt, params, room, codec) for prompt, room in pairs for _ in range(width)], abandon
    )
    jobs: list[Job] = []
    for number, prompt in enumerate(prompts):
        replies = range(number * width, (number + 1) * width)
        if params.num_beams > 1:
            jobs.append(
                BeamSearch(stream, replies, Sequence(prompt, params, vocab_size), params.top_logprobs or 0)
            )
        else:
            # The choices share the prompt's full pages as any equal prompts do.
            jobs += [Sampling(stream, n, Sequence(prompt, params, vocab_size, n % width)) for n in replies]
    return stream, jobs


def _check_options(params: Params, limits: Capabilities, vocab_size: int) -> None:
    if params.num_beams > vocab_size:
        raise RequestError(f"num_beams can't pass this model's {vocab_size} tokens.", param="num_beams")
    if (known := limits.known_logits) is None:
        return
    why = f"this export returns only its top {known} logits"
    for name in ("top_k", "top_logprobs", "num_beams"):
        if (value := getattr(params, name) or 0) > known:
            message = f"{name} is {value}, but {why}. Ask for at most {known}, or export it without top-k."
            raise RequestError(message, param=name)
    if not limits.true_logprobs and (params.top_logprobs is not None or params.num_beams > 1):
        name = "num_beams" if params.num_beams > 1 else "logprobs"
        message = f"{name} needs probabilities, but {why}, unnormalized. Export it with log_softmax."
        raise RequestError(message, param=name)


def _reply_room(prompt_tokens: int, max_tokens: int | None, limits: Capabilities, param: str) -> int:
    """The most tokens that a reply may have. With no `max_tokens`, it ends where the context or pool does."""
    context, pool = limits.max_context, limits.total_pages * limits.page_tokens
    if not prompt_tokens:
        raise RequestError("The prompt is empty. Send at least one token.", param=param)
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
    room = min(max_tokens, context - prompt_tokens)
    if prompt_tokens + room > pool:
        raise RequestError(
            f"The prompt's {prompt_tokens:,} tokens and a reply of {room:,} can't fit a KV cache of "
            f"{pool:,}. Set max_tokens to at most {pool - prompt_tokens:,}, or start with a larger "
            "kv_cache_tokens.",
            param="max_tokens",
            code="context_length_exceeded",
        )
    return room
