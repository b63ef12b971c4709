"""Work stealing: shares a dispatch's work items among the workers, so that they all finish together.

IREE lets a worker sleep after 10 microseconds at the end of a dispatch, and waking it makes it late for the
next. So each takes items from its own range, then steals from its neighbours', and then spins at a barrier.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spurdog.compiler.backends.common.plan import LINE
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.bundle import MAX_WORKERS

_NEIGHBOURS = 4
_MAX_POLLS = 200_000
ENOUGH_ITEMS = MAX_WORKERS
"""A kernel that would have fewer work items for one row can split them."""
ITEMS_PER_WORKER = 4
"""It does so while the workers would have fewer than this each."""
_SPLIT_COUNTERS = (MAX_WORKERS + 2) * LINE
COUNTER_WORDS = _SPLIT_COUNTERS + ITEMS_PER_WORKER * MAX_WORKERS
"""At the start of the workspace: a cache line each for two counts of workers and for every worker's cursor,
then a word for each item that is split.

They start at zero, and the last worker to finish leaves them so.
"""


def split_counter(k: Kernel, item: Value) -> Pointer:
    return k.view("work", "i32") + _SPLIT_COUNTERS + item


@contextmanager
def last_to_finish(k: Kernel, counter: Pointer, parts: Operand) -> Iterator[None]:
    """Its body runs for only the last of an item's parts, and sees what they have all written."""
    with k.when(counter.increment().to("index").equals(parts - 1)):
        counter.store(k.zeros("i32"))
        yield


@contextmanager
def work_items(
    k: Kernel, count: Operand, *, in_order: bool = False, then: Callable[[], None] | None = None
) -> Iterator[Value]:
    """Workgroup `x` of `workers` loops over its share. With `in_order`, all take from one queue.

    The last worker to finish runs `then`, which sees what all have written. That saves a dispatch.
    """
    counters, workers = k.view("work", "i32"), k.size("workers")
    started, finished, cursors = counters, counters + LINE, counters + 2 * LINE
    started.increment()
    ranges = k.lift(1) if in_order else workers
    with k.loop(0, ranges.min(_NEIGHBOURS)) as turn:
        owner = (k.x + turn) % ranges
        first, last = ((owner + end) * count // ranges for end in (0, 1))
        item = Variable(k.zeros("i32"))

        def take() -> Value:
            item.value = (cursors + owner * LINE).increment() + first.to("i32")
            return item.value < last.to("i32")

        with k.loop_while(take):
            yield item.value.to("index")

    everyone, polls = workers.to("i32"), Variable(k.zeros("i32"))
    is_last = (finished.increment() + 1).equals(everyone)
    with k.when(is_last):
        if then:
            then()
        with k.loop(0, ranges) as owner:
            (cursors + owner * LINE).store(k.zeros("i32"))
        started.store(k.zeros("i32"))
        finished.store(k.zeros("i32"))
    # Never for a workgroup that has not started, which may need this very thread.
    with k.loop_while(
        lambda: (
            (finished.load_volatile() > 0)
            & started.load_volatile().equals(everyone)
            & (polls.value < _MAX_POLLS)
        )
    ):
        polls.value += 1
