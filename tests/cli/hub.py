"""Enough of the Hugging Face Hub, on loopback. A repository's name says how it behaves."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        files = dict(hub.files)
        if "/acme/mamba" in path:
            files["config.json"] = b'{"model_type": "mamba"}'
        name = path.rpartition("/")[2]
        if "/acme/gated" in path:
            self._answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif "/acme/" not in path:
            self._answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self._answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self._answer(200, json.dumps({"id": "acme/any", "sha": COMMIT, "siblings": siblings}).encode())
        elif name not in files:
            self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            trickle = "/acme/slow" in path and name == "model.safetensors"
            self._answer(200, files[name], {"ETag": f'"{_digest(files[name])}"'}, trickle)

    do_HEAD = do_GET

    def _answer(self, status, body, headers=(), trickle=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            while trickle and body and not self.server.closing.wait(0.05):
                self.server.trickling.set()
                self.wfile.write(body[:1])
                body = body[1:]
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextmanager
def mock_hub(checkpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
        hub.paths, hub.trickling, hub.closing = [], threading.Event(), threading.Event()
        hub.env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
