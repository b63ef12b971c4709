"""The forward pass over a backend, and how kernels are shared."""

import re
from dataclasses import replace

import pytest
from checkpoints import TINY
from families import FAMILIES
from modern_families import MODERN

from spurdog import ConfigError
from spurdog.compiler.backends.portable_gpu.backend import PortableGpuBackend
from spurdog.compiler.build import generate
from spurdog.compiler.targets import PORTABLE, gpu_target
from spurdog.core.layouts import BF16, INT4, INT8, PackedModel
from spurdog.models import identify


def kernels(model, target=PORTABLE):
    return re.findall(r"stream.executable private @(\w+)", generate(model, target)[0].text)


def packed(config, weights="int8"):
    return PackedModel.preset(identify(config)[1], weights)


@pytest.mark.parametrize("target", [PORTABLE, gpu_target("vulkan", None, None)], ids=lambda each: each.name)
@pytest.mark.parametrize("family", ["llama", "gemma3", "smollm3"])
def test_layers_that_differ_only_in_window_or_rope_share_their_kernels(family, target):
    names = kernels(packed(FAMILIES[family] | {"num_hidden_layers": 8}), target)
    assert "attention" in names and {name for name in names if name[-1].isdigit()} <= {"add_norm_2"}


def test_a_layer_with_another_layout_gets_its_own_variant_of_that_kernel_alone():
    spec = identify(TINY)[1]
    usual = PackedModel(spec, dict.fromkeys(packed(TINY).layouts, INT4))
    mixed = replace(usual, layouts=usual.layouts | {"1.up": INT8})
    assert sorted(kernels(mixed)) == sorted([*kernels(usual), "gate_up_2"])


def test_tensors_of_one_matrix_must_agree_on_the_encoding_of_their_input():
    with pytest.raises(ValueError, match=r"0\.qkv"):
        replace(model := packed(TINY), layouts=model.layouts | {"0.key": BF16})


def test_what_a_backend_lacks_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(PortableGpuBackend, "features", frozenset({"attention", "mlp"}))
    with pytest.raises(ConfigError, match=r"experts, gated_delta_net.*portable GPU backend lacks"):
        PortableGpuBackend(packed(MODERN["qwen3_next"]))
    monkeypatch.setattr(PortableGpuBackend, "layouts", frozenset({INT8}))
    with pytest.raises(ConfigError, match="needs the layout bf16"):
        PortableGpuBackend(packed(TINY, "bf16"))


@pytest.mark.parametrize("target", [PORTABLE, gpu_target("vulkan", None, None)], ids=lambda each: each.name)
@pytest.mark.parametrize("family", ["qwen3_next", "gemma4, experts", "deepseek_v3", "granitemoehybrid"])
def test_more_layers_need_no_more_kernels(family, target):
    spec = identify(MODERN[family])[1]
    some, more = (PackedModel.preset(replace(spec, layers=spec.layers * n), "int8") for n in (2, 5))
    assert kernels(some, target) == kernels(more, target)
