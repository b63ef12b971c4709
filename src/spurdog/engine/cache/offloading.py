"""A second tier of the prefix cache: finished sequences' pages go to a `PageStore`, and come back from it.

Pages move between steps, a few at a time. A restored page is an ordinary idle page of the prefix cache.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from functools import partial

from spurdog.core.step import NO_PAGE, PageStore
from spurdog.engine.cache.manager import KvCacheManager
from spurdog.engine.cache.page_pool import Lookup
from spurdog.engine.sequence import SequenceState

_STORED = NO_PAGE - 1
"""In a page table, a page that only the store has."""
_Page = tuple[int, bytes]
"""A pool's number and a hash."""


class Offloader:
    """Only the engine's thread uses it."""

    def __init__(self, cache: KvCacheManager, store: PageStore, page_tokens: int) -> None:
        self.moves = 0
        self.restoring: dict[SequenceState, deque[_Page]] = {}
        """The sequences that wait for pages, each with those that are left."""
        self._cache, self._store, self._page_tokens = cache, store, page_tokens
        self._lookups = [partial(self._lookup, number) for number in range(len(cache.pools))]
        self._unsaved: OrderedDict[bytes, int] = OrderedDict()
        """Hashes, each with its index in its sequence."""

    @property
    def has_work(self) -> bool:
        return bool(self.restoring or (self._unsaved and not self._store.is_busy))

    def restore(self, sequence: SequenceState) -> bool:
        """Says whether the store has more of its prompt than memory does, and if so queues those pages."""
        if missing := self._missing(sequence):
            self.restoring[sequence] = missing
            self._mark_as_recent(sequence, self._lookups)
        return bool(missing)

    def save(self, sequence: SequenceState) -> None:
        """Queues its full pages."""
        for index in range(sequence.num_computed // self._page_tokens):
            self._unsaved[sequence.page_hash(index, self._page_tokens)] = index
        while len(self._unsaved) > self._cache.pools[0].total:  # The oldest have been evicted.
            self._unsaved.popitem(last=False)

    def run(self, seconds: float) -> list[SequenceState]:
        """Moves pages for about that long. Gives the sequences that have stopped waiting."""
        deadline, ready = time.perf_counter() + seconds, []
        while self.has_work:
            self.moves += 1
            # Saving comes first, since restoring may evict a page that hasn't been saved.
            if self._unsaved and not self._store.is_busy:
                self._save_one()
            elif not self._restore_one(sequence := next(iter(self.restoring))):
                del self.restoring[sequence]
                self._mark_as_recent(sequence, [])
                ready.append(sequence)
            if ready or time.perf_counter() > deadline:
                break
        return ready

    def close(self, *, saves_the_rest: bool) -> None:
        try:
            while saves_the_rest and self._unsaved:
                if self._store.is_busy:
                    self._store.flush()
                self._save_one()
        finally:
            self._store.close()

    def _lookup(self, number: int, page_hash: bytes) -> int | None:
        page = self._cache.pools[number].lookup(page_hash)
        return _STORED if page is None and self._store.has(number, page_hash) else page

    def _missing(self, sequence: SequenceState) -> deque[_Page]:
        tables, states = self._cache.find_prefix(sequence, self._lookups), len(self._cache.groups)
        hashes = [sequence.page_hash(index, self._page_tokens) for index in range(len(tables[0]))]
        missing = deque(
            (number, page_hash)
            for number, table in enumerate(tables)
            for page, page_hash in zip(table, hashes, strict=True)
            if page == _STORED
        )
        if self._cache.states and hashes and self._lookup(states, hashes[-1]) == _STORED:
            missing.append((states, hashes[-1]))
        return missing

    def _mark_as_recent(self, sequence: SequenceState, lookups: Sequence[Lookup]) -> None:
        """Makes its prefix the last to be evicted."""
        for pool, table in zip(self._cache.pools, self._cache.find_prefix(sequence, lookups), strict=False):
            pages = [page for page in table if page >= 0]
            pool.share(pages)
            pool.release(pages)

    def _restore_one(self, sequence: SequenceState) -> bool:
        """Says whether to go on."""
        number, page_hash = self.restoring[sequence].popleft()
        pool = self._cache.pools[number]
        if pool.lookup(page_hash) is None:
            if not pool.free:
                return False
            [page] = pool.allocate(1)
            if self._store.load(number, page_hash, page):
                pool.cache(page, page_hash)
            else:  # A shorter prefix may need other pages.
                self.restoring[sequence] = self._missing(sequence)
            pool.release([page])
        return bool(self.restoring[sequence])

    def _save_one(self) -> None:
        page_hash, index = self._unsaved.popitem(last=False)
        for number, pool in enumerate(self._cache.pools):
            if (page := pool.lookup(page_hash)) is not None:
                self._store.save(number, page_hash, page, index)
