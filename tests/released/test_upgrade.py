"""What each release left on disk keeps working. `make_cache.py` recorded it."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from cli.hub import COMMIT, mock_hub
from marks import matrix
from released.make_cache import HUB_MODELS, score, weights_digest, write_repository, write_source

from spurdog.store.importing import LoadOptions, from_folder, from_gguf_file
from spurdog.store.manifest import read_manifest

HERE = Path(__file__).parent
MANIFESTS = [json.loads(path.read_text()) for path in sorted(HERE.glob("*-manifests.json"))]


@pytest.mark.parametrize("name", MANIFESTS[-1])
def test_a_released_bundle_of_each_family_means_what_one_made_today_does(name, tmp_path):
    source = write_source(tmp_path / "source", name)
    if source.is_file():
        today = from_gguf_file(source, LoadOptions(None, None, None))
    else:
        today = from_folder(source, LoadOptions("bf16", None, None))
    for record in (each[name] for each in MANIFESTS if name in each):
        (tmp_path / "manifest.json").write_text(json.dumps(record["manifest"]))
        assert read_manifest(tmp_path).model == read_manifest(today).model
        assert weights_digest(today / "weights.irpa") == record["weights"]


@pytest.mark.exhaustive
def test_the_cache_of_0_2_0_serves_offline(tmp_path):
    assert OldCache(tmp_path, HUB_MODELS[0], "0.2.0").load()[1] == [2]


class OldCache:
    def __init__(self, folder, model, release="0.1.0"):
        self._folder, self._model, self._release = folder, model, release
        self.restore()

    def restore(self):
        for name in ("weights", "references"):
            shutil.rmtree(self._folder / "cache" / name, ignore_errors=True)
        with tarfile.open(HERE / f"{self._release}-cache.tar.xz") as archive:
            archive.extractall(self._folder, filter="data")

    def load(self, hub=None):
        """Says whether it warned that the weights are old, and gives the format versions that are cached."""
        done = score(self._model, self._folder, hub)
        assert done.returncode == 0, done.stderr
        expected = json.loads((self._folder / "logprobs.json").read_text())[self._model]
        assert json.loads(done.stdout) == pytest.approx(expected, abs=0.3)  # Kernel sets round differently.
        manifests = [
            read_manifest(path.parent).fields for path in self._folder.glob("cache/weights/*/*fest.json")
        ]
        versions = [fields["format_version"] for fields in manifests if fields["source"] == self._model]
        return "an earlier spurdog packed" in done.stderr, versions


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", matrix(HUB_MODELS, HUB_MODELS[:1]))
def test_a_cached_model_is_packed_again_when_it_can_be_and_still_serves_when_it_cant(model, tmp_path):
    cache = OldCache(tmp_path, model)
    assert cache.load() == (True, [1]), "offline, with the download deleted"
    with mock_hub(write_repository(tmp_path / "repository")) as hub:
        assert cache.load(hub) == (False, [2]), "online"
    cache.restore()
    assert cache.load() == (False, [2]), "offline, from the download"

    cache.restore()
    with mock_hub(tmp_path / "repository") as hub:
        assert cache.load(hub) == (False, [2])
        assert all(COMMIT in path for path in hub.paths if "acme" in path), (
            "it must keep the commit that it had"
        )
    shutil.rmtree(tmp_path / "hf")
    assert cache.load() == (False, [2]), "later starts need neither"
