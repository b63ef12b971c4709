"""An adapter as its file has it, and how its modules map to a model's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spurdog.core.errors import ModelError
from spurdog.core.lora import MAX_RANK
from spurdog.core.parameters import Tensor
from spurdog.core.spec import Branch, GatedDeltaNet, ModelSpec
from spurdog.models.common.family import Sources
from spurdog.weights.names import Place, locate
from spurdog.weights.reader import Floats

_BY_VALUE_HEAD = ("delta_value", "mixer_gate", "delta_beta", "time_step")


class LowRank(NamedTuple):
    """It adds b @ a to a weight."""

    a: Floats
    b: Floats


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    modules: Mapping[str, LowRank]
    sources: Sources
    prefixes: tuple[str, ...] = ("",)
    interleaved_rope: bool = False
    adapt: Callable[[Branch], Branch] = lambda branch: branch
    """These two are as in `Gguf`."""


def check_module(adapter: str, name: str, a: Floats, b: Floats) -> None:
    if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
        raise ModelError(
            f"In {adapter}, {name:.200} has A of {list(a.shape)} and B of {list(b.shape)}, so it is not "
            "plain LoRA on a linear layer. Merge the adapter into its base."
        )
    if len(a) > MAX_RANK:
        raise ModelError(
            f"In {adapter}, {name:.200} has rank {len(a):,}. The limit is {MAX_RANK}. "
            "Merge the adapter into its base."
        )
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ModelError(f"In {adapter}, {name:.200} holds NaN or infinity. The adapter is damaged.")


def match_modules(adapter: StoredAdapter, spec: ModelSpec) -> dict[Tensor, LowRank]:
    """Raises `ModelError` unless every module that changes anything can be applied."""
    names = {
        f"{name.removeprefix(prefix)}.weight": name
        for name in adapter.modules
        for prefix in adapter.prefixes
        if name.startswith(prefix)
    }
    tensors = dict.fromkeys(tensor for matrix in spec.lora_matrices for tensor in matrix.weights)
    if not {tensor.role for tensor in tensors} <= adapter.sources.keys():
        raise ModelError(f"{adapter.name} is for another family of models. Serve it with its own base.")

    def misfits(places: Mapping[Tensor, Place]) -> dict[str, Place]:
        found = ((place.names[0], place) for place in places.values() if place.names[0] in names)
        return {name: place for name, place in found if _shape(adapter.modules[names[name]]) != place.shape}

    # One name may stand for a tensor or for a stack, and only its shape says which.
    not_stacks = misfits(locate(adapter.sources, spec, names.__contains__, tensors))
    places = locate(adapter.sources, spec, lambda name: name in names and name not in not_stacks, tensors)
    for name, place in misfits(places).items():
        raise ModelError(
            f"In {adapter.name}, {names[name]} is {list(_shape(adapter.modules[names[name]]))}, but this "
            f"model's is {list(place.shape)}. Serve the adapter with its own base."
        )
    used = {tensor: names[place.names[0]] for tensor, place in places.items() if place.names[0] in names}
    applied = set(used.values())
    for name, (a, b) in adapter.modules.items():
        if name not in applied and a.any() and b.any():
            raise ModelError(
                f"{adapter.name} changes {name:.200}, but adapters are applied only to the linear layers of "
                "this model's attention, recurrent mixers and MLPs. Check its base, or merge it into that."
            )
    if not used:
        raise ModelError(f"{adapter.name} changes none of this model's layers. Check the file, and its base.")
    return {
        tensor: _rearranged(adapter, spec, tensor, places[tensor], adapter.modules[name])
        for tensor, name in used.items()
    }


def _shape(module: LowRank) -> tuple[int, int]:
    return len(module.b), module.a.shape[1]


def _rearranged(
    adapter: StoredAdapter, spec: ModelSpec, tensor: Tensor, place: Place, module: LowRank
) -> LowRank:
    a, b = module.a, module.b[place.rows(range(tensor.shape[0]))[1]]
    if adapter.interleaved_rope and tensor.role in ("query", "key"):
        size = dict(spec.attentions)[tensor.layer or 0].head_dim
        b = b.reshape(-1, size // 2, 2, len(a)).swapaxes(1, 2).reshape(b.shape)
    mixer = dict(spec.recurrent_layers).get(tensor.layer or 0)
    if isinstance(mixer, GatedDeltaNet):
        given = adapter.adapt(replace(mixer, tiled_heads=False))
        assert isinstance(given, GatedDeltaNet)
        if given.tiled_heads != mixer.tiled_heads:
            tiled = np.arange(mixer.num_value_heads).reshape(mixer.num_key_heads, -1).T.ravel()
            order = tiled if mixer.tiled_heads else np.argsort(tiled)
            if tensor.role in _BY_VALUE_HEAD:
                b = b.reshape(len(order), -1)[order].reshape(b.shape)
            elif tensor.role == "mixer_output":
                a = a.reshape(len(a), len(order), -1)[:, order].reshape(a.shape)
    return LowRank(a, b)
