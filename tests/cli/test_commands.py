"""The commands when all goes well, and their signals."""

import json
import re
import shutil
import signal
import socket
import time
import tomllib
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest
from server.harness import COMPLETIONS, PATIENCE, events_of

import spurdog

SHORT = ["--temperature", "0", "--max-tokens", "20", "--threads", "1"]


@pytest.fixture(scope="module")
def answer(tiny_model):
    with spurdog.LLM(tiny_model, threads=1) as llm:
        return llm.chat("Hello", temperature=0, max_tokens=20).text + "\n"


def imported(stderr):
    return set(re.findall(r"^import time:.*\| +(\S+)$", stderr, re.MULTILINE))


def listening(process):
    """What the server said as it started, and a client of it."""
    said = ""
    while not (match := re.search(r"Serving on (\S+)", said)):
        line = process.stderr.readline()
        assert line, said
        said += line.decode()
    return said, httpx.Client(base_url=match[1], timeout=PATIENCE, trust_env=False)


@pytest.mark.parametrize("name", [[], ["serve"], ["run"], ["compile"]])
def test_help_imports_nothing_heavy(command, name):
    status, out, err = command(*name, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert status == 0 and out.startswith(" ".join(["Usage: spurdog", *name]))
    modules = imported(err)
    assert "click" in modules
    assert not modules & {"numpy", "iree", "fastapi", "uvicorn", "tokenizers", "huggingface_hub", "rich"}


def test_the_manual_has_every_flag(command, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/cli.md").read_text()
    names = ("serve", "route", "run", "chat", "compile", "bench")
    helps = "".join(command(name, "--help")[1] for name in names)
    flag = re.compile(r"--[a-z][a-z_-]+")
    assert {*flag.findall(helps), "--version"} == set(flag.findall(manual))


def test_version_is_the_projects(command, pytestconfig):
    version = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version") == (0, f"spurdog {version}\n", "")


def test_run_prints_only_the_answer_to_stdout(command, tiny_model, answer):
    status, out, err = command("run", tiny_model, "Hello", *SHORT)
    assert (status, out) == (0, answer)
    assert "1 thread," in err and "tokens in" in err


@pytest.mark.exhaustive
def test_run_continues_the_text_if_there_is_no_template(command, endless_model):
    with spurdog.LLM(endless_model, threads=1) as llm:
        expected = llm.generate("Hello", seed=3, max_tokens=20).text
    assert command("run", endless_model, "Hello", "--seed", 3, "--max-tokens", 20)[:2] == (0, expected + "\n")


def test_a_hub_model_is_downloaded_once_and_then_works_offline(command, hub, answer):
    assert command("run", "acme/tiny", "Hello", *SHORT, env=hub.env)[:2] == (0, answer)
    assert command("run", "acme/tiny", "Hello", *SHORT)[:2] == (0, answer)


def test_a_compiled_bundle_runs_without_checkpoint_cache_or_compiler(command, tiny_model, tmp_path, answer):
    shutil.copytree(tiny_model, tmp_path / "checkpoint")
    assert command("compile", "checkpoint", "-o", "bundle", "--weights", "int8")[:2] == (0, "")
    shutil.rmtree(tmp_path / "checkpoint")
    env = {"SPURDOG_CACHE": tmp_path / "empty", "PYTHONPROFILEIMPORTTIME": "1"}
    status, out, err = command("run", "bundle", "Hello", *SHORT, env=env)
    assert (status, out) == (0, answer)
    assert {name for name in imported(err) if name in ("iree.runtime", "iree.compiler")} == {"iree.runtime"}


def test_serve_honours_its_flags_and_says_what_it_chose(spawn, tiny_model):
    flags = "--port 0 --threads 1 --device local-task --kv-cache-tokens 256 --max-context 100 --max-queue 2"
    process = spawn("serve", tiny_model, *flags.split())
    said, http = listening(process)
    for choice in ("1 thread,", "context of 100 tokens", "cache of 256 tokens", "http://127.0.0.1:"):
        assert choice in said
    with http:
        assert http.get("/v1/models").json()["data"][0]["id"] == str(tiny_model)
        reply = http.post(COMPLETIONS, json={"prompt": "Hi", "ignore_eos": True})
        assert reply.json()["usage"]["total_tokens"] == 100
        assert "queue holds 2" in http.post(COMPLETIONS, json={"prompt": ["Hi"] * 3}).text
        process.send_signal(signal.SIGINT)
        out, log = process.communicate()
    assert (out, process.returncode) == (b"", 0)
    assert [re.search(rb"status=(\d+)", line)[1] for line in log.splitlines()] == [b"200", b"200", b"400"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_during_a_stream_ends_it_properly_and_exits_0(spawn, endless_model, number):
    process = spawn("serve", endless_model, "--port", 0, "--threads", 1, "--drain-timeout", 0.1)
    _, http = listening(process)
    with http, http.stream("POST", COMPLETIONS, json={"prompt": "Hi", "stream": True}) as reply:
        parts = reply.iter_text()
        text = next(parts)
        process.send_signal(number)
        [last] = events_of(text + "".join(parts))[-1]["choices"]
    assert (last["finish_reason"], last["stop_reason"]) == ("length", "cancelled")
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 0


@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("closed pipe", 1)])
def test_run_streams_and_ends_quietly_when_interrupted(spawn, endless_model, ending, status):
    process = spawn("run", endless_model, "Hello", "--threads", 1)
    assert process.stdout.read(1)
    if ending == "Ctrl-C":
        process.send_signal(signal.SIGINT)
    else:
        process.stdout.close()
    assert process.wait(PATIENCE) == status
    assert process.stderr.read().decode().strip().endswith("MiB)")  # Nothing follows the start-up line.


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_does_not_wait_for_a_download(spawn, hub, number, status):
    process = spawn("serve", "acme/slow", "--port", 0, env=hub.env)
    assert hub.trickling.wait(PATIENCE)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == status


@pytest.mark.parametrize("name", ["serve", "run"])
def test_ctrl_c_again_and_again_ends_quietly(spawn, endless_model, name):
    process = spawn(name, endless_model, *(["--port=0"] if name == "serve" else ["Hello"]), "--threads=1")
    if name == "serve":
        listening(process)[1].close()
    else:
        assert process.stdout.read(1)
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.002)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == (0 if name == "serve" else 130)


@pytest.mark.parametrize("flag", ["-Sn", "-n"], ids=["soft", "hard"])
@pytest.mark.exhaustive
def test_more_clients_than_file_descriptors_are_served_or_told_429(spawn, endless_model, flag):
    under = ["sh", "-c", f'ulimit {flag} 128 && exec "$@"', "sh"]
    process = spawn("serve", endless_model, "--port=0", "--threads=1", "--log-format=off", under=under)
    _, http = listening(process)
    body = json.dumps({"prompt": "Hi", "stream": True})
    request = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with http, ExitStack() as stack:
        clients = []
        for _ in range(200):
            clients.append(
                stack.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port), PATIENCE))
            )
            clients[-1].sendall(request.encode())
        statuses = Counter(client.recv(12)[9:] for client in clients)
        assert http.get("/health").status_code == 200
    assert statuses.keys() == ({b"200"} if flag == "-Sn" else {b"200", b"429"}) and statuses[b"200"] > 40
