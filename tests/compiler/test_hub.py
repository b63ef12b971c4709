"""Downloads from a stand-in for the Hub, on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checkpoints import TINY, write_checkpoint

COMMIT = "c0ffee" * 6 + "c0de"
REFUSALS = {"gated": (403, "GatedRepo"), "absent": (401, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        name, folder = parts[2], self.server.root / parts[2]
        status, code = REFUSALS.get(name, (200, None))
        body = b""
        if code is None and parts[3] == "resolve":
            found = (folder / parts[5]).is_file()
            status, code = (200, None) if found else (404, "EntryNotFound")
            body = (folder / parts[5]).read_bytes() if found else b""
        elif code is None:
            files = [
                {"type": "file", "path": p.name, "rfilename": p.name, "size": p.stat().st_size, "oid": COMMIT}
                for p in folder.iterdir()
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

        def prepare(name):
            """The last line of stderr, if it failed."""
            settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
            kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
            code = f"from spurdog.compiler.store import prepare; prepare('o/{name}')"
            done = subprocess.run(
                [sys.executable, "-c", code],
                env=kept | settings | {"HF_HOME": str(tmp_path / "home")},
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


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    write_checkpoint(hub.root / "other", TINY | {"model_type": "mamba"})
    assert "'mamba' is not supported" in hub.prepare("other")
    assert hub.asked and not any("safetensors" in path for path in hub.asked)


@pytest.mark.parametrize(("name", "words"), [("gated", "is gated"), ("absent", "no such model")])
def test_a_refusal_is_explained(hub, name, words):
    assert words in hub.prepare(name)
