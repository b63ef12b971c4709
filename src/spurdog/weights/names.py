"""Finds a spec's tensors in a file, by a table like `Family.tensors`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from spurdog.core.parameters import Tensor
from spurdog.core.spec import Branch, ModelSpec, Parallel
from spurdog.models.common.family import Mtp, Source, Sources

_EXPERT = "{expert}"
# What comes before a module's name depends on the class that the model was saved from.
PREFIXES = (
    "model.",
    "",
    "transformer.",
    "backbone.",
    "bert.",
    "roberta.",
    "mpnet.",
    "nomic_bert.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
    "model.text_model.",
)


@dataclass(frozen=True)
class Place:
    """A stored tensor has `parts` runs of `stride` rows. This one has `height` rows of each, from `start`."""

    source: Source
    names: tuple[str, ...]
    """One stored tensor, or one for each expert."""
    shape: tuple[int, ...]
    """What each should have, once its leading axes are merged."""
    start: int
    height: int
    stride: int

    def rows(self, rows: range) -> tuple[str, NDArray[np.intp]]:
        """The stored tensor that has some rows of one matrix, and which of its rows they are."""
        file_rows = self.shape[0] // self.stride * self.height
        part, row = np.divmod(np.arange(rows.start, rows.stop) % file_rows, self.height)
        return self.names[rows.start // file_rows], part * self.stride + self.start + row


def locate(
    sources: Sources, spec: ModelSpec, exists: Callable[[str], bool], tensors: Iterable[Tensor] | None = None
) -> dict[Tensor, Place]:
    """By default, all the spec's. A tensor that the file lacks gets the first of its names."""
    order, last = {role: number for number, role in enumerate(sources)}, len(spec.layers) - 1
    stacks: dict[str, dict[Tensor, Source]] = {}
    for tensor in sorted(spec.tensors if tensors is None else tensors, key=lambda tensor: order[tensor.role]):
        listed, layer = sources.get(tensor.name, sources[tensor.role]), tensor.layer or 0
        options = []
        for source in _options(listed):
            module = source.module.format(layer, previous=layer - 1, last=last, expert=_EXPERT)
            options.append((module + getattr(source, tensor.part), source))
        name, source = next((each for each in options if exists(each[0].format(expert=0))), options[0])
        stacks.setdefault(name, {})[tensor] = source

    owners = {
        tensor: branch
        for layer, branch in spec.branches + (spec.mtp.branches if spec.mtp else [])
        if not isinstance(branch, Parallel)
        for parameter in branch.parameters(layer, spec.hidden_size)
        for tensor in parameter.tensors
    }
    return {
        tensor: place
        for name, stack in stacks.items()
        for tensor, place in _stacked(name, stack, owners).items()
    }


def _stacked(name: str, stack: dict[Tensor, Source], owners: Mapping[Tensor, Branch]) -> dict[Tensor, Place]:
    first = next(iter(stack))
    names = tuple(name.format(expert=n) for n in range(first.count)) if _EXPERT in name else (name,)
    turns = [source.parts(owners[tensor]) for tensor, source in stack.items() if source.parts]
    parts = max(turns, default=first.count)
    shapes = {
        tensor: (tensor.count * tensor.shape[1], tensor.shape[0] // tensor.count)
        if source.transposed_heads
        else tensor.shape
        for tensor, source in stack.items()
    }
    stride, start, places = sum(shape[0] // parts for shape in shapes.values()), 0, {}
    for tensor, shape in shapes.items():
        stored = stride * parts // len(names), *shape[1:]
        places[tensor] = Place(stack[tensor], names, stored, start, shape[0] // parts, stride)
        start += shape[0] // parts
    return places


def with_mtp_sources(sources: Sources, spec: ModelSpec, names: Mtp) -> Sources:
    """Adds those of `spec.mtp`."""
    assert spec.mtp
    found = dict(sources)
    for role in ("projection", "embedding_norm", "hidden_norm", "final_norm"):
        found[f"mtp_{role}"] = getattr(names, role)
    for (layer, block), scope in zip(spec.mtp.blocks, (names.attention, names.mlp), strict=True):
        for parameter in block.parameters(layer, spec.hidden_size):
            for tensor in parameter.tensors:
                options = _options(sources[tensor.role])
                found[tensor.name] = tuple(
                    replace(each, module=each.module.replace("layers.{}", scope)) for each in options
                )
    return found


def unread_keys(sources: Sources, spec: ModelSpec) -> set[str]:
    """Files may still have the key and value modules of layers that share another's."""
    modules = [_options(sources[role])[0].module for role in ("key", "value", "key_norm") if role in sources]
    layers = [layer for layer, attention in spec.attentions if attention.kv_source is not None]
    return {f"{module}.weight".format(layer) for module in modules for layer in layers}


def _options(listed: str | Source | tuple[str | Source, ...]) -> list[Source]:
    return [
        Source(each) if isinstance(each, str) else each
        for each in (listed if isinstance(listed, tuple) else [listed])
    ]
