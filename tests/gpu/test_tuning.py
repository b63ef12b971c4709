"""`spurdog tune`."""

import json

import pytest
from checkpoints import TINY, write_checkpoint
from click.testing import CliRunner
from gpus import DEVICE, on_gpu

from spurdog.api import tuning
from spurdog.cli import main
from spurdog.compiler.backends.triton_gpu import attention, matmuls, recorder
from spurdog.compiler.backends.triton_gpu.tiles import Tile
from spurdog.core.config import TensorCoreConfig
from spurdog.runtime.recorded import trial_steps
from spurdog.store import cache

FASTER, FASTEST_BUT_TOO_LARGE = Tile(16, 128, 64), Tile(16, 64, 64, stages=5)


@pytest.mark.exhaustive
def test_the_fastest_tile_with_the_same_bits_is_kept_and_used(tmp_path, monkeypatch):
    compile_kernels = recorder.compile_kernels

    def with_one_too_large(kernels, architecture):
        return {
            kernel: binary._replace(shared_bytes=2**20) if kernel.stages == 5 else binary
            for kernel, binary in compile_kernels(kernels, architecture).items()
        }

    monkeypatch.setattr(recorder, "compile_kernels", with_one_too_large)
    monkeypatch.setattr(matmuls, "matmul_candidates", lambda *_: [FASTER, FASTEST_BUT_TOO_LARGE])
    monkeypatch.setattr(attention, "attention_candidates", list)
    monkeypatch.setattr(tuning, "BUCKETS", (8,))
    monkeypatch.setattr(
        tuning, "TensorCoreConfig", lambda: TensorCoreConfig(max_num_batched_tokens=16, max_num_seqs=8)
    )
    monkeypatch.setattr(trial_steps, "DEPTH", 16)
    monkeypatch.setattr(
        trial_steps.TrialSteps, "seconds", lambda self, rows: 20 - sum(self._executor.tiles.values())
    )
    folder = write_checkpoint(
        tmp_path, TINY | {"num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 77.0}
    )

    def reply():
        with on_gpu(folder) as llm:
            result = llm.generate("Hello", max_tokens=2, seed=1)
            return llm._bundle.program.key, result.token_ids, result.logprobs

    before = reply()
    said = CliRunner().invoke(main, ["tune", str(folder), "--device", DEVICE], catch_exceptions=False).output
    assert "20000.00 ms with the default tiles, 15000.00 ms tuned. 5 of 10 tiles were discarded" in said
    [saved] = cache.root().glob("tiles/*/tiles.json")
    assert [Tile(*tiles[0]) for name, tiles in json.loads(saved.read_text()).items() if "int8" in name] == [
        FASTER
    ] * 5
    after = reply()
    assert after[0] != before[0] and after[1:] == before[1:]
