"""Chooses the context, and the size of each cache group's pool."""

from bisect import bisect_right
from dataclasses import dataclass

from spurdog.api.models import Model
from spurdog.core.config import EngineConfig
from spurdog.core.errors import ConfigError
from spurdog.core.step import KvCacheGroup
from spurdog.engine.speculative.draft_model import DRAFT_STATE_SLOTS
from spurdog.runtime.devices.base import Device

ORDINARY_CHATS = 16
ORDINARY_CHAT_TOKENS = 1024
ENCODER_BATCH_TOKENS = 2048
"""An encoder holds pages for one step only: a step's rows, and the unused end of each text's last page."""
MEMORY_SHARE = 0.6
"""The most that a default pool may take of the memory that is free beside the weights."""
GPU_MEMORY_SHARE = 0.85
"""The same with Triton's kernels, whose pool grows until it holds a full context for every sequence."""
WINDOW_SHARE = 1 / 12
"""The fewest pages that a sliding-window group gets, as a share of the first group's."""
MIN_STATE_SLOTS, MAX_STATE_SLOTS, STATE_SLOT_TOKENS = 4, 64, 256
"""By default, recurrent layers get a slot for every so many tokens of the pool."""


def choose_context(asked: int | None, trained: int) -> int:
    if asked is not None and asked > trained:
        raise ConfigError(
            f"max_context is {asked:,} but this model's context is {trained:,} tokens. Ask for no more."
        )
    return asked or trained


@dataclass(frozen=True)
class PoolSizer:
    """A pool's size is given in the pages of its first group. The other groups' sizes follow from that."""

    model: Model
    device: Device
    config: EngineConfig
    context: int

    def groups(self, pages: int) -> list[KvCacheGroup]:
        first, *others = self.model.sliding_windows
        # A draft model keeps its keys under the first group's page ids, and may need them all.
        groups = [KvCacheGroup(pages, None if self.model.draft else first)]
        return groups + [
            KvCacheGroup(min(pages, self._window_pages(window or 0, pages)), window) for window in others
        ]

    def state_slots(self, pages: int) -> int:
        """One for each running sequence, and as many again for snapshots, draft tokens and beams."""
        if not self.model.state_bytes:
            return 0
        if self.config.max_num_seqs:
            return 2 * self.config.max_num_seqs + MIN_STATE_SLOTS
        if self.model.has_triton_kernels:  # They may take as much memory as the keys and values.
            as_many = pages * sum(self.model.page_bytes) // self.model.state_bytes
            return min(as_many, 2 * self.config.seqs_per_step) + MIN_STATE_SLOTS
        return min(max(pages * self.model.page_tokens // STATE_SLOT_TOKENS, MIN_STATE_SLOTS), MAX_STATE_SLOTS)

    def bytes_of(self, pages: int) -> int:
        return sum(self._buffer_sizes(pages))

    def choose_pages(self, spare: int) -> int:
        """`spare` is the free memory less the weights."""
        model, config = self.model, self.config
        tokens = config.kv_cache_tokens or (config.device_block_count or 0) * model.page_tokens
        if model.whole_prompts and not tokens:
            return self._pages(max(self.context, ENCODER_BATCH_TOKENS, 2 * config.tokens_per_step))
        if model.whole_prompts and tokens < self.context:
            raise ConfigError(
                f"A KV cache of {tokens:,} tokens can't hold one text of {model.name}'s {self.context:,}. "
                "Ask for that many, or lower max_context."
            )
        if not tokens:
            return self._default_pages(spare)
        pages = self._pages(tokens)
        if tokens > ORDINARY_CHAT_TOKENS and self.bytes_of(pages) > spare:
            fits = max(ORDINARY_CHAT_TOKENS, self._most_pages(pages, spare) * model.page_tokens)
            raise ConfigError(
                f"A KV cache of {tokens:,} tokens takes {self.bytes_of(pages) / 2**20:,.0f} MiB, but only "
                f"{max(spare, 0) / 2**20:,.0f} MiB is free beside the weights. "
                f"Ask for at most {fits:,} tokens."
            )
        self.device.check_size(
            f"A KV cache of {pages * model.page_tokens:,} tokens",
            max(self._buffer_sizes(pages)),
            f"Ask for at most {self._most_pages(pages) * model.page_tokens:,} tokens.",
        )
        return pages

    def _default_pages(self, spare: int) -> int:
        # An export's own count may have been chosen for a larger machine, so it is cut to fit too.
        wanted = self.model.device_block_count or self._pages(
            self.context + ORDINARY_CHATS * ORDINARY_CHAT_TOKENS
        )
        share = MEMORY_SHARE
        if self.model.has_triton_kernels:
            wanted, share = (
                max(wanted, self.config.seqs_per_step * self._pages(self.context)),
                GPU_MEMORY_SHARE,
            )
        # The weights are mapped and can be paged out, so even a full machine gets room for one chat.
        least = self._most_pages(min(wanted, self._pages(min(self.context, ORDINARY_CHAT_TOKENS))))
        return max(1, least, self._most_pages(wanted, int(spare * share)))

    def _window_pages(self, window: int, pages: int) -> int:
        """A step's tokens, and a window for each sequence that should be able to run at once."""
        config, each = self.config, self._pages(window) + 2
        if self.model.has_triton_kernels and not config.sizes_the_pool:
            held = each * config.seqs_per_step
        elif not config.sizes_the_pool:
            held = each + ORDINARY_CHATS * min(each, self._pages(ORDINARY_CHAT_TOKENS))
            held = max(held, (config.max_num_seqs or 0) * each)
        else:
            held = each * (config.max_num_seqs or max(2, -(-pages // self._pages(self.context))))
        return max(held + self._pages(config.tokens_per_step), int(pages * WINDOW_SHARE))

    def _most_pages(self, limit: int, memory: float = float("inf")) -> int:
        """The largest pool, up to `limit`, that fits in that memory and in the device's buffers."""

        def is_too_large(pages: int) -> bool:
            sizes = self._buffer_sizes(pages)
            return sum(sizes) > memory or max(sizes) > self.device.max_buffer_bytes

        return bisect_right(range(1, min(limit, 2**62) + 1), False, key=is_too_large)

    def _buffer_sizes(self, pages: int) -> list[int]:
        own = [
            group.total_pages * size
            for group, size in zip(self.groups(pages), self.model.page_bytes, strict=True)
        ]
        own.append(self.state_slots(pages) * self.model.state_bytes)
        if not (draft := self.model.draft):
            return own
        return [*own, *(pages * size for size in draft.page_bytes), DRAFT_STATE_SLOTS * draft.state_bytes]

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.model.page_tokens)
