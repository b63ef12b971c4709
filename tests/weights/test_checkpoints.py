import json

import numpy as np
import pytest
import torch_files
from checkpoints import ROPE_CASES, TINY, random_tensors, write_checkpoint
from encoders import modules
from stepping import REFERENCE

from spurdog import ModelError
from spurdog.models import identify
from spurdog.store.importing import LoadOptions, from_folder
from spurdog.store.prepare import prepare

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("case", ROPE_CASES)
def test_rope_is_read_as_transformers_reads_it(case):
    config = {key: value for key, value in TINY.items() if key != "rope_theta"} | ROPE_CASES[case]
    [(_, attention), _] = identify(config)[1].attentions
    np.testing.assert_allclose(
        [*attention.rope.frequencies, attention.rope.attention_factor], REFERENCE[f"rope {case}"], rtol=1e-5
    )


def test_absent_sizes_take_transformers_defaults():
    [(_, attention), _] = identify(TINY | {"head_dim": None, "num_key_value_heads": None})[1].attentions
    assert (attention.head_dim, attention.num_kv_heads) == (12, 6)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported.*llama"),
        ({"model_type": ["llama"]}, "not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"model_type": "olmo3", "rope_scaling": {"type": "linear", "factor": 2}}, "transformers ignores"),
        ({"model_type": "olmo3", "rope_parameters": {"rope_theta": 1e3}}, "transformers ignores"),
        ({"hidden_act": "relu6"}, "'relu6' is not supported"),
        ({"hidden_size": "72"}, "'hidden_size' is '72'"),
        ({"num_hidden_layers": 0}, "whole number from 1"),
        ({"num_key_value_heads": 4}, "evenly"),
        ({"head_dim": 25}, "even"),
        ({"head_dim": 2**24}, "from 1 to 4,096"),
        ({"quantization_config": {"quant_method": "hqq"}}, "method 'hqq' is not supported"),
        (
            {"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}},
            "quantization method",
        ),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 2}}, "ignores"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e3}}}, "by layer type"),
        ({"rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 2}}, "out of range"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "is a Qwen2ForRewardModel"),
        ({"auto_map": {"AutoModel": "own.LlamaEncoderModel"}}, "auto_map.*LlamaEncoderModel"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
    ],
)
def test_a_config_that_cant_be_honoured_is_refused(change, words):
    with pytest.raises(ModelError, match=words):
        identify(TINY | change)


def test_a_copy_of_transformers_own_class_is_no_remote_code():
    assert identify(TINY | {"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}}) == identify(TINY)


def test_gpt2s_sizes_may_have_the_usual_names():
    spec = identify({"model_type": "gpt2", "n_layer": 5, "num_hidden_layers": 3, "num_attention_heads": 4})[1]
    assert (len(spec.layers), spec.attentions[0][1].num_heads, spec.hidden_size) == (3, 4, 768)


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}


@pytest.mark.parametrize(
    ("change", "context"),
    [
        ({"rope_scaling": _YARN}, 1600),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 1.5}}, 768),
        ({"rope_scaling": _YARN | {"original_max_position_embeddings": 64}}, 512),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 1024),
        ({"rope_scaling": _YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}}, 512),
        ({"model_type": "olmo3", "rope_parameters": {"full_attention": _YARN}}, 1600),
        ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}}, 512),
    ],
)
def test_a_rope_factor_extends_the_context(change, context):
    assert identify(TINY | change)[1].max_context == context


def packed(folder, weights=None):
    return (from_folder(folder, LoadOptions(weights, None, None)) / "weights.irpa").read_bytes()


def test_a_head_of_its_own_wins_over_a_config_that_says_tied(tiny_model, tmp_path):
    write_checkpoint(tmp_path, TINY | {"tie_word_embeddings": True}, tensors=random_tensors(TINY))
    assert prepare(tmp_path).model == prepare(tiny_model).model
    assert packed(tmp_path) == packed(tiny_model)


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_matrix_is_packed_once_under_either_name(tmp_path, keeps_embedding):
    tensors = random_tensors(tied := TINY | {"tie_word_embeddings": True})
    tensors["lm_head.weight"] = (tensors.get if keeps_embedding else tensors.pop)("model.embed_tokens.weight")
    usual = write_checkpoint(tmp_path / "usual", tied)
    assert packed(write_checkpoint(tmp_path / "other", tied, tensors=tensors)) == packed(usual)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.norm.bias",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_a_tensor_that_would_change_the_result_is_not_left_out(tmp_path, name):
    config = TINY | {"tie_word_embeddings": name != "lm_head.bias", "architectures": None}
    write_checkpoint(tmp_path, config, tensors=random_tensors(config) | {name: np.ones(4, np.float32)})
    with pytest.raises(ModelError, match=name):
        packed(tmp_path)


