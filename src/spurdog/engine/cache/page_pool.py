"""One cache group's page ids, their reference counts, and its prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

Lookup = Callable[[bytes], int | None]
"""Gives the page with a hash, if there is one."""


class PagePool:
    """Each page is in use, idle (kept for prefix caching), blank (used but not kept), or untouched."""

    def __init__(self, total: int, max_idle: int | None = None) -> None:
        """Past `max_idle` it evicts rather than touch more memory, until an evicted page is looked up."""
        self.total = total
        self._max_idle = total if max_idle is None else max_idle
        self._evicted: OrderedDict[bytes, None] = OrderedDict()
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Least recently used first."""
        self._blank: list[int] = []
        self._touched = 0
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        return self.total - len(self._ref_counts)

    def lookup(self, page_hash: bytes) -> int | None:
        if page_hash in self._evicted:
            self._max_idle = self.total
            self._evicted.clear()
        return self._page_of.get(page_hash)

    def ref_count(self, page: int) -> int:
        return self._ref_counts.get(page, 0)

    def share(self, pages: Iterable[int]) -> None:
        """Adds a reference to each of some pages that are in use or idle."""
        for page in pages:
            self._ref_counts[page] = self.ref_count(page) + 1
            self._idle.pop(page, None)

    def allocate(self, count: int) -> list[int]:
        """That many must be free."""
        pages = [self._reclaim() for _ in range(count)]
        self._ref_counts.update(dict.fromkeys(pages, 1))
        return pages

    def cache(self, page: int, page_hash: bytes) -> None:
        """Adds a full page to the prefix cache. If an equal page is there already, that one stays."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def is_cached(self, page: int) -> bool:
        return page in self._hash_of

    def uncache(self, page: int) -> None:
        """Takes a page out of the prefix cache, if it is there."""
        if page in self._hash_of:
            del self._page_of[self._hash_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def uncache_all(self) -> None:
        for page in list(self._hash_of):
            self.uncache(page)
        self._evicted.clear()

    def evict(self, page_hash: bytes) -> None:
        if (page := self._page_of.get(page_hash)) is not None:
            self.uncache(page)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that it is evicted first: a page is useless without those before it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def check(self, held: Iterable[int] = ()) -> None:
        """Asserts the invariants, given every page of every sequence."""
        assert self._ref_counts == Counter(held), "reference counts differ from the pages held"
        assert self._touched <= self.total, "a page is past the pool's end"
        pages = sorted([*self._ref_counts, *self._idle, *self._blank])
        assert pages == list(range(self._touched)), "a page is lost, or in two states"
        assert self._page_of == {page_hash: page for page, page_hash in self._hash_of.items()}
        assert self._idle.keys() == self._hash_of.keys() - self._ref_counts.keys()

    def _reclaim(self) -> int:
        # A blank page costs nothing; an untouched one costs memory; an idle one costs a cached prefix.
        if self._blank:
            return self._blank.pop()
        if self._touched < self.total and len(self._idle) <= self._max_idle:
            self._touched += 1
            return self._touched - 1
        page, _ = self._idle.popitem(last=False)
        page_hash = self._hash_of.pop(page)
        del self._page_of[page_hash]
        if self._max_idle < self.total:
            self._evicted[page_hash] = None
            if len(self._evicted) > self.total:
                self._evicted.popitem(last=False)
        return page
