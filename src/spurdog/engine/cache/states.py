"""Gives sequences their slots of recurrent state, and keeps snapshots of it for prefix caching.

A state can't be rewound, so a prefix hit must end at a snapshot, and each draft token needs its own slot.
A slot that is cached or shared is never written: the next row reads it and writes to another.
"""

from collections.abc import Sequence

from spurdog.core.step import NO_PAGE
from spurdog.engine.cache.page_pool import Lookup, PagePool
from spurdog.engine.sequence import SequenceState, StateSlots

SNAPSHOT_PAGES = 32
"""A snapshot is kept at every multiple of this, which is 512 tokens."""
MAX_DRAFT_SLOTS = 7
_REWRITTEN_TOKENS = 8
"""A chat's next prompt may lack the end of this one, such as an opening tag for reasoning."""
_FIRST_IDLE_SLOTS = 8


class StateCache:
    def __init__(self, slots: int, page_tokens: int, prefix_caching: bool, saves_memory: bool) -> None:
        self.pool = PagePool(slots, _FIRST_IDLE_SLOTS if saves_memory else None)
        self._page_tokens, self._prefix_caching = page_tokens, prefix_caching

    def longest_snapshot(self, sequence: SequenceState, most: int, lookup: Lookup) -> int:
        """The most pages, up to `most`, after which its state is cached."""
        while most and lookup(sequence.page_hash(most - 1, self._page_tokens)) is None:
            most -= 1
        return most

    def can_admit(self, sequence: SequenceState, pages: int, without: Sequence[SequenceState]) -> bool:
        snapshot = self._lookup(sequence, pages) if pages else None
        freed = sum(self.pool.ref_count(slot) == 1 for each in without for slot in each.state.held)
        return self.pool.free + freed > (snapshot is not None and not self.pool.ref_count(snapshot))

    def admit(self, sequence: SequenceState, pages: int, shared_pages: int) -> None:
        """`shared_pages` are those that it has in common with an earlier prompt."""
        snapshot = self._lookup(sequence, pages) if pages else None
        current = NO_PAGE if snapshot is None else snapshot
        self.pool.share([current] if pages else [])
        ends = sequence.first_output, len(sequence.tokens) - _REWRITTEN_TOKENS
        wanted = {shared_pages, *(end // self._page_tokens for end in ends)}
        sequence.state = StateSlots(current, self.pool.allocate(1)[0], frozenset(wanted))

    def fork(self, sequence: SequenceState) -> None:
        sequence.state = StateSlots(sequence.state.current)
        self.pool.share(sequence.state.held)

    def prepare(self, sequence: SequenceState) -> bool:
        """Gives it a slot to write to. Says whether there was room."""
        state, pool = sequence.state, self.pool
        if state.target != NO_PAGE:
            return True
        # If a grammar's mask is late, the row runs again, so the state before it must survive.
        may_overwrite = pool.ref_count(state.current) == 1 and not sequence.grammar
        if may_overwrite and not (pool.is_cached(state.current) and pool.free):
            pool.uncache(state.current)
            state.target = state.current
        elif pool.free:
            [state.target] = pool.allocate(1)
        return state.target != NO_PAGE

    def draft_slots(self, num_sequences: int) -> int:
        return min(MAX_DRAFT_SLOTS, self.pool.free // num_sequences)

    def plan(self, num_tokens: dict[SequenceState, int], drafts: dict[SequenceState, list[int]]) -> None:
        """Says where each row of a step writes its state. Snapshots get the slots that are left."""
        for sequence, count in num_tokens.items():
            state = sequence.state
            self._release_rows(state)
            state.rows = [state.target] * count + self.pool.allocate(len(drafts.get(sequence, ())))
        for sequence, count in num_tokens.items():
            start = sequence.num_computed
            for pages in reversed(self._page_ends(start, start + count - 1)):
                is_wanted = pages in sequence.state.snapshots or pages % SNAPSHOT_PAGES == 0
                if is_wanted and self.pool.free and self._lookup(sequence, pages) is None:
                    [sequence.state.rows[pages * self._page_tokens - start - 1]] = self.pool.allocate(1)

    def advance(self, sequence: SequenceState, start: int) -> None:
        """Keeps the state after the last row that was accepted, and any snapshots up to it."""
        state, pool = sequence.state, self.pool
        rows = state.rows[: sequence.num_computed - start]
        last_rows = {slot: row for row, slot in enumerate(state.rows)}
        held, replaced = {*state.held, *state.rows} - {rows[-1]}, []
        for pages in self._page_ends(start, sequence.num_computed):
            row = pages * self._page_tokens - start - 1
            if last_rows[rows[row]] == row:
                page_hash = sequence.page_hash(pages - 1, self._page_tokens)
                pool.cache(rows[row], page_hash)
                # Of the others, only the latest is kept. It serves a next turn that includes this reply.
                if pages not in state.snapshots and pages % SNAPSHOT_PAGES:
                    replaced += [state.latest] if state.latest else []
                    state.latest = page_hash if pool.is_cached(rows[row]) else None
        pool.release(sorted(held))
        for page_hash in replaced:
            pool.evict(page_hash)
        state.current, state.target, state.rows = rows[-1], NO_PAGE, []

    def release(self, sequence: SequenceState) -> None:
        self._release_rows(sequence.state)
        self.pool.release(sequence.state.held)
        sequence.state = StateSlots()

    def check(self, running: Sequence[SequenceState]) -> None:
        self.pool.check(slot for each in running for slot in {*each.state.held, *each.state.rows})

    def _release_rows(self, state: StateSlots) -> None:
        self.pool.release(sorted(set(state.rows) - set(state.held)))
        state.rows = []

    def _page_ends(self, start: int, end: int) -> range:
        """The counts of whole pages that are reached after `start` and by `end`."""
        return range(
            start // self._page_tokens + 1, end // self._page_tokens + 1 if self._prefix_caching else 0
        )

    def _lookup(self, sequence: SequenceState, pages: int) -> int | None:
        return self.pool.lookup(sequence.page_hash(pages - 1, self._page_tokens))
