"""Requests from `LLM` down to the kernels, with two steps in flight."""

import json
import re

import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from families import write_family
from gpus import cases, on_gpu
from server.harness import wait_until
from stepping import TOKENS

from spurdog import LLM

BYTES = (TOKENS % 256).tolist()
SEEDED = {"temperature": 0.8, "top_p": 0.9, "seed": 3, "ignore_eos": True, "max_tokens": 6}
SMALL = TINY | {"num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), SMALL)


@pytest.fixture(scope="module")
def llm(folder):
    with on_gpu(folder, weights="bf16") as llm:
        yield llm


def bits(result):
    return result.token_ids, result.logprobs


def test_real_binaries_reach_the_driver_and_answer_as_the_cpu_does(interpreter, tmp_path, monkeypatch):
    if interpreter:
        monkeypatch.setattr(interpreter, "compiles", True)
    folder, options = (
        write_checkpoint(tmp_path, SMALL | {"rope_theta": 99.0}),
        {"temperature": 0, "max_tokens": 4},
    )
    with on_gpu(folder) as gpu, LLM(folder, threads=1) as cpu:
        found, expected = gpu.generate("Hello", **options), cpu.generate("Hello", **options)
    assert found.token_ids == expected.token_ids and found.logprobs == pytest.approx(
        expected.logprobs, abs=0.1
    )


def test_the_defaults_are_large_steps_and_most_of_the_free_memory(interpreter, folder):
    with on_gpu(folder, weights="bf16", kv_cache_tokens=None) as llm:
        limits = llm._engine._limits
        assert (limits.max_num_batched_tokens, limits.max_num_seqs) == (2048, 256)
        assert llm.info.kv_cache_tokens == 256 * llm.max_context


@pytest.mark.parametrize("family", cases(["llama", "gemma2", "lfm2", "mixtral"], [], ["lfm2"]))
def test_a_reply_has_its_solo_bits_among_others(tmp_path, family):
    prompts = [BYTES[:30], BYTES[40:43], BYTES[50:67]]
    folder, options = write_family(tmp_path, family), SEEDED | {"max_tokens": 4, "repetition_penalty": 1.3}
    with on_gpu(folder, weights="bf16", prefix_caching=False) as llm:
        solo = [bits(llm.generate(prompt, **options)) for prompt in prompts]
    with on_gpu(folder, weights="bf16", max_num_batched_tokens=17, kv_cache_tokens=96) as llm:
        assert list(map(bits, llm.generate(prompts, **options))) == solo


def test_a_row_has_the_same_bits_by_segments_as_in_a_prompt(llm):
    prompt = BYTES[:254]  # The reply crosses into a second segment.
    reply = llm.generate(prompt, **SEEDED)
    whole = llm.generate(prompt + reply.token_ids[:-1], **SEEDED | {"max_tokens": 1})
    assert bits(whole) == (reply.token_ids[-1:], reply.logprobs[-1:])


def test_a_stop_ends_the_reply_though_the_next_step_was_running(llm):
    whole = llm.generate("Hi", **SEEDED)
    assert llm.generate("Hi", **SEEDED, stop_token_ids=whole.token_ids[2:3]).token_ids == whole.token_ids[:2]
    assert llm.stats().kv_pages_used == 0


def test_a_drop_frees_its_pages_and_leaves_its_neighbour_alone(llm):
    solo, before = bits(llm.generate("Hi", **SEEDED)), llm.stats()
    dropped = llm.submit("Hello", max_tokens=400, ignore_eos=True)
    dropped.read()
    with llm.submit("Hi", **SEEDED) as neighbour:
        dropped.drop()
        [output] = neighbour.read_all()
    assert (output.generated_ids, output.generated_log_probs) == solo
    wait_until(lambda: llm.stats().kv_pages_used == 0)
    assert (
        llm.stats().drops == before.drops + 1 and llm.stats().generated_tokens < before.generated_tokens + 400
    )


def test_a_grammar_holds_for_every_token(llm):
    schema = {"type": "array", "items": {"enum": [1, 22]}, "minItems": 2, "maxItems": 2}
    for result in llm.generate(["a", "b"], structured_outputs={"json": schema}, seed=1, max_tokens=40):
        assert set(json.loads(result.text)) <= {1, 22}
    assert re.fullmatch("[ab]{3}c", llm.generate("a", structured_outputs={"regex": "[ab]{3}c"}, seed=1).text)


def test_beams_and_prompt_logprobs_agree_bit_for_bit(llm):
    prompt = BYTES[:5]
    beam = llm.generate(prompt, num_beams=3, max_tokens=3, ignore_eos=True)
    scored = llm.generate(prompt + beam.token_ids, prompt_logprobs=0, max_tokens=1)
    assert scored.prompt_logprobs[-3:] == beam.logprobs


@pytest.mark.exhaustive
def test_a_draft_model_changes_no_bit(llm, folder):
    with on_gpu(folder, weights="bf16", draft=folder) as drafting:
        assert bits(drafting.generate("Hi", **SEEDED)) == bits(llm.generate("Hi", **SEEDED))


@pytest.mark.exhaustive
def test_pages_from_disk_give_the_same_bits(folder, tmp_path):
    results = []
    for _ in range(2):
        with on_gpu(folder, weights="bf16", kv_cache_dir=tmp_path) as llm:
            results.append(llm.generate(BYTES[:20], **SEEDED | {"max_tokens": 2}))
    assert bits(results[0]) == bits(results[1]) and results[1].usage.cached_tokens == 16


def test_updated_weights_give_a_fresh_loads_bits(folder, tmp_path):
    tensors = {name: -values for name, values in random_tensors(SMALL).items()}
    options = SEEDED | {"max_tokens": 2, "logprobs_mode": "processed_logprobs"}
    with on_gpu(write_checkpoint(tmp_path, SMALL, tensors=tensors), weights="bf16") as fresh:
        expected = bits(fresh.generate(BYTES[:17], **options))
    with on_gpu(folder, weights="bf16") as llm:
        before = bits(llm.generate(BYTES[:17], **options))
        llm.update_weights(tensors)
        assert bits(llm.generate(BYTES[:17], **options)) == expected != before
