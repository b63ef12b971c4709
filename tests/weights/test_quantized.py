import json
from functools import partial

import numpy as np
import pytest
import quantized_checkpoints as writers
from arm import arm_errors, needs_arm
from checkpoints import TINY, write_checkpoint
from families import FAMILIES, family_tensors
from quantized_checkpoints import E2M1, FORMATS, compressed_config, gptq_config, llama, quantize, resized
from stepping import ALIKE, HERE, TOKENS, all_logits, assert_batch_invariant, marked, row_errors, running

from spurdog import ModelError
from spurdog.models import identify
from spurdog.store.importing import LoadOptions, from_folder
from spurdog.store.manifest import read_manifest
from spurdog.store.prepare import prepare
from spurdog.weights.checkpoint import Checkpoint
from spurdog.weights.prediction import predicted_layouts

DOWN = "model.layers.0.mlp.down_proj"
WIDENED = {
    "gptq, desc_act": "4-bit GPTQ with activation order",
    "gptq, 3 bits": "3-bit GPTQ",
    "gptq, 2 bits": "2-bit GPTQ",
    "w4a16, actorder": "4-bit compressed-tensors with activation order",
}


def write_both(folder, config, saved, floats):
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    return (
        write_checkpoint(folder / "quantized", config, shards=2, tensors=saved),
        write_checkpoint(folder / "floats", plain, tensors=floats),
    )


def pack(folder, weights=None, memory=None):
    return from_folder(folder, LoadOptions(weights, memory, None))


def decoded(rows, layout):
    """By the definition of a layout."""
    scales, *zero_points = (
        each.astype(np.float32).repeat(layout.factors[0].inputs, 1) for each in rows.factors
    )
    if layout.table:
        return E2M1[rows.codes] * 2 ** (scales - 127)
    if layout.is_float:
        return rows.codes.view("float8_e4m3fn").astype(np.float32) * scales
    return (
        rows.codes.astype(np.float32) - (zero_points[0] if zero_points else 2 ** (layout.bits - 1))
    ) * scales


def kept_roles(quantized, floats):
    """Checks that both hold the same values, and gives the roles that keep their codes."""
    ours, theirs, kept = Checkpoint(quantized), Checkpoint(floats), set()
    for matrix in ours.spec.matrices:
        for tensor in matrix.weights:
            # In the last matrix of a stack, and cutting through words and blocks.
            rows = slice(tensor.shape[0] - tensor.shape[0] // tensor.count * 3 // 4 - 1, tensor.shape[0])
            np.testing.assert_array_equal(ours.read(tensor, rows), expected := theirs.read(tensor, rows))
            if layout := ours.stored_layout(tensor):
                np.testing.assert_array_equal(decoded(ours.read_quantized(tensor, rows), layout), expected)
                kept.add(tensor.role)
    requantized = [next(pack(folder, "bf16").glob("*.irpa")).read_bytes() for folder in (quantized, floats)]
    assert requantized[0] == requantized[1]
    return kept


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values_and_its_size_or_says_that_it_was_widened(name, tmp_path):
    config, saved, floats = llama(name)
    quantized, plain = write_both(tmp_path, config, saved, floats)
    kept, manifest = kept_roles(quantized, plain), read_manifest(pack(quantized))
    sizes = manifest.model.parameter_sizes
    assert list(manifest.fields["widened"]) == ([WIDENED[name]] if name in WIDENED else [])
    assert predicted_layouts(quantized).parameter_sizes == sizes
    if name not in WIDENED:
        assert kept >= {"gate", "up", "down"}
        size = sum(sizes[matrix.name] for matrix in manifest.model.spec.matrices if "down" in matrix.name)
        assert 0.9 < size / sum(values.nbytes for key, values in saved.items() if DOWN in key) < 1.1


_EXPERTS = {"expert_gate", "expert_up", "expert_down"}
_SMALL_BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}, partial(writers.fp8, block=(16, 32))


@pytest.mark.parametrize(
    ("family", "settings", "writer", "ending", "kept"),
    [
        ("qwen3_moe", gptq_config(group_size=32), partial(writers.gptq, group=32), "_proj.weight", _EXPERTS),
        ("granitemoe", *_SMALL_BLOCKS, "put_linear.weight", _EXPERTS),
        ("granitemoe", *FORMATS["fp8, static"], "put_linear.weight", _EXPERTS),
        ("qwen3_vl_moe", *_SMALL_BLOCKS, "_proj", set()),
        ("qwen3_vl", *FORMATS["w4a16"], "up_proj.weight", {"up"}),
        ("qwen3_next", *FORMATS["awq"], "in_proj_qkvz.weight", set()),
        ("deepseek_v3", *_SMALL_BLOCKS, ("kv_b_proj.weight", "with_mqa.weight"), set()),
    ],
)
def test_experts_fused_tensors_and_wrappers_keep_their_values(
    family, settings, writer, ending, kept, tmp_path
):
    def chosen(name):
        return name.endswith(ending) and "o_proj" not in name

    config, tensors = resized(family)
    if family == "qwen3_next":  # Its head sizes are no widths of the model.
        config, tensors = writers.MODERN[family], writers.modern_tensors(family)
    assert any(map(chosen, tensors))
    quantized, plain = write_both(tmp_path, *quantize(config, tensors, settings, writer, chosen))
    assert kept_roles(quantized, plain) >= kept


