"""The step's limits, prefix caching and the size of the cache groups, through `LLM` and the command line."""

import inspect
import itertools
from dataclasses import fields
from types import SimpleNamespace

import pytest
from checkpoints import write_checkpoint
from click.testing import CliRunner
from encoders import write_encoder
from families import FAMILIES, family_tensors, write_family

from spurdog import LLM, ConfigError
from spurdog.cli import main
from spurdog.compiler.targets import gpu_target
from spurdog.core.config import EngineConfig
from spurdog.runtime import bundles, executor
from spurdog.runtime.cost_model import CostModel
from spurdog.runtime.executor import BundleExecutor
from spurdog.store.prepare import prepare

PROMPTS = [[first, *range(150)] for first in range(5)]


@pytest.fixture
def batches(monkeypatch):
    """Each step's span lengths."""
    seen, submit = [], BundleExecutor.submit

    def spy(self, batch):
        seen.append([len(span.tokens) for span in batch.spans])
        return submit(self, batch)

    monkeypatch.setattr(BundleExecutor, "submit", spy)
    return seen


def logprobs(llm, prompts=PROMPTS):
    return [
        result.logprobs for result in llm.generate(prompts, max_tokens=20, temperature=0, ignore_eos=True)
    ]


def test_every_setting_is_an_argument_with_the_same_default():
    defaults = {name: each.default for name, each in inspect.signature(LLM).parameters.items()}
    assert all(defaults[field.name] == field.default for field in fields(EngineConfig))


def test_the_limits_bound_every_step_and_change_no_output(tiny_model, batches):
    with LLM(tiny_model) as llm:
        expected = logprobs(llm)
    batches.clear()
    with LLM(tiny_model, max_num_batched_tokens=24, max_num_seqs=2) as llm:
        assert logprobs(llm) == expected
    assert (max(map(sum, batches)), max(map(len, batches))) == (24, 2)


def test_steps_shrink_on_a_device_that_turns_out_slow(tiny_model, batches, monkeypatch):
    ended = itertools.cycle([False, True])
    clock = SimpleNamespace(perf_counter=lambda: next(ended) * 0.001 * sum(batches[-1]))
    monkeypatch.setattr(executor, "time", clock)
    monkeypatch.setattr(bundles, "CostModel", CostModel)
    with LLM(tiny_model, threads=1, prefix_caching=False) as llm:
        llm.generate([[first, *range(99)] for first in [*range(250)] * 2], max_tokens=1)
    # Each token takes a millisecond by that clock, and a step aims for 0.1 s.
    assert sum(batches[0]) >= 500 and sum(batches[-3]) == pytest.approx(100, rel=0.3)


def test_the_limits_can_be_raised_past_their_defaults(tiny_model, batches):
    with LLM(tiny_model, max_num_batched_tokens=1000, max_num_seqs=200) as llm:
        prompts = [[first] * 5 for first in range(200)]
        assert logprobs(llm, prompts)[::50] == [logprobs(llm, [prompt])[0] for prompt in prompts[::50]]
    assert batches[0] == [5] * 200


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer from 1 to 4,096"),
        ({"max_num_batched_tokens": 10**9}, "from 1 to 32,768"),
        ({"max_num_batched_tokens": True}, "must be an integer"),
        ({"max_num_batched_tokens": 8, "max_num_seqs": 9}, "each sequence needs a token"),
    ],
)
def test_a_limit_that_cant_be_honoured_is_refused_before_the_model_is_looked_for(options, words):
    with pytest.raises(ConfigError, match=words):
        LLM("./absent", **options)


def test_an_encoder_refuses_a_step_shorter_than_its_context(tmp_path):
    with pytest.raises(ConfigError, match="at least its context of 48"):
        LLM(write_encoder(tmp_path), max_num_batched_tokens=16)


@pytest.mark.parametrize("flags", [[], ["--no-prefix-caching"]])
def test_the_flags_reach_the_engine(tiny_model, batches, flags):
    """The second turn repeats the system prompt, so it is short if that was cached."""
    limits = ["--max-num-batched-tokens=500", "--max-num-seqs=1", "--max-tokens=1", "--speculate=off"]
    command = ["chat", str(tiny_model), f"--system={'a' * 200}", *limits, *flags]
    result = CliRunner().invoke(main, command, input="b\nc\n")
    [[first], [second]] = batches
    assert result.exit_code == 0 and first > 200 and (second > 200) == bool(flags)
    batches.clear()
    assert (
        CliRunner().invoke(main, ["run", str(tiny_model), "Hi", "--max-num-batched-tokens=7"]).exit_code == 0
    )
    assert batches[0] == [7]


def test_contradictory_flags_are_refused():
    result = CliRunner().invoke(
        main, ["serve", "./absent", "--no-prefix-caching", "--prefix_sharing_algorithm=trie"]
    )
    assert result.exit_code == 2 and "contradicts" in result.output


@pytest.mark.exhaustive
def test_a_gemma_3_shape_needs_under_a_quarter_of_the_memory_at_32k_tokens(tmp_path):
    shape = {"num_hidden_layers": 6, "sliding_window": 1024, "max_position_embeddings": 32_768}
    sizes = []
    for pattern in (6, 1):  # With 1, every layer keeps every token.
        config = FAMILIES["gemma3"] | shape | {"sliding_window_pattern": pattern}
        folder = write_checkpoint(tmp_path / str(pattern), config, tensors=family_tensors("gemma3", config))
        with LLM(folder, kv_cache_tokens=32_768) as llm:
            assert llm.info.kv_cache_tokens == 16 * llm.stats().kv_pages_total == 32_768
            sizes.append(llm.info.kv_cache_bytes)
    assert sizes[0] < sizes[1] / 4


@pytest.mark.parametrize("family", ["gemma3", pytest.param("mistral", marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_freeing_window_pages_changes_no_output_with_or_without_a_draft_model(tmp_path, family):
    folder, prompts = (
        write_family(tmp_path, family),
        [[first, *range(250), *range(200)] for first in range(3)],
    )
    with LLM(folder, weights="bf16", speculate="off", max_num_seqs=3) as llm:
        expected = [logprobs(llm, [prompt])[0] for prompt in prompts]
    for options in ({}, {"draft": folder}):
        with LLM(folder, weights="bf16", kv_cache_tokens=1024, max_num_batched_tokens=32, **options) as llm:
            assert logprobs(llm, prompts) == expected


def test_an_int8_cache_takes_half_the_memory_and_is_refused_where_it_cant_be_honoured(tiny_model):
    with LLM(tiny_model) as usual, LLM(tiny_model, kv_cache_dtype="int8") as small:
        assert small.info.kv_cache_tokens == usual.info.kv_cache_tokens
        assert small.info.kv_cache_bytes < 0.55 * usual.info.kv_cache_bytes
        expected, found = (llm.generate("abc", max_tokens=1, temperature=0) for llm in (usual, small))
        assert found.logprobs == pytest.approx(expected.logprobs, abs=0.1)
    with pytest.raises(ConfigError, match="'auto' or 'int8', not 'fp8'"):
        LLM(tiny_model, kv_cache_dtype="fp8")
    with pytest.raises(ConfigError, match="Only the CPU's kernels have an int8 KV cache"):
        prepare(tiny_model, target=gpu_target("vulkan", None, None), kv_cache_dtype="int8")
