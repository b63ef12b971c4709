"""LoRA adapters against PEFT, and against their own solo runs."""

import gc
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from adapters import CASES, IN_GGUFS, PLAIN, adapter_tensors, write_adapter, write_base
from checkpoints import TINY, write_checkpoint
from encoders import write_encoder
from gguf import GGMLQuantizationType as Kind
from ggufs import BLOCKY, write_gguf
from stepping import HERE, TOKENS, marked

from spurdog import LLM, ClosedError, ConfigError, ModelError, RequestError

REFERENCES = Path(__file__).parents[1] / "reference"
REFERENCE, PROMPT = np.load(REFERENCES / "lora.npz"), TOKENS[:20].tolist()
GREEDY = {"temperature": 0, "ignore_eos": True, "top_logprobs": 8}
LLAMAS = [name for name, (family, _) in CASES.items() if family == "llama"]


def error(llm, case, **options):
    """Of the likeliest tokens' logprobs, as a share of the spread of PEFT's."""
    tokens, logprobs = zip(
        *llm.generate(PROMPT, max_tokens=1, **GREEDY, **options).top_logprobs[0], strict=True
    )
    return np.abs(REFERENCE[case][list(tokens)] - logprobs).max() / np.ptp(REFERENCE[case])


def bits(result):
    return result.top_logprobs


def check_against_peft(folder, case, limit, **options):
    """A short context gives Phi-3 the RoPE that transformers uses for a short prompt."""
    base = write_base(folder / "base", case)
    with LLM(
        base, loras={"a": write_adapter(folder / "a", base, CASES[case][1])}, max_context=64, **options
    ) as llm:
        assert error(llm, case, lora="a") < limit < error(llm, case) / 2


def check_solo_bits(base, folder, tokens=12, **options):
    """Requests for three adapters and for the base, together and in small steps, against each alone."""
    loras = {
        name: write_adapter(folder / name, base, CASES[name][1]) for name in ("plain", "patterns", "regex")
    }
    requests = [
        (TOKENS[: 3 + 7 * n].tolist(), lora) for n, lora in enumerate([*loras, None, "plain", "plain"])
    ]
    with LLM(base, loras=loras, prefix_caching=False, max_num_batched_tokens=23, **options) as llm:
        solo = [
            bits(llm.generate(prompt, lora=lora, max_tokens=tokens, **GREEDY)) for prompt, lora in requests
        ]
        before = llm.stats().steps
        handles = [llm.submit(prompt, lora=lora, max_tokens=tokens, **GREEDY) for prompt, lora in requests]
        assert [bits(handle.read_all()[0]) for handle in handles] == solo
        assert llm.stats().steps - before < len(requests) * tokens
    return requests[3][0], solo[3]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"), "plain")


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    with tarfile.open(REFERENCES / "adapters.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def llm(base):
    with LLM(base, weights="bf16", enable_lora=True, speculate="off") as llm:
        yield llm


@pytest.mark.parametrize("case", LLAMAS)
def test_each_setting_matches_peft(llm, base, tmp_path, case):
    llm.load_lora("a", write_adapter(tmp_path, base, CASES[case][1]))
    assert error(llm, case, lora="a") < 0.002 < error(llm, case) / 10


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", marked([[name] for name in CASES if name not in LLAMAS], matrix=["gemma4", "shared expert"])
)
def test_other_families_match_peft(tmp_path, case):
    check_against_peft(tmp_path, case, 0.004, weights="bf16")


@pytest.mark.parametrize("target", [HERE[0].name, pytest.param(HERE[-1].name, marks=pytest.mark.exhaustive)])
def test_int8_is_close_to_peft(tmp_path, target):
    check_against_peft(tmp_path, "patterns", 0.02, target=target)


@pytest.mark.exhaustive
def test_the_portable_gpu_kernels_match_peft_and_keep_solo_bits(base, tmp_path, vulkan):
    check_against_peft(tmp_path, "patterns", 0.02, device="vulkan")
    check_solo_bits(base, tmp_path, 4, device="vulkan")


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in LLAMAS)) for name in IN_GGUFS]
)
def test_llama_cpps_form_of_an_adapter_matches_peft(ggufs, tmp_path, case):
    with LLM(
        write_base(tmp_path, case), weights="bf16", loras={"a": ggufs / f"{case}.gguf"}, max_context=64
    ) as llm:
        assert error(llm, case, lora="a") < 0.004


