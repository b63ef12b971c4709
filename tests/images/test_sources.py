"""What a string may reach, tried on servers and folders of the test's own."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from spurdog import ConfigError
from spurdog.images import sources
from spurdog.images.sources import ImageError, MediaPolicy

DATA = bytes(range(256)) * 4


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        target = unquote(self.path.partition("/to/")[2])
        self.send_response(302 if target else 404 if "missing" in self.path else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(DATA)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as site:
        site.paths, site.url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


def test_a_data_uri_as_tools_write_it():
    for text in (
        base64.b64encode(DATA),
        base64.encodebytes(DATA),
        base64.urlsafe_b64encode(DATA).rstrip(b"="),
    ):
        assert MediaPolicy().read(f"DATA:image/jpg;base64,{text.decode()}") == DATA
    for url in (
        "data:image/png,abc",
        "data:image/png;base64,a",
        "data:;base64,é",
        "cat.png",
        "ftp://127.0.0.1/a",
        "",
    ):
        with pytest.raises(ImageError, match="base64"):
            MediaPolicy().read(url)


def test_by_default_nothing_is_fetched_or_opened(site, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    with pytest.raises(ImageError, match="--allowed-media-domains"):
        MediaPolicy().read(site.url)
    with pytest.raises(ImageError, match="--allowed-local-media-path"):
        MediaPolicy().read((tmp_path / "a").as_uri())
    assert not site.paths


def test_only_a_named_host_is_fetched_from_even_after_a_redirect(site, monkeypatch):
    policy, other = MediaPolicy(["127.0.0.1"]), f"http://localhost:{site.server_port}/secret"
    assert policy.read(site.url) == policy.read(f"{site.url}/to//here") == DATA
    for url in (
        other,
        f"{site.url}/to/{other}",
        other.replace("//", "//127.0.0.1@"),
        other.replace("localhost", "localhost\\@127.0.0.1"),
    ):
        with pytest.raises(ImageError, match="fetches only from"):
            policy.read(url)
    assert "/secret" not in site.paths
    with pytest.raises(ImageError, match="404"):
        policy.read(f"{site.url}/missing")
    monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", 100)
    with pytest.raises(ImageError, match="the limit"):
        policy.read(site.url)


def test_only_files_within_the_folder_are_opened(tmp_path):
    (folder := tmp_path / "open").mkdir()
    for path in (folder / "a b.png", tmp_path / "secret", tmp_path / "opened"):
        path.write_bytes(DATA)
    (folder / "link").symlink_to(tmp_path / "secret")
    policy, url = MediaPolicy(folder=folder), folder.as_uri()
    assert policy.read(f"{url}/a%20b.png") == DATA
    for outside in ("/../secret", "/%2e%2e/secret", "/link", "ed", "/../absent"):
        with pytest.raises(ImageError, match="opens only those in"):
            policy.read(url + outside)
    for unreadable in ("", "/absent", "/%00"):
        with pytest.raises(ImageError, match=r"not a file|can't be read"):
            policy.read(url + unreadable)


@pytest.mark.parametrize(
    "arguments", [("a.com",), (["https://a.com"],), (["*"],), (["a.com:80"],), ((), "/nowhere"), ((), "")]
)
def test_a_setting_that_could_be_misread_is_refused(arguments):
    with pytest.raises(ConfigError, match="allowed_"):
        MediaPolicy(*arguments)
