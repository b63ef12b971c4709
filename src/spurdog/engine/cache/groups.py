"""The kinds of cache group. They differ in which of a sequence's pages must be kept."""

from spurdog.core.step import NO_PAGE, KvCacheGroup
from spurdog.engine.cache.page_pool import Lookup, PagePool
from spurdog.engine.sequence import SequenceState

_MIN_IDLE_WINDOW_TOKENS = 1024


class FullAttentionGroup:
    """Keeps every page. A prompt gets them all when it is admitted, so it never runs out halfway."""

    def __init__(self, total_pages: int, page_tokens: int, max_idle_tokens: int | None) -> None:
        self.pool = PagePool(total_pages, None if max_idle_tokens is None else max_idle_tokens // page_tokens)
        self._page_tokens = page_tokens

    def first_needed(self, num_computed: int) -> int:
        """The index of the first page that a sequence's next token can see."""
        return 0

    def peak_pages(self, length: int) -> int:
        """The most pages that a prompt needs at once."""
        return -(-length // self._page_tokens)

    def pages_on_admission(self, length: int, cached_pages: int) -> int:
        return self.peak_pages(length) - cached_pages

    def find_prefix(self, sequence: SequenceState, most: int, lookup: Lookup) -> list[int]:
        """The longest page table, of at most `most` entries, from which the sequence could go on."""
        table: list[int] = []
        while len(table) < most:
            if (page := lookup(sequence.page_hash(len(table), self._page_tokens))) is None:
                break
            table.append(page)
        return table


class SlidingWindowGroup(FullAttentionGroup):
    """Takes pages chunk by chunk, and frees each once the window has passed it."""

    def __init__(self, total_pages: int, page_tokens: int, max_idle_tokens: int | None, window: int) -> None:
        if max_idle_tokens is not None:
            # A long prompt leaves a trail of idle pages, which would otherwise take much of what is saved.
            max_idle_tokens = min(max_idle_tokens, max(window, _MIN_IDLE_WINDOW_TOKENS))
        super().__init__(total_pages, page_tokens, max_idle_tokens)
        self._window = window

    def first_needed(self, num_computed: int) -> int:
        return max(0, num_computed + 1 - self._window) // self._page_tokens

    def peak_pages(self, length: int) -> int:
        # A window straddles one more page than it fills, and the next chunk needs another.
        return min(super().peak_pages(length), super().peak_pages(self._window - 1) + 2, self.pool.total)

    def pages_on_admission(self, length: int, cached_pages: int) -> int:
        return 0

    def find_prefix(self, sequence: SequenceState, most: int, lookup: Lookup) -> list[int]:
        """Only the pages within a window of its end have to be cached."""
        end, pages = most, list[int]()
        while (index := end - len(pages) - 1) >= self.first_needed(end * self._page_tokens):
            if (page := lookup(sequence.page_hash(index, self._page_tokens))) is None:
                end, pages = index, []
            else:
                pages.append(page)
        return [NO_PAGE] * (end - len(pages)) + pages[::-1]


def make_group(group: KvCacheGroup, page_tokens: int, max_idle_tokens: int | None) -> FullAttentionGroup:
    if group.sliding_window is None:
        return FullAttentionGroup(group.total_pages, page_tokens, max_idle_tokens)
    return SlidingWindowGroup(group.total_pages, page_tokens, max_idle_tokens, group.sliding_window)
