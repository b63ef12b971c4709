"""The `work` buffer, in which a step keeps its activations. Sizes are in 32-bit words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from spurdog.compiler.backends.common.plan import LINE, Plan
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.layouts import ActivationEncoding
from spurdog.core.parameters import GROUP, groups
from spurdog.core.spec import ModelSpec, Norm


@dataclass(frozen=True)
class Section:
    """Equal sections are the same memory, so every layer reuses them."""

    name: str
    words: int
    """For each row."""


@dataclass(frozen=True)
class Floats:
    """For each row, `size` f32 that lie together."""

    section: Section
    size: int
    start: int = 0

    def part(self, start: int, size: int) -> "Floats":
        return replace(self, size=size, start=self.start + start)


@dataclass(frozen=True)
class Activations:
    """A matmul's input, in its backend's form."""

    section: Section
    encoding: ActivationEncoding
    norm: Norm | None = None
    """The norm that it is made with, if it is made from the residual stream."""


class BaseWorkspace(ABC):
    """A section gets its place when a kernel first uses it."""

    fixed_words = 0
    """Those before the sections, which don't grow with the rows."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.hidden_groups = spec, groups(spec.hidden_size)
        count = 3 * self.hidden_groups if spec.is_encoder else groups(spec.vocab_size)
        self.logits_words = count * GROUP + LINE
        self.words = 0
        """Of all the sections so far, for each row."""
        self._starts: dict[Section, int] = {}

    def start_of(self, section: Section) -> int:
        if section not in self._starts:
            self._starts[section] = self.words
            self.words += section.words + -section.words % LINE
        return self._starts[section]

    def floats(self, name: str, size: int) -> Floats:
        # An odd number of cache lines, so that the rows don't compete for one cache set.
        return Floats(Section(name, groups(size) * GROUP + LINE), size)

    @abstractmethod
    def activations(
        self, name: str, size: int, encoding: ActivationEncoding, norm: Norm | None = None
    ) -> Activations:
        """Room for a matmul's input of `size` values."""


class BaseStep(Plan, ABC):
    """A kernel's view of the plan and of the workspace."""

    def __init__(self, k: Kernel, workspace: BaseWorkspace) -> None:
        super().__init__(k, workspace.spec)
        self._start_of, self._fixed_words = workspace.start_of, workspace.fixed_words
        self.pitch = k.size("rows") | 1
        """The rows that a section has room for. It is odd for the same reason."""

    @abstractmethod
    def residual(self, row: Value, group: Value) -> Pointer: ...

    def section(self, section: Section, element: str = "f32") -> Pointer:
        return self._kernel.view("work", element) + self._fixed_words + self.pitch * self._start_of(section)

    def row(self, floats: Floats, row: Operand) -> Pointer:
        return self.section(floats.section) + self._kernel.lift(row) * floats.section.words + floats.start
