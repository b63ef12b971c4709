"""`spurdog models`."""

import json
import os
import shutil

import pytest
from click.testing import CliRunner

from spurdog.cli import main
from spurdog.store import importing
from spurdog.store import prepare as store
from spurdog.store.entries import Source


@pytest.fixture
def filled(tiny_model, tmp_path, monkeypatch):
    """A cache with two copies of one model, and what a killed build left."""
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr(store, "program_for", lambda *arguments: (None, None))
    for folder in ("weights/abcdef0123.partial", "programs/one"):
        (tmp_path / folder).mkdir(parents=True)
    return {weights: store.prepare(tiny_model, weights).weights for weights in ("int8", "bf16")}


def models(*arguments):
    return CliRunner().invoke(main, ["models", *map(str, arguments)])


def rows():
    return [line.split(maxsplit=4) for line in models().stdout.splitlines()[1:]]


def test_models_are_listed_and_removed_by_id_or_by_name(filled, tiny_model):
    incomplete, bf16, int8 = rows()
    assert incomplete[4] == "(incomplete)"
    assert (bf16[1], int8[1], int8[4]) == ("bf16", "int8", str(tiny_model))
    assert float(bf16[2]) == pytest.approx(filled["bf16"].stat().st_size / 1e6, abs=0.06)
    assert models("remove", bf16[0]).exit_code == 0
    assert [path.exists() for path in filled.values()] == [True, False]
    assert models("remove", tiny_model).exit_code == 0
    assert rows() == [incomplete] and (tiny_model / "model.safetensors").exists()
    assert store.prepare(tiny_model).weights.exists()


def test_a_mistake_removes_nothing_and_all_removes_everything(filled, tiny_model, tmp_path):
    assert "'other' is not in the cache" in models("remove", tiny_model, "other").stderr
    assert models("remove").exit_code == models("remove", "--all", tiny_model).exit_code == 2
    assert len(rows()) == 3
    assert models("remove", "--all").exit_code == 0
    assert "No models" in models().stderr and not (tmp_path / "programs" / "one").exists()


def test_verify_finds_a_changed_byte_in_the_cache_or_in_a_bundle(filled, tiny_model, tmp_path):
    bundle = shutil.copytree(filled["int8"].parent, tmp_path / "bundle")
    assert (
        models("verify").stdout.count(": OK")
        == 2
        == models("verify", bundle, rows()[1][0]).stdout.count(": OK")
    )
    for path in (filled["bf16"], bundle / "weights.irpa"):
        before, data = path.stat(), bytearray(path.read_bytes())
        data[-1000] ^= 1
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As a failing disk leaves it.
    for arguments, good, way_out in [
        ([], 1, f"models remove {rows()[1][0]}"),
        ([bundle], 0, "compile the bundle"),
    ]:
        result = models("verify", *arguments)
        assert (result.exit_code, result.stdout.count(": OK")) == (1, good)
        assert "checksums: weights.irpa" in result.stdout and way_out in result.stdout

    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["sha256"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert "not verified" in models("verify", bundle).stdout


def test_prune_removes_the_copies_that_no_source_leads_to(filled, tiny_model, tmp_path):
    sources = {name: shutil.copytree(tiny_model, tmp_path / name) for name in ("changed", "gone")}
    for folder in sources.values():
        store.prepare(folder)
    spec = store.prepare(tiny_model).model.spec
    for commit in ("old", "new"):
        options = importing.LoadOptions(None, None, None)
        packed = importing._pack_checkpoint(tiny_model, spec, Source("acme/a", commit), options)
        importing._add_references("acme/a", options, *packed)
    os.utime(sources["changed"] / "model.safetensors", (0, 0))
    shutil.rmtree(sources["gone"])
    before, planned = rows(), models("prune", "--dry-run").stdout
    assert rows() == before and models("prune").stdout == planned.replace("Would remove", "Removed")
    assert sorted(line.rpartition(": ")[2] for line in planned.splitlines()) == [
        "a newer commit replaced it",
        "it is incomplete",
        "its source has changed",
        "its source has gone",
    ]
    assert [row[4] for row in rows()] == [str(tiny_model), str(tiny_model), "acme/a"] and packed[0].exists()
