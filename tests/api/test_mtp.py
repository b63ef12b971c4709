"""A checkpoint's own layer for multi-token prediction as the draft."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from marks import matrix
from mtp_layers import MTP_NAMES, with_mtp, write_with_mtp
from stepping import TOKENS, marked, row_errors

from spurdog import LLM
from spurdog.core.config import EngineConfig
from spurdog.core.step import KvCacheGroup, ScoringSpec, Span, StepBatch
from spurdog.runtime.devices.cpu import Cpu
from spurdog.runtime.executor import BundleExecutor
from spurdog.runtime.hidden_states import HiddenStates
from spurdog.store.prepare import export, prepare, prepare_mtp
from spurdog.weights.checkpoint import Checkpoint

REFERENCE = np.load(Path(__file__).parents[1] / "reference" / "mtp.npz")
CYCLE = 70


@pytest.mark.parametrize("name", marked([["glm4_moe"], ["deepseek_v3"]], ["deepseek_v3"]))
@pytest.mark.exhaustive
def test_its_logits_match_transformers(tmp_path, name):
    bundle = prepare(write_with_mtp(tmp_path, name), "bf16")
    states, tokens, pages = HiddenStates(bundle.program.interface), TOKENS.tolist(), [[3, 0, 4, 1]]
    with closing(Cpu(threads=2)) as device:
        model, layer = (
            BundleExecutor(each, device, EngineConfig(), [KvCacheGroup(5)], 80, hidden_states=states)
            for each in (bundle, prepare_mtp(bundle))
        )
        model.logits(StepBatch([Span(tokens[:60], 0, pages)]))
        found = layer.logits(StepBatch([Span(tokens[1:61], 0, pages, [ScoringSpec(0)] * 60)]))
        for executor in (model, layer):
            executor.close()
    assert row_errors(found[REFERENCE["lengths"] - 1], REFERENCE[name]).max() < 0.005


def write_counter(folder):
    """The model counts. Its layer can tell the token after next only from the right hidden state."""
    config = TINY | {"model_type": "glm4_moe", "architectures": None, "partial_rotary_factor": 1}
    config |= {"num_hidden_layers": 24, "first_k_dense_replace": 24}
    tensors, size = random_tensors(config | {"num_hidden_layers": 25}), config["hidden_size"]
    for name, values in tensors.items():
        if "o_proj" in name or "down_proj" in name:
            values /= 512
    tensors["model.embed_tokens.weight"][:CYCLE] = np.eye(CYCLE, size)
    tensors["lm_head.weight"][:] = 0
    tensors["lm_head.weight"][:CYCLE] = np.roll(np.eye(CYCLE, size), 1, axis=0) * 1.5
    tensors["model.layers.24.eh_proj.weight"] = np.eye(size, 2 * size, size - 1, np.float32)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.24.{name}.weight"] = np.ones(size, np.float32)
    return write_checkpoint(folder, config, tensors=tensors)


def test_it_drafts_by_default_and_changes_no_bit(tmp_path):
    bundle = export(write_counter(tmp_path / "checkpoint"), tmp_path / "bundle").text
    # The last two have their start in the prefix cache.
    calls = [
        ([0], {"temperature": 0}),
        (range(35), {"temperature": 0}),
        (range(33), {"seed": 1, "temperature": 2}),
    ]
    with LLM(bundle, speculate="off") as plain, LLM(bundle) as drafting:
        for prompt, options in calls:
            before = drafting.stats()
            expected, found = (
                llm.generate(list(prompt), max_tokens=30, top_logprobs=2, **options)
                for llm in (plain, drafting)
            )
            assert (found.token_ids, found.top_logprobs) == (expected.token_ids, expected.top_logprobs)
            after = drafting.stats()
            drafted, accepted = (
                after.drafted_tokens - before.drafted_tokens,
                after.accepted_drafts - before.accepted_drafts,
            )
            assert drafted > accepted > 0 if "seed" in options else drafted == accepted > 20
        assert plain.stats().drafted_tokens == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", matrix([name for name in MTP_NAMES if name not in REFERENCE], ["qwen3_5", "nemotron_h, latent"])
)
def test_every_family_serves_with_its_layer(tmp_path, name):
    folder = write_with_mtp(tmp_path, name)
    with LLM(folder, speculate="off") as plain, LLM(folder) as drafting:
        # Such a shallow model would never find a draft worth its time.
        drafts = drafting._engine._speculator._model
        drafts.executor._cost_model._unit_seconds = [1e-15] * 4
        drafts.executor._cost_model.cost = drafts.executor._cost_model._estimate()
        expected, found = (
            llm.generate("abc", max_tokens=40, seed=0, ignore_eos=True) for llm in (plain, drafting)
        )
        assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
        assert drafts.spent > 0


def test_a_layer_with_a_tensor_missing_is_left_out(tmp_path, caplog):
    config, tensors = with_mtp("qwen3_5")
    del tensors["mtp.layers.0.mlp.up_proj.weight"]
    assert not Checkpoint(write_checkpoint(tmp_path, config, tensors=tensors)).spec.has_mtp
    assert "multi-token prediction" in caplog.text and "mtp.layers.0.mlp.up_proj" in caplog.text
