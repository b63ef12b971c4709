"""Real exports give transformers' tokens, however they are scheduled."""

import json
import shutil
import struct

import numpy as np
import pytest
from fastapi.testclient import TestClient
from runtime.sharktank.exports import GREEDY, OPTIONS, PROMPTS, tokens_of
from safetensors.numpy import save_file

import spurdog
from spurdog import ConfigError
from spurdog.runtime.sharktank.module import Cache

EXACT = ["plain", "topk", pytest.param("raw", marks=pytest.mark.exhaustive)]
LONG = [(5 * n + 1) % 250 for n in range(111)]
NEWER_FIELDS = [
    "has_prefill_position",
    "logits_normalization",
    "top_k",
    "kv_cache_dtype",
    "paged_kv_block_size_elements_per_device",
]


@pytest.mark.parametrize("name", EXACT)
def test_the_expected_tokens_alone_and_in_a_crowd(exports, name):
    with exports.load(name) as llm:
        assert [llm.generate(prompt, **OPTIONS).token_ids for prompt in PROMPTS] == GREEDY
        assert tokens_of(llm, PROMPTS * 5) == GREEDY * 5


@pytest.mark.parametrize("name", EXACT)
def test_the_expected_tokens_under_preemption(exports, name):
    with exports.load(name, device_block_count=5) as llm:
        assert tokens_of(llm, PROMPTS * 2) == GREEDY * 2
        stats = llm.stats()
        assert stats.preemptions and (stats.kv_pages_total, stats.kv_pages_used) == (5, 0)


