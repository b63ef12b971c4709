"""The plans of Triton's steps, read back as the kernels read them."""

import random

import numpy as np

from spurdog.core.bundle import ProgramInterface, RecordingInterface
from spurdog.core.recording import ITEM_WORDS, plan_offsets
from spurdog.core.step import Capabilities, Span
from spurdog.runtime.recorded.plan import Planner

PAGE, SEGMENT = 4, 8


def pages_read(plan, counts):
    """For each row of the step, the page of each key that some item gives it."""
    at, found = plan_offsets(counts, 1), {}
    for kind in ("tiles0", "segments0"):
        items = plan[at[kind] :][: counts[kind] * ITEM_WORDS].reshape(-1, ITEM_WORDS).tolist()
        for first, height, position, table, start, end, *_ in items:
            for row in range(height):
                keys = range(start, min(end, position + row + 1))
                found.setdefault(first + row, []).extend(
                    plan[at["tables"] + table + key // PAGE] for key in keys
                )
    return [found[row] for row in range(len(found))]


def test_each_row_reads_each_of_its_keys_once_as_tables_change_in_place():
    # Segments are so large that a step has room for only a few, and the other rows take their keys whole.
    recording = RecordingInterface((3,), SEGMENT, 2**25, 0, ())
    program = ProgramInterface(
        page_tokens=PAGE, page_bytes=(4,), tile_rows=3, work_words=1, logits_words=1, products_per_second=1,
        samples=True, recording=recording,
    )  # fmt: skip
    planner, dice = Planner(program, Capabilities(9, 64, PAGE, (), 64, 6, 6), [None]), random.Random(0)
    tables, plan = [dice.sample(range(999), 16) for _ in range(6)], np.zeros(planner.max_words, np.int32)
    for _ in range(200):
        dice.choice(tables)[dice.randrange(16)] = dice.randrange(999)
        spans = [
            Span([0] * dice.choice([1, 1, 2, 10]), dice.randrange(54), [table])
            for table in dice.sample(tables, dice.randint(1, 6))
        ]
        assert pages_read(plan, planner.write(spans, plan)) == [
            [span.page_tables[0][key // PAGE] for key in range(span.start + row + 1)]
            for span in spans
            for row in range(len(span.tokens))
        ]
