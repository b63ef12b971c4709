"""A program's MLIR, with its kernels' bodies kept apart until IREE has lowered the host's side.

Dozens of IREE's passes for the host walk every op of every kernel. Showing them a call in place of each body
takes two fifths off a CPU's compile, and the machine code is the same.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

BODY_PREFIX = "body."
_DECLARATION = re.compile(rf"func\.func private @{re.escape(BODY_PREFIX)}.*")
_CALL = re.compile(rf"(?:func\.)?call @{re.escape(BODY_PREFIX)}(\w+)\((.*?)\).*")
_VALUE = re.compile(r"%\w+")


@dataclass(frozen=True)
class Body:
    arguments: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class ModuleSource:
    text: str
    bodies: Mapping[str, Body] = field(default_factory=dict)
    """By the kernel's symbol."""

    def inline_bodies(self, lowered: str) -> str:
        """Replaces each call in `lowered`, which is what IREE has made of `text`, with its body."""
        left = dict(self.bodies)

        def inline(call: re.Match[str]) -> str:
            body = left.pop(call[1])
            operands = dict(zip(body.arguments, call[2].split(", "), strict=True))
            return _VALUE.sub(lambda name: operands.get(name[0], name[0]), body.text)

        whole = _CALL.sub(inline, _DECLARATION.sub("", lowered))
        assert not left, f"IREE merged or dropped the kernels {sorted(left)}."
        return whole
