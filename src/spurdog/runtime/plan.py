"""Writes a batch as the plan that a bundle's program reads. `ProgramInterface` describes it."""

from array import array
from typing import NamedTuple

import numpy as np

from spurdog.core.bundle import EXTRA_WORDS, ProgramInterface
from spurdog.core.step import StepBatch
from spurdog.runtime.row_inputs import RowInputs


class PlanCounts(NamedTuple):
    rows: int
    outputs: int
    tiles: int
    spans: int


def write_plan(
    batch: StepBatch, program: ProgramInterface, inputs: RowInputs | None = None
) -> tuple["array[int]", PlanCounts]:
    page_tokens, tile_rows = program.page_tokens, program.tile_rows
    plan, outputs, spans, tables = (array("i") for _ in range(4))
    tiles, rows = [], 0
    for span in batch.spans:
        count = len(span.tokens)
        end = span.start + count
        positions = range(span.start, end)
        pages = [[table[position // page_tokens] for position in positions] for table in span.page_tables]
        states = [span.states[1:]] if program.state_bytes else []
        for row in zip(span.tokens, positions, *pages, *states, strict=True):
            plan.extend(row)
        spans.extend((rows, count, span.states[0] if states else 0))
        starts, seen = [], inputs.visible_end(rows + count - 1) if inputs else end
        for table in span.page_tables:
            tables.append(end)
            starts.append(len(tables))
            tables.extend(table[: -(-seen // page_tokens)])
        for first in range(0, count, tile_rows):
            height = min(tile_rows, count - first)
            tiles.append(((span.start + first + height) * (height + 4), rows + first, height, starts))
        rows += count
        outputs.extend(range(rows - len(span.requests), rows))
    if inputs:
        words = np.hstack([np.frombuffer(plan, np.int32).reshape(rows, -1), inputs.extras])
        words[:, 0] = inputs.tokens(words[:, 0])
        plan = array("i", words.tobytes())
    plan += outputs + spans
    tables_at = len(plan) + (2 + len(program.page_bytes)) * len(tiles)
    # The costliest tiles go first, so that the threads finish together.
    for _, first, height, starts in sorted(tiles, reverse=True):
        plan.extend((first, height, *[tables_at + start for start in starts]))
    return plan + tables, PlanCounts(rows, len(outputs), len(tiles), len(batch.spans))


def max_plan_words(program: ProgramInterface, rows: int, outputs: int, spans: int, context: int) -> int:
    groups = len(program.page_bytes)
    return (
        rows * (2 * (3 + groups) + EXTRA_WORDS)
        + outputs
        + spans * (3 + groups * (context // program.page_tokens + 2))
    )
