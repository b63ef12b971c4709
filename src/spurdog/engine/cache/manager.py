"""Gives sequences their pages in every cache group, and does prefix caching across the groups."""

from collections.abc import Iterator, Sequence

from spurdog.core.step import NO_PAGE, Capabilities, PageCopy
from spurdog.engine.cache.groups import FullAttentionGroup, make_group
from spurdog.engine.cache.page_pool import Lookup
from spurdog.engine.cache.scores import ScoreCache
from spurdog.engine.cache.states import StateCache
from spurdog.engine.sequence import SequenceState

PageTables = list[list[int]]


class KvCacheManager:
    def __init__(self, limits: Capabilities, prefix_caching: bool, max_idle_tokens: int | None) -> None:
        self.groups = [
            make_group(group, limits.page_tokens, max_idle_tokens) for group in limits.cache_groups
        ]
        self.prefix_caching = prefix_caching and not limits.whole_prompts
        self._page_tokens = limits.page_tokens
        self._has_windows = any(group.sliding_window for group in limits.cache_groups)
        self.scores = ScoreCache(limits.page_tokens, self.prefix_caching)
        self.states = None
        if limits.state_slots:
            saves_memory = max_idle_tokens is not None
            self.states = StateCache(
                limits.state_slots, limits.page_tokens, self.prefix_caching, saves_memory
            )
        self.pools = [each.pool for each in (*self.groups, self.states) if each]
        self._lookups: Sequence[Lookup] = [pool.lookup for pool in self.pools]

    def find_prefix(self, sequence: SequenceState, lookups: Sequence[Lookup] = ()) -> PageTables:
        """The longest cached prefix that every group can serve, and the recurrent state too.

        `lookups` take the place of the pools' own.
        """
        lookups = lookups or self._lookups
        # A row whose logits are needed must be computed, so its page is left out.
        count = sequence.first_output // self._page_tokens if self.prefix_caching else 0
        while True:
            tables = []
            for group, lookup in zip(self.groups, lookups, strict=False):
                tables.append(group.find_prefix(sequence, count, lookup))
                count = len(tables[-1])
            if self.states:
                count = self.states.longest_snapshot(sequence, count, lookups[-1])
            # A sliding window that serves one length need not serve a shorter one, so all are asked again.
            if len(tables[0]) == count:
                return tables

    def shared_pages(self, sequence: SequenceState, prefix: PageTables) -> int:
        """How many of its pages have been computed before. A hit is shorter if no snapshot is there."""
        if not (self.states and self.prefix_caching):
            return len(prefix[0])
        most = sequence.first_output // self._page_tokens
        return len(self.groups[0].find_prefix(sequence, most, self._lookups[0]))

    def can_admit(
        self,
        sequence: SequenceState,
        prefix: PageTables,
        running: Sequence[SequenceState],
        spare: int = 0,
        without: Sequence[SequenceState] = (),
    ) -> bool:
        """Whether a prompt fits, with `spare` pages left, beside what the running ones have yet to take.

        The pages that only one of `without` holds count as free.
        """
        cached = len(prefix[0]) * self._page_tokens
        for number, (group, table) in enumerate(zip(self.groups, prefix, strict=True)):
            in_use = sum(group.pool.ref_count(page) > 0 for page in table[group.first_needed(cached) :])
            promised = sum(self._yet_to_take(each, number) for each in running if each.num_pending > 1)
            free = group.pool.free + sum(
                group.pool.ref_count(page) == 1 for each in without for page in each.page_tables[number]
            )
            if group.peak_pages(len(sequence.tokens)) - in_use + promised + spare > free:
                return False
        return not self.states or self.states.can_admit(sequence, len(prefix[0]), without)

    def could_fit_beside(self, sequence: SequenceState, others: Sequence[SequenceState]) -> bool:
        """Whether it would fit if only those were running, and they shared no pages."""
        if self.states and len(others) + 2 > self.states.pool.total:
            return False
        return all(
            sum(group.peak_pages(len(each.tokens)) for each in (sequence, *others)) <= group.pool.total
            for group in self.groups
        )

    def admit(self, sequence: SequenceState, prefix: PageTables) -> None:
        if self.states:
            self.states.admit(sequence, len(prefix[0]), self.shared_pages(sequence, prefix))
        sequence.page_tables, sequence.num_computed = prefix, len(prefix[0]) * self._page_tokens
        for group, table, first in self._tables(sequence):
            group.pool.share(table[first:])
            table += group.pool.allocate(group.pages_on_admission(len(sequence.tokens), len(table)))

    def fork(self, sequence: SequenceState) -> None:
        """Takes references for a copy of a running sequence."""
        if self.states:
            self.states.fork(sequence)
        for group, table, first in self._tables(sequence):
            group.pool.share(table[first:])

    def prepare_next_slot(self, sequence: SequenceState, copies: list[PageCopy]) -> bool:
        """Gives the next token a slot that no other sequence shares. Says whether there was room."""
        if sequence.num_computed % self._page_tokens and sequence.request and not self.states:
            return True  # Only beams, which have no `request`, share a page that isn't full.
        index = sequence.num_computed // self._page_tokens
        for number, table in enumerate(sequence.page_tables):
            pool = self.groups[number].pool
            if index < len(table) and pool.ref_count(table[index]) == 1:
                continue
            if not pool.free:
                return False
            [page] = pool.allocate(1)
            if index < len(table):  # Copy on write.
                copies.append(PageCopy(number, table[index], page))
                pool.release([table[index]])
            table[index : index + 1] = [page]
        return not self.states or self.states.prepare(sequence)

    def allocate_slots(self, sequence: SequenceState, end: int, spare: int = 0) -> int:
        """Extends the page tables toward `end`, leaving `spare` pages free. Returns how far they reach."""
        size, tables = self._page_tokens, list(zip(self.groups, sequence.page_tables, strict=True))
        end = min(end, *((len(table) + max(0, group.pool.free - spare)) * size for group, table in tables))
        for group, table in tables:
            table += group.pool.allocate(-(-end // size) - len(table))
        return end

    def advance(self, sequence: SequenceState, start: int) -> None:
        """Caches the pages that a span from `start` filled, and frees those that windows have passed."""
        size = self._page_tokens
        if self.states:
            self.states.advance(sequence, start)
        if start // size == sequence.num_computed // size and not self._has_windows:
            return
        filled = range(start // size, sequence.num_computed // size) if self.prefix_caching else ()
        for group, table, first in self._tables(sequence):
            for index in filled:
                group.pool.cache(table[index], sequence.page_hash(index, size))
            if (passed := group.first_needed(start)) < first:
                group.pool.release(table[passed:first])
                table[passed:first] = [NO_PAGE] * (first - passed)

    def release(self, sequence: SequenceState) -> None:
        if self.states:
            self.states.release(sequence)
        for group, table, first in self._tables(sequence):
            group.pool.release(table[first:])
        sequence.page_tables, sequence.num_computed = [], 0

    def reset_prefix_cache(self) -> None:
        """Running sequences keep their pages."""
        self.scores.clear()
        for pool in self.pools:
            pool.uncache_all()

    def check(self, running: Sequence[SequenceState]) -> None:
        if self.states:
            self.states.check(running)
        for number, group in enumerate(self.groups):
            group.pool.check(page for each in running for page in each.page_tables[number] if page != NO_PAGE)

    def _tables(self, sequence: SequenceState) -> Iterator[tuple[FullAttentionGroup, list[int], int]]:
        """Each group, the sequence's page table in it, and the first index that it still needs."""
        for group, table in zip(self.groups, sequence.page_tables, strict=True):
            yield group, table, group.first_needed(sequence.num_computed)

    def _yet_to_take(self, sequence: SequenceState, number: int) -> int:
        group = self.groups[number]
        held = len(sequence.page_tables[number]) - group.first_needed(sequence.num_computed)
        return max(0, group.peak_pages(len(sequence.tokens)) - held)
