"""What rows are given besides their tokens: the plan's `Extra` words, and input embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import EXTRA_WORDS, Extra
from spurdog.core.images import Floats
from spurdog.core.spec import ModelSpec
from spurdog.core.step import Span
from spurdog.runtime.devices.base import Buffer

Ints = NDArray[np.int32]


class RowInputs(NamedTuple):
    extras: Ints
    embeddings: Sequence[Floats] = ()
    """They follow one another in the buffer, after its row of zeros."""
    pad_token: int = 0

    def tokens(self, tokens: Ints) -> Ints:
        return np.where(self.extras[:, Extra.EMBEDDING] > 0, np.int32(self.pad_token), tokens)

    def visible_end(self, row: int) -> int:
        return int(self.extras[row, Extra.VISIBLE_END])

    def write_embeddings(self, buffer: Buffer) -> None:
        if self.embeddings:
            rows = np.concatenate(self.embeddings)
            buffer.write(rows[0].nbytes, rows.view(np.uint8).ravel())


def embeddings_bytes(spec: ModelSpec, rows: int) -> int:
    return 4 * (rows + 1) * spec.embedding_width


def row_inputs(spans: Sequence[Span], spec: ModelSpec) -> RowInputs | None:
    if not spec.has_extras:
        return None
    starts, lengths, adapters = np.array([(span.start, len(span.tokens), span.adapter) for span in spans]).T
    firsts = lengths.cumsum() - lengths
    positions = np.arange(lengths.sum()) + (starts - firsts).repeat(lengths)
    extras = np.zeros((len(positions), EXTRA_WORDS), np.int32)
    extras[:, Extra.ADAPTER], extras[:, Extra.VISIBLE_END] = adapters.repeat(lengths), positions + 1
    rope, embeddings, slot = extras[:, Extra.POSITIONS : Extra.POSITIONS + 3], list[Floats](), 1
    rope[:] = positions[:, None]
    for span, first in zip(spans, firsts.tolist(), strict=True):
        end, to_row = span.start + len(span.tokens), first - span.start
        # A decoding row needs only the last.
        for run in span.images[-1:] if span.images and span.images[-1].end <= span.start else span.images:
            after = slice(max(span.start, min(run.end, end)) + to_row, end + to_row)
            rope[after] = (positions[after] + (run.rope_end - run.end))[:, None]
            if (low := max(run.start, span.start)) >= (high := min(run.end, end)):
                continue
            rows, within = slice(low + to_row, high + to_row), np.arange(low, high) - run.start
            rope[rows] = run.rope_start + np.stack([0 * within, *np.divmod(within, run.width)], 1)
            extras[rows, Extra.EMBEDDING] = np.arange(slot, slot + len(within)) * spec.embedding_width
            if spec.images and spec.images.bidirectional:
                extras[rows, Extra.VISIBLE_END] = run.end
            assert run.image.embeddings is not None
            embeddings.append(run.image.embeddings[run.first + within])
            slot += len(within)
    return RowInputs(extras, embeddings, spec.images.pad_token if spec.images else 0)
