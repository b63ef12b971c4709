"""Downloads from a stand-in for the Hub, on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch_files
from checkpoints import TINY, random_tensors, write_checkpoint
from embedders import write_case
from ggufs import BLOCKY, Kind, write_gguf

from spurdog import ModelError
from spurdog.weights.gguf.files import choose_gguf

COMMIT = "c0ffee" * 6 + "c0de"
REFUSALS = {"gated": (403, "GatedRepo"), "absent": (401, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        parts += ["revision"] * (len(parts) == 3)
        name, folder = parts[2], self.server.root / parts[2]
        status, code = REFUSALS.get(name, (200, None))
        body = b""
        if code is None and parts[3] == "resolve":
            found = (path := folder.joinpath(*parts[5:])).is_file()
            status, code = (200, None) if found else (404, "EntryNotFound")
            body = path.read_bytes() if found else b""
        elif code is None:
            sizes = {p.relative_to(folder).as_posix(): p.stat().st_size for p in folder.rglob("*.*")}
            files = [
                {"type": "file", "path": name, "rfilename": name, "size": size, "oid": COMMIT}
                for name, size in sizes.items()
            ]
            listing = files if parts[3] == "tree" else {"id": f"o/{name}", "sha": COMMIT, "siblings": files}
            body = json.dumps(listing).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest(), "X-Error-Code": code}
        for header, value in {**headers, "Content-Length": len(body)}.items():
            if value is not None:
                self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def prepare(name, options="", **env):
            """The last line of stderr, if it failed."""
            settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
            kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
            code = f"from spurdog.store.prepare import prepare; prepare('o/{name}', {options})"
            done = subprocess.run(
                [sys.executable, "-c", code],
                env=kept | settings | {"HF_HOME": str(tmp_path / "home")} | env,
                capture_output=True,
                text=True,
            )
            return done.stderr.splitlines()[-1] if done.returncode else None

        server.prepare = prepare
        yield server
        server.shutdown()


def test_a_sharded_model_is_fetched_without_its_other_files_and_only_once(hub):
    (write_checkpoint(hub.root / "sharded", shards=2) / "consolidated.safetensors").write_text(
        "a second copy"
    )
    assert hub.prepare("sharded") is None
    assert not any("consolidated" in path for path in hub.asked)
    hub.asked.clear()
    assert hub.prepare("sharded") is None
    assert not hub.asked


def test_dense_modules_are_fetched_with_their_weights(hub):
    write_case(hub.root, "nomic-dense")
    assert hub.prepare("nomic-dense") is None
    assert any(path.endswith("6_Dense/model.safetensors") for path in hub.asked)


def test_pytorch_shards_and_the_template_for_tools_are_fetched(hub, cache):
    folder, tensors = write_checkpoint(hub.root / "pickled"), random_tensors(TINY)
    (folder / "model.safetensors").unlink()
    torch_files.save(folder / "shard.bin", tensors)
    index = {"weight_map": dict.fromkeys(tensors, "shard.bin")}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("From the Hub")
    write_gguf(folder / "m-Q4_K_M.gguf")
    assert hub.prepare("pickled") is None
    assert not any("gguf" in path for path in hub.asked)
    assert "From the Hub" in [path.read_text() for path in cache.glob("weights/*/*/tool_use.jinja")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", TINY | {"model_type": "mamba"}, "'mamba' is not supported"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "'NVFP4' is not supported"),
        ("adapter_config.json", {}, "weights and adapter_config.json"),
        ("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": ""}], "modules Pooling"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, name, content, words):
    (write_checkpoint(hub.root / "other") / name).write_text(json.dumps(content))
    assert words in hub.prepare("other")
    assert hub.asked and not any("safetensors" in path for path in hub.asked)


@pytest.mark.parametrize(("name", "words"), [("gated", "is gated"), ("absent", "no such model")])
def test_a_refusal_is_explained(hub, name, words):
    assert words in hub.prepare(name)


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_fetched(hub):
    write_checkpoint(hub.root / "large", TINY | {"num_hidden_layers": 1})
    assert "of memory is available" in hub.prepare("large", "memory=1000")
    assert not any("safetensors" in path for path in hub.asked)


def test_a_gguf_too_large_for_memory_is_refused_with_one_that_fits(hub):
    (folder := hub.root / "sizes").mkdir()
    for tag, kind in {"Q8_0": Kind.Q8_0, "Q5_0": Kind.Q5_0, "Q4_0": Kind.Q4_0}.items():
        write_gguf(folder / f"m-{tag}.gguf", BLOCKY, kind=lambda name, kind=kind: kind)
    memory = int(1.15 * (folder / "m-Q5_0.gguf").stat().st_size)
    assert hub.prepare("sizes:Q8_0", f"memory={memory}").endswith("or use o/sizes:Q5_0.")
    assert not list((hub.root / "home").rglob("*.gguf"))


def test_a_gguf_is_chosen_by_its_quantization_and_fetched_only_once(hub):
    (hub.root / "gguf").mkdir()
    write_gguf(hub.root / "gguf" / "m-F16.gguf", TINY, split=12)
    write_gguf(hub.root / "gguf" / "m-BF16.gguf", TINY)
    assert hub.prepare("gguf:f16") is None
    assert not any("BF16" in path for path in hub.asked)
    hub.asked.clear()
    assert hub.prepare("gguf:f16", "'int8'") is None
    # Another format is packed from the download, here as far as finding its size.
    assert "bf16 weights take" in hub.prepare("gguf:f16", "'bf16', memory=1", HF_HUB_OFFLINE="1")
    assert not hub.asked


@pytest.mark.parametrize(
    ("architecture", "words"),
    [("mamba", "'mamba', which is not supported. These are: "), ("llama", "of memory")],
)
def test_a_gguf_is_refused_from_its_header_alone(hub, architecture, words):
    (hub.root / "header").mkdir()
    write_gguf(hub.root / "header" / "m.Q8_0.gguf", architecture=architecture)
    assert words in hub.prepare("header:Q8_0", "memory=1000")
    assert not list((hub.root / "home").rglob("*.gguf"))


def test_a_repository_of_ggufs_needs_no_tag_even_if_it_has_a_config(hub):
    (folder := hub.root / "untagged").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for name in ("imatrix.gguf", "m-F16.gguf", "m-Q4_K_M-imat.gguf"):
        write_gguf(folder / name, TINY)
    assert hub.prepare("untagged") is None
    assert {path.rpartition("/")[2] for path in hub.asked if "resolve" in path} == {"m-Q4_K_M-imat.gguf"}


SIDE_FILES = ["a-mmproj-Q8_0.gguf", "imatrix.gguf", "eagle3-m-Q8_0.gguf", "m-mtp-Q4_K_M.gguf"]


def test_a_tag_names_one_gguf():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.f16.gguf", "m-IQ4_XS-imat.gguf"]
    chosen = {"q4_k": 0, "Q4_K_M": 1, "latest": 1, names[2]: 2, "UD-Q4_K_M": 2, "F16": 3, "IQ4_XS": 4}
    names += ["m-BF16.gguf", "m-Q4_K-imat.gguf", *parts, *SIDE_FILES]
    for tag, found in {"Q8_0": parts, **{tag: [names[n]] for tag, n in chosen.items()}}.items():
        assert choose_gguf("o/m", tag, names) == found
    with pytest.raises(ModelError, match=r"no GGUF for 'Q2_K'.*m\.f16"):
        choose_gguf("o/m", "Q2_K", names)
    assert choose_gguf("o/m", "Q6_K", ["m-imatrix-Q6_K.gguf"]) == ["m-imatrix-Q6_K.gguf"]


def test_with_no_tag_the_choice_is_llama_cpps():
    names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-F16.gguf", "m-Q4_0.gguf"]
    for first in range(len(names)):
        assert choose_gguf("o/m", "", [*SIDE_FILES, *sorted(names[first:])]) == [names[first]]
    with pytest.raises(ModelError, match="no GGUF of a model"):
        choose_gguf("o/m", "", SIDE_FILES)