def test_chunks_and_a_reused_prefix(exports, calls):
    with exports.load("topk", chunk_block_size=1) as llm:
        calls.clear()
        assert tokens_of(llm, PROMPTS[2:]) == GREEDY[2:]
        assert [table[1] for name, _, table in calls if name == "prefill_bs2"] == [2, 3, 4]
        again = llm.generate(PROMPTS[2], **OPTIONS)
        assert (again.token_ids, again.usage.cached_tokens) == (GREEDY[2], 32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("topk", {"prefix_caching": False}),
        ("plain", {}),
        pytest.param("raw", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_no_prefix_is_reused_if_it_is_off_or_the_export_cannot(exports, name, options):
    with exports.load(name, **options) as llm:
        assert [llm.generate(PROMPTS[2], **OPTIONS).usage.cached_tokens for _ in range(2)] == [0, 0]


def test_no_call_passes_the_declared_shapes_at_the_end_of_the_context(exports, calls):
    prompts = [LONG[:105], LONG[:90], [7, *LONG[:100]], LONG, PROMPTS[0]]
    with exports.load("plain") as llm:
        expected = tokens_of(llm, prompts)
    assert list(map(len, expected)) == [7, 22, 11, 1, 24]
    with exports.load("topk", device_block_count=200) as llm:
        assert llm.max_context == 112 and llm.info.kv_cache_tokens == 200 * 16
        # The second time, the prompts resume from their last pages.
        assert tokens_of(llm, prompts) == tokens_of(llm, prompts) == expected
        with pytest.raises(spurdog.RequestError, match="context is 112"):
            llm.generate([*LONG, 1])
    widths = [table[1] for _, _, table in calls]
    assert (min(widths), max(widths)) == (2, 7)


def test_a_call_is_lent_only_its_own_pages(exports, monkeypatch):
    lent, view = [], Cache.view
    monkeypatch.setattr(Cache, "view", lambda cache, pages: lent.append(pages) or view(cache, pages))
    with exports.load("plain", device_block_count=1000) as llm:
        assert tokens_of(llm, PROMPTS * 3) == GREEDY * 3
    assert max(lent) <= 1 + 2 * 4  # The padding page, and two rows of up to 61 tokens.


def test_the_mlir_bounds_the_context_whatever_the_config_says(exports, tmp_path):
    with exports.load("plain", config=exports.config("plain", tmp_path / "c.json", max_seq_len=4096)) as llm:
        assert llm.max_context == 112


@pytest.mark.exhaustive
def test_f16_softmax_final_logits_and_several_batch_sizes(exports, calls):
    # In the other prompts' replies, the best two logits come closer than f16 can tell.
    with exports.load("plain") as plain, exports.load("half") as half:
        expected = plain.generate(PROMPTS[1], **OPTIONS).logprobs
        calls.clear()
        assert half.generate(PROMPTS[1], **OPTIONS).logprobs == pytest.approx(expected, abs=0.03)
        assert {name for name, _, _ in calls} == {"prefill_bs3", "decode_bs1"}
        assert tokens_of(half, PROMPTS * 3)[1::3] == [GREEDY[1]] * 3
        assert "decode_bs4" in {name for name, _, _ in calls}


@pytest.mark.parametrize("name", [*EXACT, pytest.param("half", marks=pytest.mark.exhaustive)])
def test_the_module_supplies_what_an_old_config_lacks(exports, tmp_path, name):
    with exports.load(name, config=exports.config(name, tmp_path / "old.json", without=NEWER_FIELDS)) as llm:
        assert tokens_of(llm)[1] == GREEDY[1]


def test_a_top_k_export_samples_and_ranks_its_known_logits(exports):
    with exports.load("plain") as plain, exports.load("topk") as topk:
        [whole], [known] = (
            llm.generate(PROMPTS[1], max_tokens=1, top_logprobs=4, ignore_eos=True).top_logprobs
            for llm in (plain, topk)
        )
        assert dict(known) == pytest.approx(dict(whole), abs=0.01)
        drawn = {
            topk.generate(PROMPTS[1], max_tokens=1, temperature=9, seed=n).token_ids[0] for n in range(40)
        }
        assert drawn == dict(whole).keys()


@pytest.mark.parametrize("name", ["plain", "topk"])
def test_a_beams_copied_pages_give_the_logprobs_of_its_tokens(exports, name):
    with exports.load(name) as llm, exports.load("plain") as plain:
        best = llm.generate(PROMPTS[0], num_beams=3, max_tokens=14)
        for beam in (best, *best.alternatives):
            prompt = PROMPTS[0] + beam.token_ids[:-1]
            [top] = plain.generate(prompt, max_tokens=1, top_logprobs=4, ignore_eos=True).top_logprobs
            assert beam.logprobs[-1] == pytest.approx(dict(top)[beam.token_ids[-1]], abs=0.01)


def test_a_vmfb_runs_as_it_is_and_mlir_is_compiled_once(exports, vmfb, tmp_path, capsys):
    capsys.readouterr()
    for source in (
        shutil.copy(vmfb, tmp_path / "a.vmfb"),
        shutil.copy(exports.folder / "plain.mlir", tmp_path),
    ):
        with exports.load("plain", source) as llm:
            assert tokens_of(llm) == GREEDY
    assert "Compiling" not in capsys.readouterr().err


def write_gguf(tensors, path):
    header, data = b"GGUF" + struct.pack("<I2Q", 3, len(tensors), 0), b""
    for name, tensor in tensors.items():
        header += struct.pack("<Q", len(name)) + name.encode()
        header += struct.pack("<I2QIQ", 2, *reversed(tensor.shape), 0, len(data))
        data += tensor.tobytes()
    path.write_bytes(header + bytes(-len(header) % 32) + data)


@pytest.mark.parametrize("first", ["gguf", "safetensors"])
def test_weights_in_several_files_of_other_formats(exports, tensors, tmp_path, first):
    embedding = {"token_embd.weight": tensors.pop("token_embd.weight")}
    write_gguf(embedding if first == "gguf" else tensors, tmp_path / "a.gguf")
    save_file(tensors if first == "gguf" else embedding, tmp_path / "b.safetensors")
    larger = tmp_path / "tokenizer.json"
    shutil.copy(exports.folder / "tokenizer.json", larger)
    add_token(larger)
    files = {"tokenizer": larger, "tokenizer_config": exports.folder / "tokenizer_config.json"}
    with exports.load("topk", parameters=[tmp_path / "a.gguf", tmp_path / "b.safetensors"], **files) as llm:
        assert tokens_of(llm) == GREEDY
        # The module would read past its embedding.
        with pytest.raises(spurdog.RequestError, match="it has 256 tokens"):
            llm.generate([256])


def add_token(path):
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"]["extra"] = 256
    path.write_text(json.dumps(tokenizer))


def test_one_sequences_nan_does_not_reach_the_next(exports, tensors, tmp_path):
    tensors["token_embd.weight"][251] = np.nan
    save_file(tensors, tmp_path / "nan.safetensors")
    with exports.load("plain", parameters=tmp_path / "nan.safetensors", device_block_count=3) as llm:
        with pytest.raises(spurdog.EngineError):
            llm.generate([251] * 40, max_tokens=1)
        assert tokens_of(llm, PROMPTS[:2]) == GREEDY[:2]


@pytest.mark.parametrize("name", ["plain", "topk"])
def test_over_http(exports, name):
    with exports.load(name) as llm, TestClient(spurdog.create_app(llm)) as http:
        body = {"input_ids": PROMPTS * 2, "sampling_params": {"max_completion_tokens": 24}}
        assert http.post("/generate", json=body | {"return_input_ids": True}).json() == GREEDY * 2
        reply = http.post("/v1/completions", json={"prompt": PROMPTS[0], **OPTIONS}).json()
        assert reply["choices"][0]["text"] == llm.detokenize(GREEDY[0])


@pytest.mark.parametrize(
    ("name", "option", "words"),
    [
        ("topk", {"logprobs": 5}, "top 4"),
        ("topk", {"top_k": 5}, "top 4"),
        ("raw", {"logprobs": 1}, "log_softmax"),
    ],
)
def test_what_an_export_cannot_honour_is_a_400(exports, name, option, words):
    with exports.load(name) as llm, TestClient(spurdog.create_app(llm)) as http:
        reply = http.post("/v1/completions", json={"prompt": PROMPTS[0], **option})
        assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_the_steps_limits_are_honoured_or_refused(exports):
    with exports.load("topk", max_num_batched_tokens=20, max_num_seqs=1) as llm:
        assert tokens_of(llm) == GREEDY
        assert llm.stats().steps >= sum(map(len, GREEDY))
    with pytest.raises(ConfigError, match="max_num_batched_tokens must be at least"):
        exports.load("plain", max_num_batched_tokens=20)
