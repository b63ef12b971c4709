"""Every release must open the bundles of all those before it. `make_bundle.py` adds one."""

import json
import sys
import tarfile
from pathlib import Path

import pytest

import spurdog
from spurdog.compiler.targets import AVX2, host_targets

HERE = Path(__file__).parent
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in HERE.glob("*[0-9].tar.xz"))
RUN_AS_THEY_ARE = ["0.2.0"]
"""Those with today's IREE series and INTERFACE_VERSION."""


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def test_a_bundle_is_kept():
    assert RELEASES


@pytest.mark.parametrize("kernels", [0, -1], ids=["fastest", "plainest"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_bundle_opens_unchanged_and_gives_its_recorded_output(release, kernels, tmp_path):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    record, before = json.loads((HERE / f"{release}.json").read_text()), contents(tmp_path)
    with spurdog.LLM(tmp_path, threads=1, target=host_targets()[kernels].name) as llm:
        reply = llm.chat(record["message"], max_tokens=0, prompt_logprobs=0)
    assert reply.prompt_token_ids == record["token_ids"]
    # These logprobs range over several units. AVX2 quantizes activations more coarsely than the other sets.
    tolerance = 0.2 if "avx2" in (llm.info.kernels, record.get("kernels")) else 0.15
    assert reply.prompt_logprobs == pytest.approx(record["logprobs"], abs=tolerance)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("release", RELEASES)
def test_without_the_compiler_its_own_program_gives_that_output_or_is_refused(release, tmp_path, monkeypatch):
    """If this fails or crashes, the runtime's calls have changed: raise INTERFACE_VERSION."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    record = json.loads((HERE / f"{release}.json").read_text())
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "cache"))
    if release not in RUN_AS_THEY_ARE or AVX2 not in host_targets():
        with pytest.raises(spurdog.ModelError, match="pip install iree-base-compiler"):
            spurdog.LLM(tmp_path)
        return
    with spurdog.LLM(tmp_path, threads=1) as llm:
        reply = llm.chat(record["message"], max_tokens=0, prompt_logprobs=0)
    assert reply.prompt_logprobs == pytest.approx(record["logprobs"], abs=1e-4)