@pytest.mark.exhaustive
def test_a_peft_adapter_on_a_quantized_gguf_is_close_to_its_checkpoints(tmp_path):
    base = write_checkpoint(tmp_path / "base", BLOCKY)
    loras = {"a": write_adapter(tmp_path / "a", base)}
    found = []
    for model in (base, write_gguf(tmp_path / "m.gguf", kind=lambda _: Kind.Q8_0)):
        with LLM(model, loras=loras) as llm:
            found += [
                llm.generate("A spurdog is a shark", max_tokens=0, prompt_logprobs=0, lora=each)
                for each in ("a", None)
            ]
    ours, plain, gguf, _ = (np.array(each.prompt_logprobs[1:]) for each in found)
    assert abs(ours - gguf).mean() < abs(ours - plain).mean() / 10


@pytest.mark.parametrize("weights", ["int8", pytest.param("int4", marks=pytest.mark.exhaustive)])
def test_requests_share_steps_with_their_solo_bits_and_the_bases_are_unchanged(base, tmp_path, weights):
    prompt, expected = check_solo_bits(base, tmp_path, weights=weights)
    with LLM(base, weights=weights) as plain:
        assert bits(plain.generate(prompt, max_tokens=12, **GREEDY)) == expected


def test_no_page_is_shared_between_adapters_or_versions(llm, base, tmp_path):
    def cached(lora):
        return llm.generate(TOKENS[:40].tolist(), max_tokens=1, lora=lora).usage.cached_tokens

    for name in "ab":
        llm.load_lora(name, write_adapter(tmp_path, base))
    assert [cached(lora) for lora in (None, "a", "b", None, "a", "b")] == [0, 0, 0, 32, 32, 32]
    llm.load_lora("a", write_adapter(tmp_path, base, seed=1), replace=True)
    assert cached("a") == 0


def test_a_running_request_keeps_its_adapter_through_loads_and_unloads(
    llm, gate, base, tmp_path, monkeypatch
):
    monkeypatch.setattr("spurdog.store.programs.compile_program", None)
    first, other = (write_adapter(tmp_path / str(seed), base, seed=seed) for seed in range(2))
    llm.load_lora("a", first)
    handle = llm.submit(PROMPT, lora="a", max_tokens=9, **GREEDY)
    for number in range(4):
        gate.allow(1)
        gate.wait_until_held()
        llm.load_lora(str(number), other)
        if not number:
            llm.unload_lora("a")
            gc.collect()
    gate.open()
    with pytest.raises(RequestError, match=r"no LoRA adapter named 'a'. These are: 0, 1, 2, 3"):
        llm.generate(PROMPT, lora="a")
    llm.load_lora("a", first)
    assert bits(handle.read_all()[0]) == bits(llm.with_lora("a").generate(PROMPT, max_tokens=9, **GREEDY))


def test_an_unloaded_adapters_memory_is_reused(llm, base, tmp_path):
    adapter, sizes = write_adapter(tmp_path, base), []
    for _ in range(6):
        llm.load_lora("a", adapter)
        llm.unload_lora("a")
        sizes.append(llm._loras.size)
    assert len(set(sizes)) == 1


def test_an_adapter_given_as_the_model_finds_its_base(base, tmp_path):
    with LLM(write_adapter(tmp_path, base), weights="bf16") as llm:
        assert (llm.name, llm.loras) == (str(tmp_path), ())
        assert error(llm, "plain") < 0.002
    with pytest.raises(ModelError, match=r"The base of .* There is no folder /nowhere.*--lora"):
        LLM(write_adapter(tmp_path, base, PLAIN | {"base_model_name_or_path": "/nowhere"}))


