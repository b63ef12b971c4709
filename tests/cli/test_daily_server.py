"""A configuration file, the systemd unit, `pull`, and suggestions for someone with no model."""

import configparser
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner
from server.harness import PATIENCE

from spurdog.cli import main, suggestions
from spurdog.cli.environment import read_flags_from_environment
from spurdog.cli.serve import serve

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "deploy" / "spurdog.service"
CONFIG = """# A comment
model: [a, b=c]
max_queue: 7
--max-model-len: 99
log-format: off
api-key: 0123
auto-truncate: yes
threads:
cors-origin: https://app.example.com
override-generation-config:
  temperature: 0.5
"""


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), env={"OPENBLAS_NUM_THREADS": "1"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_sets_flags_that_variables_and_the_command_line_override(tmp_path, monkeypatch, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG + "port: 1\nhost: a\n", encoding, newline="\r\n")
    monkeypatch.setenv("SPURDOG_PORT", "2")
    read_flags_from_environment(main)
    flags = serve.make_context("serve", ["--host", "b", "--config", str(tmp_path / "c.yaml")]).params
    expected = {
        "models": ("a", "b=c"),
        "max_queue": 7,
        "max_context": 99,
        "log_format": "off",
        "api_key": "0123",
    }
    expected |= {"auto_truncate": True, "threads": None, "cors_origin": ("https://app.example.com",)}
    expected |= {"override_generation_config": {"temperature": 0.5}, "port": 2, "host": "b"}
    assert {name: flags[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model: a\nmax-queu: 1", "line 2 of FILE, there is no flag 'max-queu'. Did you mean max-queue"),
        ("port: 1\nport: 2", "port is given twice"),
        ("port:8000", "with a space after the colon"),
        ("port: [1, 2]", "port takes one value"),
        ("port: many", "not a valid integer"),
        ("model: a\napi-key:", "api-key is empty"),
        ("model:\n\t- a", "Use spaces"),
        ('model: "C:\\models\\a"', "single quotes"),
        ("model: a\noverride-generation-config: {top-p: 1}", "Did you mean top_p"),
        ("on-demand: true\ndraft: a", "--draft is for one model"),
        ("model: a\nunload-after: 5", "need --on-demand"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    result = invoke("serve", "--config", tmp_path / "c.yaml")
    assert result.exit_code and words.replace("FILE", str(tmp_path / "c.yaml")) in result.stderr


@pytest.mark.exhaustive
def test_the_units_command_serves_a_pulled_model_and_tells_systemd(spawn, command, hub, cache, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    _, *arguments = shlex.split(unit["Service"]["ExecStart"].replace("/etc/spurdog", str(UNIT.parent)))
    (tmp_path / "cache").mkdir()
    (cache / "programs").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache" / "programs").symlink_to(cache / "programs")
    env = {"HOME": str(tmp_path), "SPURDOG_CACHE": str(tmp_path / "cache"), **hub.env}
    status, _, err = command("pull", "hf.co/acme/tiny", env=env)
    assert status == 0 and "is ready" in err
    hub.paths.clear()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(PATIENCE)
        env |= {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "SPURDOG_LOG_LEVEL": "warning"}
        process = spawn(*arguments, "--port", 0, env=env)
        assert systemd.recv(64) == b"READY=1"
    url = next(line for line in process.stderr if line.startswith(b"Serving on")).split()[-1].decode()
    body = {
        "model": "acme/tiny",
        "input": "x" * 40,
        "max_output_tokens": 2,
        "tools": [{"type": "web_search"}],
    }
    assert httpx.post(f"{url}/v1/responses", json=body, trust_env=False, timeout=PATIENCE).is_success
    process.terminate()
    [line] = process.stderr.read().splitlines()
    assert b"web_search" in line and process.wait() == 0
    assert not hub.paths and len(list(tmp_path.glob("kv-cache/*.kv"))) == 3


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="It needs systemd.")
def test_systemd_accepts_every_line_of_the_unit(tmp_path):
    (tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/spurdog/bin/spurdog", "/bin/true"))
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / UNIT.name], capture_output=True, text=True
    )
    assert result.returncode == 0 and UNIT.name not in result.stderr


@pytest.mark.parametrize("name", [[], ["serve"], ["chat"], ["run"], ["pull"]])
def test_with_no_model_those_that_fit_are_suggested(monkeypatch, name):
    for free, largest in ((5, 2.7), (60, 37), (1, 0.4)):
        monkeypatch.setattr("spurdog.runtime.devices.cpu.available_memory", lambda: free * 1e9)  # noqa: B023
        result = invoke(*name)
        sizes = [each.size_gb for each in suggestions.SUGGESTIONS if each.model in result.stderr]
        assert result.exit_code == 2 and suggestions.FIRST_TRY in result.stderr
        assert max(sizes, default=0.4) == largest


def test_the_manual_has_the_same_suggestions():
    table = (ROOT / "docs" / "choosing.md").read_text()
    for each in suggestions.SUGGESTIONS:
        assert f"| {each.machine_gb} GB | `{each.model}` | {each.size_gb:g} GB |" in table
