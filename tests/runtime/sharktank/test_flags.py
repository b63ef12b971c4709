"""Shortfin's command line, on `spurdog serve`."""

import json
import socket
import sys

import pytest
from cli.test_commands import listening
from click.testing import CliRunner
from runtime.sharktank.exports import GREEDY, OPTIONS, PROMPTS, tokens_of
from safetensors.numpy import save_file

from spurdog import ConfigError
from spurdog.cli import main


def files(exports, name):
    paths = {
        "--vmfb": f"{name}.mlir",
        "--model_config": f"{name}.json",
        "--tokenizer_json": "tokenizer.json",
        "--parameters": "model.irpa",
    }
    return [word for flag, path in paths.items() for word in (flag, exports.folder / path)]


def cached_tokens(http):
    replies = [http.post("/v1/completions", json={"prompt": PROMPTS[2], **OPTIONS}) for _ in range(2)]
    return replies[1].json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_whole_shortfin_command_line(spawn, exports, tensors, tmp_path):
    second = tmp_path / "second.safetensors"
    save_file({"output.weight": tensors.pop("output.weight")}, second)
    save_file(tensors, tmp_path / "first.safetensors")
    without_effect = [
        "use_native_impls",
        "amdgpu_async_allocations",
        "amdgpu_async_caching",
        "amdgpu_allow_device_reuse",
    ]
    flags = """--device local-task --device_ids 0 1 --host 127.0.0.1 --port 0 --root-path /llm
        --program_isolation per_call --amdgpu_allocators caching --chunk_block_size 2 --device_block_count 9
        --prefix_sharing_algorithm none --generate-format 3.2 --timeout-keep-alive 0"""
    process = spawn(
        "serve",
        *files(exports, "topk")[:-1],
        "first.safetensors",
        second,
        f"--tokenizer_config_json={exports.folder / 'tokenizer_config.json'}",
        *flags.split(),
        *(f"--{name}" for name in without_effect),
    )
    said, http = listening(process)
    for name in (*without_effect, "device_ids", "program_isolation", "amdgpu_allocators"):
        assert f"Note: {name} has no effect" in said
    assert "a KV cache of 144 tokens" in said
    with http:
        http.headers["Connection"] = "close"
        body = {"input_ids": PROMPTS, "sampling_params": {"max_completion_tokens": 24}}
        assert http.post("/generate", json=body | {"return_input_ids": True}).json() == GREEDY
        assert http.post("/generate", json=body).text.startswith("data: ")
        assert cached_tokens(http) == 0
        assert http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
    # With the default of 95 s, this would time out.
    with socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")


def test_flags_win_over_a_server_config_and_suit_a_checkpoint_too(spawn, tiny_model, tmp_path):
    settings = {"prefix_sharing_algorithm": "none", "chunk_block_size": 2, "decode_config": {"num_beams": 3}}
    (tmp_path / "server.json").write_text(json.dumps(settings))
    flags = "--server_config server.json --prefix_sharing_algorithm trie --device-block-count 9 --port 0"
    said, http = listening(spawn("serve", tiny_model, *flags.split()))
    assert "a KV cache of 144 tokens" in said and "Note: chunk_block_size has no effect" in said
    with http:
        assert cached_tokens(http) == 32
        reply = http.post("/generate", json={"text": "Hi", "sampling_params": {"max_completion_tokens": 2}})
        assert len(reply.json()["responses"][0]["responses"]) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give MODEL, --on-demand or --vmfb"),
        ("model --vmfb a", "Give either MODEL or --vmfb"),
        ("--vmfb a --model_config b", "also needs --tokenizer_json"),
        ("model --parameters a", "--parameters goes with --vmfb"),
        ("--vmfb a --model_config b --tokenizer_json c --weights int8", "--weights goes with MODEL"),
        ("model --root-path llm", "start with a slash"),
    ],
)
def test_flags_that_do_not_go_together(command, flags, words):
    status, _, err = command("serve", *flags.split())
    assert status == 2 and words in err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chunk_size": 2}, "chunk_size, which is not one of Shortfin's settings"),
        ({"prefix_sharing_algorithm": "radix"}, "must be 'none' or 'trie'"),
        ({"decode_config": {"top_k": 5}}, "send it in each request's sampling_params"),
    ],
)
def test_a_server_config_that_cannot_be_honoured(command, tmp_path, settings, words):
    (tmp_path / "server.json").write_text(json.dumps(settings))
    status, _, err = command("serve", "model", "--server_config", "server.json")
    assert status == 1 and words in err


def test_more_beams_than_the_export_has_logits_stops_start_up(command, exports):
    status, _, err = command("serve", *files(exports, "topk"), "--num_beams", 5, "--port", 0)
    assert status == 1 and "only its top 4 logits" in err and "Traceback" not in err


def test_compile_takes_an_export_and_its_vmfb_is_served_without_the_compiler(
    exports, vmfb, tmp_path, monkeypatch
):
    def compile_to(out, *flags):
        return CliRunner().invoke(
            main, ["compile", str(exports.folder / "plain.mlir"), "-o", str(out), *flags]
        )

    out = tmp_path / "model.vmfb"
    assert compile_to(out).exit_code == compile_to(tmp_path / "folder").exit_code == 0
    assert (tmp_path / "folder" / "program.vmfb").read_bytes() == out.read_bytes()
    assert "exists" in compile_to(out).output and "only -o" in compile_to(out, "--weights", "int8").output
    with exports.load("plain") as llm:
        context = llm.max_context
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "cache"))
    # The kernels' bound on a page table holds, whatever the config says.
    with exports.load(
        "plain", out, config=exports.config("plain", tmp_path / "c.json", max_seq_len=2**20)
    ) as llm:
        assert tokens_of(llm) == GREEDY and llm.max_context == context
        with pytest.raises(ConfigError, match="can't be updated"):
            llm.update_weights({})
