"""Bundles and the cache."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from families import FAMILIES
from stepping import all_logits, running

from spurdog import LLM, ConfigError, ModelError
from spurdog.compiler.targets import PORTABLE
from spurdog.core.layouts import PackedModel
from spurdog.models import identify
from spurdog.runtime.devices import cpu as device
from spurdog.store import entries
from spurdog.store import prepare as store
from spurdog.store.cache import ensure, locked
from spurdog.store.manifest import read_manifest, write_manifest
from spurdog.store.sources import source_digest
from spurdog.weights import packing

PREPARE = "import sys; from spurdog.store.prepare import prepare; prepare(sys.argv[1])"


def logits(bundle):
    with running(bundle) as executor:
        return all_logits(executor, [5, 6, 7])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def exported(tiny_model, tmp_path):
    return store.export(tiny_model, tmp_path / "bundle").text


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_exported_bundle_stands_alone(tiny_model, exported, tmp_path, monkeypatch):
    expected = logits(store.prepare(tiny_model))
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "unused"))
    np.testing.assert_array_equal(logits(store.prepare(exported.rename(tmp_path / "moved"))), expected)
    assert not (tmp_path / "unused").exists()


def test_export_overwrites_nothing(tiny_model, exported):
    with pytest.raises(ModelError, match="not an empty folder"):
        store.export(tiny_model, exported)


def test_a_bundle_for_another_cpu_is_rebuilt_into_the_cache(exported, cache):
    manifest = json.loads((exported / "manifest.json").read_text())
    manifest["program"]["key"] = "made elsewhere"
    (exported / "manifest.json").write_text(json.dumps(manifest))
    before = contents(exported)
    bundle = store.prepare(exported, target=PORTABLE)
    assert bundle.vmfb.is_relative_to(cache) and bundle.weights.parent == exported
    assert np.isfinite(logits(bundle)).all()
    assert contents(exported) == before


def test_a_damaged_program_is_never_loaded(tiny_model, exported):
    (exported / "program.vmfb").write_bytes(b"junk")
    np.testing.assert_array_equal(logits(store.prepare(exported)), logits(store.prepare(tiny_model)))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("weights.irpa", lambda data: data[:-1], "bytes but should have"),
        ("manifest.json", lambda data: data[:20], "not valid JSON"),
        ("manifest.json", lambda data: b"{}", "not a spurdog manifest"),
        ("manifest.json", lambda data: data.replace(b'_version": 2', b'_version": 99'), "Upgrade spurdog"),
        (
            "manifest.json",
            lambda data: data.replace(b'"num_heads": 6', b'"num_heads": -6'),
            "num_heads is -6",
        ),
        (
            "manifest.json",
            lambda data: data.replace(b'"hidden_size": 72', b'"hidden_size": "72"'),
            "hidden_size",
        ),
        ("manifest.json", lambda data: data.replace(b'"causal"', b'"casual"'), "damaged"),
        ("manifest.json", lambda data: data.replace(b"int8-g32", b"int3-g32"), "layout .* too new"),
    ],
)
def test_a_damaged_bundle_is_explained(exported, name, change, words):
    (exported / name).write_bytes(change((exported / name).read_bytes()))
    with pytest.raises(ModelError, match=words):
        store.prepare(exported)


def test_an_edited_checkpoint_is_packed_again_but_not_compiled_again(tmp_path):
    first = store.prepare(write_checkpoint(tmp_path))
    assert store.prepare(tmp_path) == first
    write_checkpoint(tmp_path, tensors={name: -values for name, values in random_tensors(TINY).items()})
    second = store.prepare(tmp_path)
    assert second.weights.read_bytes() != first.weights.read_bytes()
    assert second.vmfb == first.vmfb


def test_a_damaged_cache_entry_is_rebuilt(tmp_path):
    weights = store.prepare(write_checkpoint(tmp_path)).weights
    whole = weights.read_bytes()
    os.truncate(weights, 100)
    assert store.prepare(tmp_path).weights.read_bytes() == whole


def test_a_full_disk_is_explained_and_leaves_no_entry(tiny_model, empty_cache, monkeypatch):
    def fill(checkpoint, layout, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(packing, "write_weights", fill)
    with pytest.raises(ModelError, match=r"No space left.*SPURDOG_CACHE"):
        store.prepare(tiny_model)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(ModelError, match=r"needs \d+ kB and the disk has 10 B free"):
        store.prepare(tiny_model)
    assert not [path for path in (empty_cache / "weights").iterdir() if path.is_dir()]


def test_a_killed_build_and_two_at_once_leave_a_cache_that_works(tiny_model, empty_cache):
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", PREPARE, tiny_model], stderr=subprocess.PIPE, text=True
        )

    with start() as victim:
        assert any("Compiling" in line for line in victim.stderr)
        victim.kill()
    pair = [start(), start()]
    messages = "".join(process.communicate()[1] for process in pair)
    assert [process.returncode for process in pair] == [0, 0]
    assert messages.count("Compiling") == 1
    assert np.isfinite(logits(store.prepare(tiny_model))).all()


def test_a_cached_hub_model_needs_neither_the_hub_nor_its_download(real_model, tmp_path):
    store.prepare(real_model)
    check = "; assert not {'huggingface_hub', 'iree.compiler'} & set(sys.modules)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PREPARE + check, real_model], env=offline, check=True)


def test_what_is_no_model_is_explained(tiny_model, tmp_path):
    for model, words in [
        (tmp_path, "neither a checkpoint nor a bundle"),
        (tmp_path / "absent", "There is no folder"),
        (tiny_model / "config.json", "is a file"),
        ("not a model id!", "neither a folder nor a Hub id"),
    ]:
        with pytest.raises(ModelError, match=words):
            store.prepare(model)
    with pytest.raises(ConfigError, match="'fp3' is not supported"):
        store.prepare(tiny_model, "fp3")


def test_a_model_that_cant_fit_is_refused_with_both_numbers(tmp_path, exported, monkeypatch):
    # Its embedding and head would take 2 * 2**20 * 96 * (1 + 1/16) bytes.
    large = write_checkpoint(tmp_path / "large", TINY | {"vocab_size": 2**20}, tensors=random_tensors(TINY))
    monkeypatch.setattr(device, "available_memory", lambda: 50_000_000)
    with pytest.raises(ModelError, match="int8 weights take 214 MB, but only 50 MB"):
        LLM(large)
    monkeypatch.setattr(device, "available_memory", lambda: 1000)
    with pytest.raises(ModelError, match="of memory is available"):
        LLM(exported)


def test_a_new_importer_packs_a_model_again_and_removes_what_it_replaces(
    tiny_model, empty_cache, monkeypatch
):
    first, other_format = (store.prepare(tiny_model, weights) for weights in ("int8", "bf16"))
    monkeypatch.setattr(entries, "IMPORTER_VERSION", entries.IMPORTER_VERSION + 1)
    second = store.prepare(tiny_model)
    assert (first.weights.exists(), second.weights.exists(), other_format.weights.exists()) == (
        False,
        True,
        True,
    )
    assert second.vmfb == first.vmfb


def test_a_kernel_in_any_folder_is_part_of_a_programs_key(tmp_path):
    (kernel := tmp_path / "backends" / "new" / "kernel.py").parent.mkdir(parents=True)
    digests = set()
    for text in ("x = 1", "x = 2"):
        kernel.write_text(text)
        digests.add(source_digest(tmp_path))
    assert len(digests) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_manifest_gives_back_the_model_that_was_written(family, tmp_path):
    model = PackedModel.preset(identify(FAMILIES[family])[1], "int4")
    write_manifest(tmp_path, model)
    assert read_manifest(tmp_path).model == model


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "weights.irpa"])
def test_a_cached_file_that_was_cut_or_changed_is_rebuilt(tmp_path, name):
    folder = write_checkpoint(tmp_path)
    path = store.prepare(folder).text / name
    whole = path.read_bytes()
    path.write_bytes(whole[:-50] + b"x" * 50 * (name == "weights.irpa"))
    os.utime(path, (path.stat().st_mtime + 5,) * 2)
    assert path.read_bytes() != whole
    assert (store.prepare(folder).text / name).read_bytes() == whole


def test_a_cached_manifest_that_was_changed_is_rebuilt(tmp_path):
    folder = write_checkpoint(tmp_path)
    bundle = store.prepare(folder)
    manifest = json.loads((bundle.text / "manifest.json").read_text())
    manifest["spec"]["final_norm"]["eps"] *= 2
    (bundle.text / "manifest.json").write_text(json.dumps(manifest))
    assert store.prepare(folder).model == bundle.model


@pytest.mark.parametrize("field", ["work_words", "logits_words", "page_tokens", "tile_rows"])
def test_a_program_whose_recorded_sizes_were_changed_is_never_run(exported, field):
    expected, manifest = store.prepare(exported).program, json.loads((exported / "manifest.json").read_text())
    manifest["program"]["interface"][field] = 1
    (exported / "manifest.json").write_text(json.dumps(manifest))
    assert store.prepare(exported).program == expected


def test_waiting_for_another_process_is_announced(tmp_path, capsys):
    entry, said = tmp_path / "entry", ""
    with ThreadPoolExecutor() as pool, locked(entry):
        waiter = pool.submit(ensure, entry, Path.exists, lambda folder: None)
        while "Waiting for another process" not in (said := said + capsys.readouterr().err):
            assert not wait([waiter], 0.01).done
    assert waiter.result().is_dir()
