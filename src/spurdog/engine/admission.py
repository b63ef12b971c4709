"""Refuses a request that could never finish, before any work is done."""

from spurdog.core.errors import RequestError
from spurdog.core.step import Capabilities


def reply_room(prompt_tokens: int, max_tokens: int | None, limits: Capabilities, param: str) -> int:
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
