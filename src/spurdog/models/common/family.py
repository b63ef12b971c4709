"""What a family's file declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.core.spec import Branch, ModelSpec
from spurdog.models.common.config import Config


@dataclass(frozen=True)
class Source:
    """Where a file keeps a role's tensors, if a module's name doesn't say it all."""

    module: str
    weight: str = ".weight"
    bias: str = ".bias"
    """With `weight`, what follows the module in a tensor's name."""
    parts: Callable[[Any], int] | None = None
    """From the branch: how many times the roles that share the module take turns, such as once for each head.

    By default it is once for each matrix of a stack.
    """
    transposed: bool | None = False
    """Whether its last two axes are swapped. None means that its shape says."""
    transposed_heads: bool = False
    """Whether each head's rows are the transpose of that head's matrix."""
    convert: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None


Sources = Mapping[str, str | Source | tuple[str | Source, ...]]
"""The module for each role, or for one tensor such as "0.attention_norm". Of several, the first that exists.

`{}` is the layer's number, `{previous}` the one before, and `{last}` the model's last. `{expert}` says that
each expert has its own tensor. Roles with the same module are stacked in it, in the order of the table.
"""


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp stores a family. Its tensors' names and most of its metadata are the same for all."""

    architecture: str | tuple[str, ...]
    config: Callable[[Config], Mapping[str, Any]] = lambda metadata: {}
    """The fields of config.json that are particular to the family, from the file's metadata.

    Keys have lost the architecture's prefix, and a tensor's name gives its number of rows.
    """
    interleaved_rope: bool = False
    """Whether the converter reorders the query and key weights so that RoPE's partners are adjacent."""
    local_rope: bool = False
    """Whether sliding-window layers have a RoPE of their own, which the file's scaling leaves alone."""
    tensors: Sources = field(default_factory=dict)
    """Those whose names are not the usual ones."""
    adapt: Callable[[Branch], Branch] = lambda branch: branch
    """Gives a branch the order in which the converter leaves its weights."""

    @property
    def architectures(self) -> tuple[str, ...]:
        return (self.architecture,) if isinstance(self.architecture, str) else self.architecture


@dataclass(frozen=True)
class Mtp:
    """Where a checkpoint may keep a layer for multi-token prediction. `{}` is the model's count of layers."""

    attention: str = "layers.{}"
    mlp: str = "layers.{}"
    """With `attention`, what takes the place of "layers.{}" in the names of that block's tensors."""
    projection: str = "layers.{}.eh_proj"
    embedding_norm: str = "layers.{}.enorm"
    hidden_norm: str = "layers.{}.hnorm"
    final_norm: str = "layers.{}.shared_head.norm"


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    read_spec: Callable[[Config], ModelSpec]
    tensors: Sources
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""
    gguf: Gguf | None = None
    wrappers: Mapping[str, bool] = field(default_factory=dict)
    """Multimodal types that have it under `text_config`, and whether each ties its head by default."""
    norm_offset: float = 0.0
    """Added to every norm's weight, but a gated norm's."""
    transposed: bool = False
    """Whether the layers' matrices are stored as [inputs, outputs]."""
    position_offset: Callable[[Config], int] = lambda config: 0
    """Unused rows at the start of the position embedding."""
    reads_per_layer_config: bool = False
    mtp: Mtp | None = None

    def with_defaults(self, fields: Mapping[str, Any]) -> Config:
        return Config({**self.defaults, **fields})