def test_other_tensors_are_left_out_and_named_unless_they_are_buffers(tiny_model, tmp_path, caplog):
    extra = dict.fromkeys(["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.weight"], np.ones(4))
    extra["model.layers.0.self_attn.o_proj.bias"] = np.zeros(72)
    assert packed(write_checkpoint(tmp_path, tensors=random_tensors(TINY) | extra)) == packed(tiny_model)
    assert "'v_head.weight' and 0 more" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "adapter_config.json.*has been merged"),
        ("modules.json", modules("Transformer", "Router"), "modules Transformer, Router"),
        (
            "1_Pooling/config.json",
            {"pooling_mode": "lasttoken"},
            "embedding model, but it lacks modules.json",
        ),
    ],
)
def test_a_file_that_makes_it_another_model_is_refused_even_once_cached(tmp_path, name, content, words):
    packed(write_checkpoint(tmp_path))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ModelError, match=words):
        packed(tmp_path)


def test_the_weights_are_in_the_file_that_transformers_would_take(tiny_model, tmp_path):
    write_checkpoint(tmp_path, shards=2, tensors={name: -each for name, each in random_tensors(TINY).items()})
    (tmp_path / "pytorch_model.bin").write_text("never opened")
    negated = packed(tmp_path)
    assert packed(write_checkpoint(tmp_path)) == packed(tiny_model) != negated
    assert packed(write_checkpoint(tmp_path, TINY | {"transformers_weights": INDEX})) == negated


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
@pytest.mark.parametrize(
    ("hidden", "heads", "intermediate"), [(96, 6, 64), (64, 1, 33), (30, 5, 7), (32, 16, 96)]
)
def test_any_sizes_pack_alike_from_rows_and_from_columns(tmp_path, weights, hidden, heads, intermediate):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "head_dim": hidden // heads}
    config = TINY | sizes | {"num_attention_heads": heads, "num_key_value_heads": heads}
    tensors = random_tensors(config)
    columns_first = {name: np.asfortranarray(values) for name, values in tensors.items()}
    other = write_checkpoint(tmp_path / "columns", config)
    (other / "model.safetensors").unlink()
    torch_files.save(other / "pytorch_model.bin", columns_first)
    assert packed(write_checkpoint(tmp_path / "rows", config), weights) == packed(other, weights)


def test_shards_give_the_same_weights(tiny_model, tmp_path):
    sharded = prepare(write_checkpoint(tmp_path, shards=3))
    assert sharded.weights.read_bytes() == prepare(tiny_model).weights.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])],
    ids=["missing", "truncated"],
)
def test_a_bad_shard_is_named(tmp_path, damage):
    damage(write_checkpoint(tmp_path, shards=3) / "model-2-of-3.safetensors")
    with pytest.raises(ModelError, match=r"model-2-of-3\.safetensors"):
        prepare(tmp_path)


def test_an_index_cant_point_outside_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}))
    with pytest.raises(ModelError, match="files beside it"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda values: None, "has the tensor lm_head.weight"),
        (lambda values: values[:-1], r"is \[299, 72\].*\[300, 72\]"),
        (lambda values: values.astype(np.int8), "unquantized"),
        (lambda values: np.full(values.shape, np.nan, np.float32), "NaN"),
        (lambda values: np.full(values.shape, 1e12, np.float32), "damaged"),
    ],
)
def test_a_bad_tensor_is_refused(tmp_path, change, words):
    tensors = random_tensors(TINY)
    if (changed := change(tensors.pop("lm_head.weight"))) is not None:
        tensors["lm_head.weight"] = changed
    with pytest.raises(ModelError, match=words):
        prepare(write_checkpoint(tmp_path, tensors=tensors))
