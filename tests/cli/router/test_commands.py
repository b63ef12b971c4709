import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from spurdog.cli import main, replicas

URL = "http://127.0.0.1:8001"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["route", "127.0.0.1:8001"], "must be like http://"),
        (["route", f"{URL}/v1"], "with no path"),
        (["route", "http://127.0.0.1:port"], "must be like http://"),
        (["route", URL, f"{URL}/"], "twice"),
        (["route", URL, "--drain-timeout=nan"], "0 or more seconds"),
        (["route", URL, "--request-timeout=0"], "not in the range"),
        (["route", URL, "--api-key="], "printable ASCII"),
        (["serve", "model", "--replicas=100000"], "need a core each"),
        (["serve", "model", "--replicas=2", "--device=cuda:1"], "on each GPU"),
        (["serve", "model", "--replicas=2", "--cors-origin=*"], "--cors-origin can't go with --replicas"),
        (["serve", "model", "--replicas=2", "--root-path=/a"], "--root-path can't go with --replicas"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(arguments, message):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize("arguments", [["route", URL], ["serve", "model", "--replicas=1"]])
def test_a_missing_extra_is_named(arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang_router", None)
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1 and "pip install 'spurdog[router]'" in result.output


def test_an_empty_key_in_the_environment_is_refused():
    result = CliRunner().invoke(main, ["route", URL], env={"SPURDOG_API_KEY": ""})
    assert result.exit_code == 2 and "not empty" in result.output


def test_a_busy_port_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = CliRunner().invoke(main, ["route", URL, f"--port={busy.getsockname()[1]}"])
    assert result.exit_code == 1 and "in use" in result.output


def test_a_model_that_cannot_load_is_reported_once(tmp_path):
    command = ["serve", str(tmp_path), "--replicas=2", "--threads=1", "--port=0"]
    result = subprocess.run([sys.executable, "-m", "spurdog", *command], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("Error:")) == (1, 1)


def test_replicas_get_whole_cores_of_their_own(monkeypatch):
    monkeypatch.setattr("spurdog.runtime.devices.cpu.default_threads", lambda: 5)
    monkeypatch.setattr(replicas, "_cores", lambda: [{n, n + 5} for n in range(5)])
    assert replicas._split_cores(2, None) == [(2, {0, 1, 5, 6}), (2, {2, 3, 7, 8})]
    assert replicas._split_cores(2, 3) == [(3, set())] * 2


def test_replicas_are_refused_on_windows(monkeypatch):
    monkeypatch.setattr(replicas, "sys", SimpleNamespace(platform="win32"))
    result = CliRunner().invoke(main, ["serve", "model", "--replicas=2"])
    assert result.exit_code == 2 and "Windows" in result.stderr
