"""Each failure is one plain message and a non-zero exit."""

import os
import shutil
import socket
from pathlib import Path

import pytest


def message_of(result):
    status, out, err = result
    *progress, message = err.splitlines()
    assert (status, out) == (1, ""), err
    assert message.startswith("Error: ") and all(line.endswith(("...", "MiB)")) for line in progress), err
    return message


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("nobody/nothing", "no such model"),
        ("acme/gated", "is gated"),
        ("acme/mamba", "mamba"),
        ("not an id", "neither a folder nor a Hub id"),
        ("./missing", "no folder"),
    ],
)
def test_a_wrong_gated_or_unsupported_model_downloads_no_weights(command, hub, model, words):
    assert words in message_of(command("serve", model, "--port", 0, env=hub.env))
    assert not [path for path in hub.paths if path.endswith(".safetensors")]


def test_an_uncached_model_offline(command):
    assert "can't be reached" in message_of(command("run", "nobody/nothing", "Hi"))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_checkpoint_file_is_named(command, tiny_model, tmp_path, name):
    path = shutil.copytree(tiny_model, tmp_path / "model") / name
    os.truncate(path, path.stat().st_size // 2)
    assert name in message_of(command("run", "model", "Hi"))


def test_a_bundle_is_never_overwritten_and_its_truncated_weights_are_named(command, tiny_model, tmp_path):
    assert command("compile", tiny_model, "-o", "bundle")[0] == 0
    assert "not an empty folder" in message_of(command("compile", tiny_model, "-o", "bundle"))
    os.truncate(tmp_path / "bundle/weights.irpa", 5000)
    assert "weights.irpa has 5,000 bytes" in message_of(command("serve", "bundle", "--port", 0))


def test_a_disk_that_takes_no_more_is_left_with_no_half_written_files(command, tiny_model, tmp_path):
    # A limit on file size fails a write in the same place as a full disk, and needs no privilege.
    limited = ["sh", "-c", 'ulimit -f 32; exec "$@"', "sh"]
    result = command("compile", tiny_model, "-o", "out", under=limited, env={"SPURDOG_CACHE": "cache"})
    assert "SPURDOG_CACHE" in message_of(result)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_stdout(command, tiny_model):
    with Path("/dev/full").open("w") as full:
        assert "No space left" in message_of(command("run", tiny_model, "Hi", stdout=full))


def test_a_busy_port_is_reported_before_the_model_is_looked_for(command, hub):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        message = message_of(command("serve", "acme/tiny", "--port", port, env=hub.env))
    assert f"Port {port}" in message and "in use" in message
    assert hub.paths == []


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--weights", "int3"), ("--device", "abacus"), ("--threads", "0"), ("--temperature", "-1.0")],
)
def test_a_bad_option_costs_no_download(command, hub, flag, value):
    assert value in message_of(command("run", "acme/tiny", "Hi", flag, value, env=hub.env))
    assert hub.paths == []


def test_a_prompt_longer_than_the_context(command, tiny_model):
    assert "context is 512" in message_of(command("run", tiny_model, "x" * 600))
