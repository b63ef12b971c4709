"""Chooses the context and the size of the KV pool."""

from spurdog.core.errors import ConfigError

ORDINARY_CHATS = 16
ORDINARY_CHAT_TOKENS = 1024
ENCODER_BATCH_TOKENS = 2048
"""An encoder holds pages for one step only: a step's rows, and the unused end of each text's last page."""
MEMORY_SHARE = 0.6
"""Of what is free once the weights are in, the most that a default pool may grow to."""


def check_count(name: str, value: object, least: int = 1) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
        raise ConfigError(f"{name} must be an integer of at least {least}, not {value!r}.")


def choose_context(asked: int | None, trained: int) -> int:
    if asked is not None and asked > trained:
        raise ConfigError(
            f"max_context is {asked:,} but this model's context is {trained:,} tokens. Ask for no more."
        )
    return asked or trained


def choose_pages(asked: int | None, context: int, page_tokens: int, page_bytes: int, spare: int) -> int:
    """The pages for `asked` tokens, or the default. `spare` is the free memory less the weights."""
    if asked is None:
        wanted = -(-(context + ORDINARY_CHATS * ORDINARY_CHAT_TOKENS) // page_tokens)
        # The weights are mapped and can be paged out, so even a full machine gets room for one chat.
        least = -(-min(context, ORDINARY_CHAT_TOKENS) // page_tokens)
        return max(least, min(wanted, int(spare * MEMORY_SHARE) // page_bytes))
    pages = -(-asked // page_tokens)
    if asked > ORDINARY_CHAT_TOKENS and pages * page_bytes > spare:
        fits = max(ORDINARY_CHAT_TOKENS, spare // page_bytes * page_tokens)
        raise ConfigError(
            f"A KV cache of {asked:,} tokens takes {pages * page_bytes / 2**20:,.0f} MiB, but only "
            f"{max(spare, 0) / 2**20:,.0f} MiB is free beside the weights. Ask for at most {fits:,} tokens."
        )
    return pages