@pytest.mark.exhaustive
def test_an_encoder_takes_an_adapter(tmp_path):
    base = write_encoder(tmp_path / "base")
    config = {"r": 8, "lora_alpha": 32, "target_modules": ["query", "value"]}
    with LLM(base, loras={"a": write_adapter(tmp_path / "a", base, config)}) as llm, LLM(base) as plain:
        assert np.array_equal(llm.embed("hello"), plain.embed("hello"))
        assert not np.allclose(llm.with_lora("a").embed("hello"), plain.embed("hello"), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("target_parameters", ["experts.down_proj"]),
        ("trainable_token_indices", [1]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [4]),
        ("peft_type", "IA3"),
        ("a_later_peft_option", 1),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name_before_the_base_is_read(
    base, tmp_path, name, value
):
    with pytest.raises(ModelError, match=f"sets {name} to"):
        LLM("/nowhere", loras={"a": write_adapter(tmp_path, base, PLAIN | {name: value})})


_Q = "base_model.model.model.layers.0.self_attn.q_proj"
_HEAD = {
    "base_model.model.lm_head.lora_A.weight": (8, 72),
    "base_model.model.lm_head.lora_B.weight": (300, 8),
}


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        (_HEAD, {"target_modules": ".*"}, "changes lm_head"),
        (
            {"base_model.model.model.embed_tokens.lora_embedding_A": (8, 300)},
            {},
            "embed_tokens.lora_embedding_A",
        ),
        ({f"{_Q}.lora_magnitude_vector": (480,)}, {}, "lora_magnitude_vector"),
        ({f"{_Q}.lora_A.weight": (8, 64)}, {}, r"q_proj is \[480, 64\], but this model's is \[480, 72\]"),
        ({f"{_Q}.lora_A.weight": (4, 72)}, {}, "not plain LoRA"),
        (
            {f"{_Q}.lora_A.weight": (513, 72), f"{_Q}.lora_B.weight": (480, 513)},
            {"target_modules": ".*0.*q_proj"},
            "limit is 512",
        ),
        ({}, {"r": 4}, "has rank 8, but adapter_config.json says 4"),
        ({}, {"lora_alpha": "high"}, "adapter_config.json, 'lora_alpha' is 'high'"),
        ({}, {"lora_alpha": 1e300}, "NaN or infinity"),
        ({}, {"target_modules": "(q_proj"}, "a pattern is malformed"),
        ({}, {"target_modules": ["nothing"]}, "changes none of this model's layers"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(llm, base, tmp_path, shapes, config, message):
    tensors = adapter_tensors(base, PLAIN) | {
        name: np.ones(shape, np.float32) for name, shape in shapes.items()
    }
    with pytest.raises(ModelError, match=message):
        llm.load_lora("a", write_adapter(tmp_path, base, PLAIN | config, tensors=tensors))
    assert llm.loras == ()


def test_a_config_as_windows_saves_it_gives_the_same(llm, base, tmp_path):
    config = write_adapter(tmp_path, base) / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n"
    )
    llm.load_lora("a", str(tmp_path))
    assert error(llm, "plain", lora="a") < 0.002


def test_mistakes_in_calling_are_explained(llm, base, ggufs, tmp_path, tiny_model):
    adapter = write_adapter(tmp_path / "a", base)
    llm.load_lora("a", adapter)
    with pytest.raises(ConfigError, match="loaded already"):
        llm.load_lora("a", adapter)
    with pytest.raises(ConfigError, match="printable"):
        llm.load_lora("a\n", adapter)
    with pytest.raises(ModelError, match=r"has no adapter_config.json"):
        llm.load_lora("b", base)
    with pytest.raises(ModelError, match="not a LoRA adapter"):
        llm.load_lora("b", write_gguf(tmp_path / "m.gguf"))
    with pytest.raises(ModelError, match=r"Serve the adapter with its own base|Check its base"):
        llm.load_lora("b", ggufs / "phi3.gguf")
    with pytest.raises(ModelError, match=r"is a LoRA adapter. Serve its base"):
        LLM(ggufs / "plain.gguf")
    with pytest.raises(ModelError, match="unclear whether the adapter has been merged"):
        LLM(shutil.copytree(adapter, write_checkpoint(tmp_path / "both", TINY), dirs_exist_ok=True))
    with LLM(tiny_model) as plain:
        with pytest.raises(ConfigError, match="enable_lora"):
            plain.load_lora("a", adapter)
        with pytest.raises(RequestError, match="None is loaded"):
            plain.generate("Hello", lora="a")
    llm.close()
    with pytest.raises(ClosedError):
        llm.load_lora("b", adapter)
