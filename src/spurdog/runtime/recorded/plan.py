"""Writes a batch as the plan that `core.recording` describes."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Extra, ProgramInterface
from spurdog.core.recording import ITEM_WORDS, forward_counts, plan_offsets, power_of_two, row_words
from spurdog.core.step import Capabilities, Span
from spurdog.runtime.row_inputs import RowInputs

Ints = NDArray[np.int32]
_LEAST_WORDS = 1024
_PARTIALS_BYTES = 2**28
_NO_ITEMS = np.zeros((0, ITEM_WORDS), np.int32)


def padded(count: int) -> int:
    """A power of two, or from 64 on, a multiple of a quarter of one."""
    step = 1 << (count - 1).bit_length() if count <= 64 else max(64, 1 << count.bit_length() - 3)
    return count + -count % step


class Planner:
    def __init__(
        self, program: ProgramInterface, limits: Capabilities, windows: Sequence[int | None]
    ) -> None:
        assert program.recording
        self._recording, self._windows, self._page = program.recording, windows, program.page_tokens
        self._has_state, self._sees_ahead = bool(program.state_bytes), limits.whole_prompts
        self._tables: dict[int, tuple[list[int], bytes]] = {}
        each = -(-limits.max_context // program.recording.segment_tokens)
        self.max_segments = min(
            limits.max_num_seqs * each, max(each, _PARTIALS_BYTES // self._recording.segment_bytes)
        )
        """Rows that would need more take their keys whole, which is slower and gives the same bits."""
        self.max_rows, self.max_outputs = padded(limits.max_num_batched_tokens), padded(limits.max_outputs)
        most = max(self.max_rows, self.max_outputs, self.max_segments)
        counts = dict.fromkeys(forward_counts(len(windows)), power_of_two(most))
        tables = len(windows) * limits.max_num_seqs * (limits.max_context // self._page + 1)
        self.max_words = max(
            _LEAST_WORDS, power_of_two(plan_offsets(counts, len(windows))["tables"] + tables)
        )

    def write(self, spans: Sequence[Span], plan: Ints, inputs: RowInputs | None = None) -> dict[str, int]:
        """Gives the padded counts."""
        starts, lengths = _ints([span.start for span in spans]), _ints([len(span.tokens) for span in spans])
        requests = _ints([len(span.requests) for span in spans])
        ends, firsts, groups = starts + lengths, lengths.cumsum() - lengths, len(self._windows)
        span_of, offset = _spread(lengths)
        positions = starts[span_of] + offset
        asking, rank = _spread(requests)
        parts = {"outputs": (firsts + lengths - requests)[asking] + rank}
        if len(span_of) > self.max_rows or len(asking) > self.max_outputs:  # The kernels check no bounds.
            raise ValueError(
                f"A step of {len(span_of)} rows and {len(asking)} outputs is beyond this executor."
            )

        rows = parts["rows"] = np.full((padded(len(span_of)), row_words(groups)), -1, np.int32)
        rows[:, :2], real = 0, rows[: len(span_of)]
        real[:, 0], real[:, 1] = _ints([token for span in spans for token in span.tokens]), positions
        if inputs:
            real[:, 0], parts["extras"] = inputs.tokens(real[:, 0]), inputs.extras
        if self._has_state:
            slots = _ints([slot for span in spans for slot in span.states[1:]])
            # A slot keeps only the last state that is written to it.
            real[:, 2] = np.where(
                (np.diff(slots, append=-1) != 0) | (offset == lengths[span_of] - 1), slots, -1
            )
            parts["spans"] = _columns(4, firsts, lengths, np.array([span.states[0] for span in spans]))

        counts = dict.fromkeys(forward_counts(groups), 0)
        counts |= {
            "rows": len(rows),
            "extras": len(rows) if inputs else 0,
            "outputs": padded(len(asking)),
            "spans": power_of_two(len(spans)) * self._has_state,
        }
        seen = inputs.extras[firsts + lengths - 1, Extra.VISIBLE_END] if inputs else ends
        pages = -(-seen // self._page)
        tables = self._page_tables(spans, (4 * pages).tolist())
        for group in range(groups):
            table_at = group * (len(tables) // groups) + pages.cumsum() - pages
            real[:, 3 + group] = tables[table_at[span_of] + positions // self._page]
            tiles, segments, merges = self._items(group, firsts, starts, ends, table_at)
            for name, items in ((f"tiles{group}", tiles), (f"segments{group}", segments)):
                parts[name], counts[name] = items, power_of_two(len(items))
            parts[f"merges{group}"], counts["merges"] = (
                merges,
                max(counts["merges"], power_of_two(len(merges))),
            )

        offsets = plan_offsets(counts, groups)
        plan[: offsets["tables"]] = 0
        for name, part in (*parts.items(), ("tables", tables)):
            plan[offsets[name] : offsets[name] + part.size] = part.ravel()
        return counts | {"words": max(_LEAST_WORDS, power_of_two(offsets["tables"] + len(tables)))}

    def _page_tables(self, spans: Sequence[Span], sizes: list[int]) -> Ints:
        """Most are as in the last step, and comparing a table is far quicker than converting it."""
        earlier, parts = self._tables, []
        self._tables = known = {}
        for group in range(len(self._windows)):
            for span, size in zip(spans, sizes, strict=True):
                table = span.page_tables[group]
                found = earlier.get(key := id(table))
                if not found or found[0] != table:
                    found = list(table), _ints(table).tobytes()
                known[key] = found
                parts.append(found[1][:size])
        return np.frombuffer(b"".join(parts), np.int32)

    def _items(
        self, group: int, firsts: Ints, starts: Ints, ends: Ints, tables: Ints
    ) -> tuple[Ints, Ints, Ints]:
        """A cache group's tiles, segments and merges."""
        size, height, window = (
            self._recording.segment_tokens,
            self._recording.tile_rows[group],
            self._windows[group],
        )
        lowest = np.maximum(0, ends - window) // size if window else np.zeros_like(ends)
        wanted = np.where(ends - starts == 1, -(-ends // size) - lowest, 0)
        wanted[wanted.cumsum() > self.max_segments] = 0
        span, number = _spread(wanted)
        key, ones = (lowest[span] + number) * size, np.ones_like(span)
        segments = _columns(
            ITEM_WORDS,
            firsts[span],
            ones,
            starts[span],
            tables[span],
            key,
            np.minimum(key + size, ends[span]),
        )
        merges = _columns(4, firsts, wanted.cumsum() - wanted, wanted)[wanted > 0]
        if wanted.all():
            return _NO_ITEMS, segments, merges

        span, number = _spread(np.where(wanted, 0, -(-(ends - starts) // height)))
        position = starts[span] + number * height
        stop = np.minimum(position + height, ends[span])
        last_key = ends[span] if self._sees_ahead else stop
        tiles = _columns(
            ITEM_WORDS,
            firsts[span] + number * height,
            stop - position,
            position,
            tables[span],
            0 * span,
            last_key,
        )
        # The longest go first, so that all end together.
        return tiles[np.argsort(-last_key)], segments, merges


def _ints(values: Sequence[int]) -> Ints:
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)  # Twice as fast as numpy's ways.


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each of `counts.sum()` entries: whose it is, and which of theirs."""
    if counts.min(initial=1) == counts.max(initial=1) == 1:
        return np.arange(len(counts), dtype=np.int32), counts - 1
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]


def _columns(width: int, *columns: Ints) -> Ints:
    table = np.zeros((len(columns[0]), width), np.int32)
    for number, column in enumerate(columns):
        table[:, number] = column
    return table
