"""Shares a dispatch's items among the workers, so that they all finish together.

IREE lets a worker sleep after 10 microseconds at the end of a dispatch, and waking it makes it late for the
next. So each takes items from its own stretch, then from its neighbours', and then waits here for the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.values import Operand, Value

_LINE = 16
_MOST_WORKERS = 64
_NEIGHBOURS = 4
_MOST_POLLS = 200_000
COUNTER_WORDS = (_MOST_WORKERS + 2) * _LINE
"""At the start of the workspace: a line each for those started, those finished, and every worker's cursor.

They start at zero, and the last worker to finish leaves them so.
"""


@contextmanager
def items(k: Kernel, count: Operand, *, in_order: bool = False) -> Iterator[Value]:
    """Workgroup `x` of `workers` loops over its share. With `in_order`, all take from one queue."""
    counters, workers = k.view("work", "i32"), k.size("workers")
    started, finished, cursors = counters, counters + _LINE, counters + 2 * _LINE
    started.increment()
    stretches = k.lift(1) if in_order else workers
    with k.loop(0, stretches.min(_NEIGHBOURS)) as turn:
        owner = (k.x + turn) % stretches
        first, last = ((owner + end) * count // stretches for end in (0, 1))
        item = Variable(k.zeros("i32"))

        def take() -> Value:
            item.value = (cursors + owner * _LINE).increment() + first.to("i32")
            return item.value < last.to("i32")

        with k.loop_while(take):
            yield item.value.to("index")

    everyone, polls = workers.to("i32"), Variable(k.zeros("i32"))
    is_last = (finished.increment() + 1).equals(everyone)
    with k.when(is_last):
        with k.loop(0, stretches) as owner:
            (cursors + owner * _LINE).store(k.zeros("i32"))
        started.store(k.zeros("i32"))
        finished.store(k.zeros("i32"))
    # Never for a workgroup that has not started, which may need this very thread.
    with k.loop_while(
        lambda: (finished.peek() > 0) & started.peek().equals(everyone) & (polls.value < _MOST_POLLS)
    ):
        polls.value += 1
