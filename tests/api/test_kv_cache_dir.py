"""The prefix cache on disk, with real programs."""

import shutil

import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from families import write_family

from spurdog import LLM, ConfigError

PROMPT = "one two three four five " * 8
CACHED = (len(PROMPT) - 1) // 16 * 16


def run(model, folder, prompt=PROMPT, salt=None, **options):
    """The bits of a reply from a new start, and its cached tokens."""
    with LLM(model, threads=1, kv_cache_dir=folder, **options) as llm:
        result = llm.generate(prompt, max_tokens=8, ignore_eos=True, seed=1, cache_salt=salt)
    return (result.token_ids, result.logprobs), result.usage.cached_tokens


def pages(folder):
    """Those that come first in their sequences are last."""
    return sorted(folder.glob("*.kv"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    "family", [None, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("gemma3", "qwen3_next"))]
)
def test_pages_outlive_a_restart_and_give_the_same_bits(tiny_model, tmp_path, family):
    model = write_family(tmp_path / "model", family) if family else tiny_model
    bits, _ = run(model, None)
    assert [run(model, tmp_path / "kv") for _ in range(2)] == [(bits, 0), (bits, CACHED)]
    assert {path.stat().st_mode & 0o77 for path in pages(tmp_path / "kv")} == {0}


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "longer", "another page", "a folder"])
def test_a_damaged_page_is_computed_again(tiny_model, tmp_path, damage):
    bits, _ = run(tiny_model, tmp_path)
    *_, third, _, first = pages(tmp_path)
    data = third.read_bytes()
    changed = {
        "flipped": data[:9] + bytes([data[9] ^ 1]) + data[10:],
        "cut": data[:-1],
        "longer": data + b"0",
    }
    third.write_bytes(first.read_bytes() if damage == "another page" else changed.get(damage, b""))
    if damage == "a folder":
        third.unlink()
        third.mkdir()
    assert run(tiny_model, tmp_path) == (bits, 32)
    assert run(tiny_model, tmp_path) == (bits, 32 if damage == "a folder" else CACHED)


def test_other_weights_settings_and_salts_share_no_page(tiny_model, tmp_path):
    tensors = random_tensors(TINY)
    tensors["model.embed_tokens.weight"] *= 2
    other, folder = write_checkpoint(tmp_path / "other", tensors=tensors), tmp_path / "kv"
    run(tiny_model, folder)
    assert run(other, folder) == run(other, None)
    assert run(tiny_model, folder, salt="secret")[1] == run(tiny_model, folder, max_context=400)[1] == 0
    assert run(shutil.copytree(tiny_model, tmp_path / "moved"), folder)[1] == CACHED


def test_the_folder_keeps_to_its_limit_and_to_its_own_files(tiny_model, tmp_path):
    run(tiny_model, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    limit = 16 * pages(tmp_path)[0].stat().st_size
    for prompt in ("a" * 100, "b" * 400):
        run(tiny_model, tmp_path, prompt, kv_cache_dir_size=limit / 2**30)
        assert sum(path.stat().st_size for path in pages(tmp_path)) <= limit
    # The latest conversation is too long for it, and keeps its start.
    assert 12 * 16 <= run(tiny_model, tmp_path, "b" * 400)[1] <= 16 * 16
    assert run(tiny_model, tmp_path)[1] == 0 and (tmp_path / "notes.txt").exists()


def test_settings_that_cannot_work_are_refused(tiny_model, tmp_path):
    for options, words in [
        ({"kv_cache_dir": __file__}, "Can't keep the KV cache"),
        ({"kv_cache_dir": tmp_path, "prefix_caching": False}, "which is off"),
        ({"kv_cache_dir": tmp_path, "kv_cache_dir_size": 0}, "positive number"),
        ({"kv_cache_dir_size": 1}, "needs a kv_cache_dir"),
        ({"override_generation_config": {"temprature": 1}}, "Did you mean temperature"),
        ({"override_generation_config": {"top_p": 2}}, "top_p must be"),
    ]:
        with pytest.raises(ConfigError, match=words):
            LLM(tiny_model, **options)