def test_gptq_of_gpt2_is_not_transposed_again(tmp_path):
    def transposing(name, weight):
        parts, floats = writers.gptq(name, weight.T, group=-1)
        return parts, floats.T

    config, tensors = FAMILIES["gpt2"], family_tensors("gpt2")
    model = quantize(
        config, tensors, gptq_config(group_size=-1), transposing, lambda n: "attn.c_proj.weight" in n
    )
    kept_roles(*write_both(tmp_path, *model))


@pytest.mark.parametrize(
    ("name", "target"),
    marked([("mixed", target) for target in (*HERE, "vulkan")], matrix=ALIKE)
    + marked([(name, HERE[0]) for name in ("mxfp4", "awq", "gptq")], [HERE[0]], ["awq"]),
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.exhaustive
def test_a_quantized_model_gives_the_logits_of_its_floats(name, target, tmp_path, request):
    quantized, plain = write_both(tmp_path, *(writers.gpt_oss() if name == "mxfp4" else llama(name)))
    assert kept_roles(quantized, plain) & {"down", "expert_down"}
    logits, chosen = [], request.getfixturevalue(target) if target == "vulkan" else target
    for bundle in (prepare(plain, "bf16"), prepare(quantized, None, chosen)):
        with running(bundle) as executor:
            logits.append(all_logits(executor, TOKENS[:40]))
    assert bundle.model.weight_format == "int4"
    assert bundle.model.parameter_sizes == predicted_layouts(quantized).parameter_sizes
    assert np.median(row_errors(logits[1], logits[0])) < 0.02
    if name == "mixed" and target != "vulkan":
        assert_batch_invariant(bundle, rounds=1)


@needs_arm
def test_arm_computes_a_quantized_model_as_this_machine_does(tmp_path):
    assert arm_errors(write_both(tmp_path, *llama("mixed"))[0], None, tmp_path).mean() < 0.02


def test_modelopts_own_file_stands_for_a_quantization_config(tmp_path):
    config, saved, _ = llama("modelopt")
    settings = config.pop("quantization_config")
    write_checkpoint(tmp_path, config, tensors=saved)
    with pytest.raises(ModelError, match="is float8_e4m3fn, which its config"):
        pack(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert read_manifest(pack(tmp_path)).model.weight_format == "fp8"


@pytest.mark.parametrize(
    ("name", "words"),
    [("awq", "int4 weights take 7 MB.*a smaller model"), ("fp8", "fp8 weights take 13 MB.*int4")],
)
def test_the_memory_check_needs_only_the_config(name, words, tmp_path):
    config = writers.LLAMA | {"intermediate_size": 16384, "quantization_config": FORMATS[name][0]}
    write_checkpoint(tmp_path, config, tensors={"unread": np.zeros(1)})
    with pytest.raises(ModelError, match=words):
        pack(tmp_path, memory=7_100_000 if name == "awq" else 8_000_000)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with version 'gemv'"),
        (gptq_config(checkpoint_format="marlin"), "'marlin'"),
        (gptq_config(is_marlin_format=True), "is_marlin_format"),
        (gptq_config(dynamic={"+:.*": {"bits": 5}}), "bits 5"),
        (compressed_config("nvfp4-pack-quantized"), "nvfp4"),
        (compressed_config() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_config() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
    ],
)
def test_other_methods_are_refused_by_name(settings, words):
    with pytest.raises(ModelError, match=f"{words}.* is not supported"):
        identify(TINY | {"quantization_config": settings})


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("awq", "qzeros", None, "qzeros' is missing"),
        ("awq", "scales", lambda values: values * np.nan, "NaN"),
        ("gptq", "qzeros", lambda values: values + 1, "should be symmetric"),
        ("gptq", "g_idx", lambda values: values + 1, "must give a group"),
        ("gptq, desc_act", "g_idx", None, "g_idx' is missing"),
        ("w8a16", "weight_zero_point", None, "has no zero points"),
        ("w4a16", "weight_shape", lambda values: values * 2, "doesn't fit"),
        ("fp8", "weight_scale_inv", None, "weight_scale' is missing"),
        ("fp8", "weight_scale_inv", lambda values: values[:1], r"has \[1, 2\] scales"),
        ("fp8", "weight", lambda values: np.full_like(values, np.nan), "NaN"),
        ("fp8", "weight", lambda values: values.astype(np.float32), "weight_scale_inv.*doesn't call for"),
    ],
)
def test_an_inconsistent_file_is_refused(name, part, change, words, tmp_path):
    config, saved, _ = llama(name)
    values = saved.pop(f"{DOWN}.{part}")
    saved |= {f"{DOWN}.{part}": change(values)} if change else {}
    with pytest.raises(ModelError, match=words):
        pack(write_checkpoint(tmp_path, config, tensors=saved))
