"""Fetches the pages that attention will read next. They are scattered, so the CPU can't guess them."""

from collections.abc import Callable

from spurdog.compiler.backends.common.plan import LINE
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Value


class PagePrefetcher:
    """It takes a line from each page in turn, since memory is read fastest from several places at once."""

    def __init__(self, k: Kernel, pages: int, words: int, steps: int) -> None:
        """`pages` is a power of two, and `words` is what is read of each. About `steps` fetch them all."""
        self._k, self._pages, self._lines = k, pages, words // LINE * pages
        self._at_once = min(pages, 1 << max(0, (self._lines // steps).bit_length() - 1))
        self._starts, self._next = k.scratch("i64", pages), Variable(k.zeros("i32"))

    def start(self, page: Callable[[Value], Pointer], is_wanted: Value) -> None:
        """`page` gives the nth page's start in the pool."""
        k = self._k
        with k.loop(0, self._pages) as number:
            start = page(number)
            assert start.base is not None
            (self._starts + number).store((start.base + start.offset).to("i64"))
        self._next.value = k.zeros("i32").where(is_wanted, self._lines)

    def step(self) -> None:
        with self._k.when(self._next.value < self._lines):
            self._fetch()

    def finish(self) -> None:
        with self._k.loop_while(lambda: self._next.value < self._lines):
            self._fetch()

    def _fetch(self) -> None:
        number = self._next.value.to("index")
        line = self._k.view("pool", "i32") + number // self._pages * LINE
        for n in range(self._at_once):
            (line + (self._starts + number % self._pages + n).index()).prefetch()
        self._next.value += self._at_once
