"""The commands' choice of a GPU and of its kernels, over the stand-in for NVIDIA's driver."""

import json
import os
import subprocess
import sys

import pytest
from checkpoints import TINY, write_checkpoint
from click.testing import CliRunner
from fake_cuda import build_driver

from spurdog import ConfigError, ModelError
from spurdog.cli import main
from spurdog.compiler import targets
from spurdog.runtime.devices import discovery, vendors
from spurdog.store.prepare import prepare

needs_triton = pytest.mark.skipif(not targets.triton_version(), reason="it needs the extra gpu")
CHOOSE = """
import click
from spurdog.cli.replicas import _shares
from spurdog.runtime.devices.discovery import parse_device

print(parse_device("auto"))
cases = (2, "cuda", None), (3, "auto", None), (4, "cuda", None), (2, "cuda:1", None), (2, "auto", 4)
for arguments in cases:
    try:
        print(*(flag for flag, _ in _shares(*arguments)))
    except click.UsageError as error:
        print(error)
"""


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).output


def test_auto_takes_a_gpu_and_replicas_take_one_each(tmp_path):
    env = os.environ | {"LD_LIBRARY_PATH": str(build_driver(tmp_path)), "FAKE_GPUS": "3"}
    assert subprocess.check_output([sys.executable, "-c", CHOOSE], env=env, text=True).splitlines() == [
        "('cuda', 0)",
        "--device=cuda:0 --device=cuda:1",
        "--device=cuda:0 --device=cuda:1 --device=cuda:2",
        "4 replicas need a GPU each, and cuda has 3. Ask for fewer.",
        "--replicas puts one server on each GPU. Give the device as cuda.",
        "--threads is for the CPU, but the device is cuda. Leave it out.",
    ]


def test_a_driver_that_lacks_the_name_that_iree_opens_is_explained(tmp_path):
    (build_driver(tmp_path) / "libcuda.so").unlink()
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-m", "spurdog", "devices"], env=env, text=True)
    if "used by --device cuda" in said and vendors.installed_gpu():
        pytest.skip("this machine has a real driver")
    assert "IREE opens it as libcuda.so" in said


def test_auto_passes_over_a_software_gpu(vulkan):
    if not all(gpu.software for gpu in discovery.find_gpus("vulkan", discovery.open_driver("vulkan"))):
        pytest.skip("this machine has a real GPU")
    assert not list(discovery.real_gpus(["vulkan"]))


def test_start_up_mentions_an_idle_gpu_unless_the_cpu_was_asked_for(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(vendors, "_DEVICE_FILES", tmp_path)
    run = "run", tiny_model, "Hi", "--max-tokens", 1
    assert "idle" not in command(*run)
    (tmp_path / "nvidia2").touch()
    assert "NVIDIA GPU is idle. To use it, add --device cuda." in command(*run)
    assert "idle" not in command(*run, "--device", "cpu")


def test_without_the_extra_the_portable_kernels_serve_and_say_what_is_faster(monkeypatch):
    monkeypatch.setattr(targets, "triton_version", lambda: None)
    assert targets.gpu_target("cuda", None, "sm_90").name == "cuda"
    assert "pip install 'spurdog[gpu]'" in targets.faster_kernels("cuda", "sm_90", "H200")
    assert "don't support sm_75" in targets.faster_kernels("cuda", "sm_75", "T4")
    with pytest.raises(ConfigError, match="need the extra"):
        targets.gpu_target("cuda", "sm_90", None)


def test_tune_refuses_the_cpu_before_any_download():
    assert "Use the device cuda or hip" in command("tune", "./absent", "--device", "cpu")


@needs_triton
@pytest.mark.exhaustive
def test_compile_needs_no_gpu_and_its_bundle_serves_on_the_cpu_too(tmp_path, monkeypatch):
    model, out = write_checkpoint(tmp_path / "model", TINY | {"num_hidden_layers": 1}), tmp_path / "out"
    assert "Wrote" in command("compile", model, "-o", out, "--device", "hip", "--target", "gfx1100")
    assert json.loads((out / "manifest.json").read_text())["program"]["target"] == "triton-gfx1100"
    assert "1 tokens in" in command("run", out, "Hi", "--max-tokens", 1)

    def program_on(architecture):
        """With neither the compiler nor Triton."""
        runnable = targets.runnable_targets("hip", architecture)
        return prepare(out, target=targets.target_for("hip", None, architecture), runnable=runnable).vmfb

    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    monkeypatch.setattr(targets, "triton_version", lambda: None)
    assert program_on("gfx1100") == out / "program.vmfb"
    with pytest.raises(ModelError, match="is for triton-gfx1100, so one must be compiled for hip-gfx942"):
        program_on("gfx942")
