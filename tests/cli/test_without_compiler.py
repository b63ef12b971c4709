"""Serving bundles where IREE's compiler isn't installed."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from adapters import write_adapter
from click.testing import CliRunner
from mtp_layers import write_with_mtp
from vision_models import conversation, write_vision_model

from spurdog import LLM, ModelError
from spurdog.cli import main
from spurdog.compiler.targets import host_targets
from spurdog.store import programs

ROOT = Path(__file__).parents[2]
SEEDED = {"seed": 1, "max_tokens": 4, "ignore_eos": True}
INSTALL = "IREE's compiler is not installed. Install it with: pip install iree-base-compiler==3.14"


def compiled(model, out, *flags):
    result = CliRunner().invoke(main, ["compile", str(model), "-o", str(out), *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return out


def bits(model, prompt="Hi", **options):
    with LLM(model, **options) as llm:
        return llm.info.kernels, llm.chat(prompt, **SEEDED).logprobs


@pytest.fixture
def uninstall(monkeypatch, tmp_path):
    """Takes away the compiler, and all that it has put in the cache."""

    def uninstall():
        monkeypatch.setitem(sys.modules, "iree.compiler", None)
        monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "cache"))

    yield uninstall
    assert not (tmp_path / "cache").exists()


def test_the_requirements_are_the_projects_less_the_compiler():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    _, *listed = (ROOT / "deploy" / "requirements-runtime.txt").read_text().splitlines()
    assert listed == [each for each in wanted if not each.startswith("iree-base-compiler")] != wanted


def test_a_bundle_for_older_kernels_is_served_as_it_is(tiny_model, tmp_path, uninstall, monkeypatch):
    older = host_targets()[-1]
    with monkeypatch.context() as patch:  # As on a machine that has only those, so nothing is pinned.
        patch.setattr("spurdog.store.prepare.host_targets", lambda: [older])
        bundle = compiled(tiny_model, tmp_path / "bundle")
    expected = bits(tiny_model, target=older.name)
    assert bits(bundle)[0] == host_targets()[0].name
    uninstall()
    monkeypatch.setattr(programs, "compiler_digest", lambda: "a later release's")
    assert bits(bundle) == expected
    monkeypatch.setattr(programs, "INTERFACE_VERSION", 0)
    with pytest.raises(ModelError, match=f"no program that this version .*{INSTALL}"):
        LLM(bundle)


def test_what_needs_compiling_gets_one_line(tiny_model, tmp_path, uninstall):
    bundle = compiled(tiny_model, tmp_path / "bundle")
    (mlir := tmp_path / "model.mlir").write_text("module {}")
    uninstall()
    for arguments, says in [
        (["run", tiny_model, "Hi"], "is not a bundle"),
        (["pull", "owner/name"], "is not a bundle"),
        (["compile", mlir, "-o", tmp_path / "model.vmfb"], "must be compiled"),
        (["run", bundle, "Hi", "--target", "portable"], "must be compiled for portable"),
        (["run", bundle, "Hi", "--kv-cache-dtype", "int8"], "compiled with --kv-cache-dtype int8"),
    ]:
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        [line] = result.output.splitlines()
        assert result.exit_code == 1 and says in line and INSTALL in line
    with pytest.raises(ModelError, match="There is no folder"):
        LLM(tmp_path / "typo")


@pytest.mark.exhaustive
def test_a_bundle_carries_the_programs_for_adapters_and_an_int8_cache(tiny_model, tmp_path, uninstall):
    bundle = compiled(tiny_model, tmp_path / "bundle", "--enable-lora", "--kv-cache-dtype", "int8")
    loras = {"a": write_adapter(tmp_path / "adapter", tiny_model)}
    settings = [{}, {"loras": loras}, {"kv_cache_dtype": "int8"}, {"loras": loras, "kv_cache_dtype": "int8"}]
    expected = [bits(tiny_model, **each) for each in settings]
    uninstall()
    assert [bits(bundle, **each) for each in settings] == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["mtp", "vision", "vulkan"])
def test_a_bundle_carries_all_that_its_model_needs(tiny_model, tmp_path, uninstall, request, kind):
    model, prompt, options = tiny_model, "Hi", {"weights": "bf16"}
    if kind == "vulkan":
        options = {"device": request.getfixturevalue("vulkan").name}
    elif kind == "mtp":
        model = write_with_mtp(tmp_path / "model", "glm4_moe")
    else:
        model, prompt = write_vision_model(tmp_path / "model", "idefics3"), conversation()
    bundle = compiled(model, tmp_path / "bundle", *(f"--{name}={value}" for name, value in options.items()))
    expected = bits(model, prompt, **options)
    uninstall()
    assert bits(bundle, prompt, **options) == expected


@pytest.mark.exhaustive
@pytest.mark.skipif("RUNTIME_ONLY_VENV" not in os.environ, reason="`make test-ci` makes that install")
def test_the_documented_install_serves_a_bundle_and_lacks_the_compiler(tiny_model, tmp_path):
    bundle, scripts = compiled(tiny_model, tmp_path / "bundle"), Path(os.environ["RUNTIME_ONLY_VENV"], "bin")
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    row["body"] = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, **SEEDED}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))

    def batch(model):
        command = [scripts / "spurdog", "batch", model, "in.jsonl", "-o", "out.jsonl"]
        env = os.environ | {"SPURDOG_CACHE": str(tmp_path / "cache")}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert INSTALL in batch(tiny_model).stderr
    assert (done := batch(bundle)).returncode == 0, done.stderr
    [choice] = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert [each["logprob"] for each in choice["logprobs"]["content"]] == bits(bundle)[1]


@pytest.mark.parametrize("model", ["~no-such-user/model", "~no-such-user/model.mlir"])
def test_compile_names_a_path_in_an_unknown_users_home(model, tmp_path):
    result = CliRunner().invoke(main, ["compile", model, "-o", str(tmp_path / "out")], catch_exceptions=False)
    assert result.exit_code == 1 and model in result.output
