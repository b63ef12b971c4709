"""Keeps a model's hidden states for its layer for multi-token prediction."""

from collections import defaultdict
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import ProgramInterface
from spurdog.core.step import Span, StepBatch

Rows = NDArray[np.float32]


class HiddenStates:
    """They go by the first cache group's page ids, so a prefix hit brings them too. Only drafts use them."""

    def __init__(self, program: ProgramInterface) -> None:
        shape = self._page_tokens, _ = program.page_tokens, program.hidden_words
        self.page_bytes = 2 * program.page_tokens * program.hidden_words
        self._pages: dict[int, Rows] = defaultdict(lambda: np.zeros(shape, ml_dtypes.bfloat16))

    def keep(self, batch: StepBatch, rows: Rows) -> None:
        """After the model's step."""
        for group, source, target in batch.copies:
            if group == 0:
                self._pages[target][:] = self._pages[source]
        for state, row in zip(self._of(batch), rows, strict=False):
            state[:] = row

    def give(self, batch: StepBatch, rows: Rows) -> None:
        """Before the layer's step."""
        for state, row in zip(self._of(batch), rows, strict=False):
            row[:] = state

    def keep_predicted(self, batch: StepBatch, rows: Rows) -> None:
        """After it. The state that gave a draft token stands in for the model's, until that is computed."""
        end = 0
        for span in batch.spans:
            end += len(span.tokens)
            if span.requests:
                self._at(span, span.start + len(span.tokens))[:] = rows[end - 1]

    def _of(self, batch: StepBatch) -> Iterator[Rows]:
        for span in batch.spans:
            for position in range(span.start, span.start + len(span.tokens)):
                yield self._at(span, position)

    def _at(self, span: Span, position: int) -> Rows:
        index, slot = divmod(position, self._page_tokens)
        return self._pages[span.page_tables[0][index]][slot, :]
