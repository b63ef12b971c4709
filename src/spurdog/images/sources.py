"""Gets an image's bytes. A string comes from a client, so it reaches only what a `MediaPolicy` allows."""

import base64
import binascii
import http.client
import os
import stat
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from spurdog.core.errors import ConfigError

MAX_IMAGE_BYTES = 64 * 2**20
_FETCH_SECONDS = 15.0
_PIECE_BYTES = 2**16


class ImageError(Exception):
    """Its text follows the name of the message's part."""


class MediaPolicy:
    def __init__(self, domains: Sequence[str] = (), folder: str | Path | None = None) -> None:
        if isinstance(domains, str) or not all(isinstance(each, str) and _is_host(each) for each in domains):
            raise ConfigError(
                f"allowed_media_domains must be a list of host names, such as example.com, not {domains!r}."
            )
        self._domains = frozenset(each.lower().strip("[]") for each in domains)
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        if self._folder and not (folder and self._folder.is_dir()):
            raise ConfigError(f"allowed_local_media_path must be a folder, and {str(folder)!r} is not one.")

    def read(self, url: str) -> bytes:
        scheme = url[:6].partition(":")[0].lower()
        try:
            if scheme == "data":
                return _from_data_uri(url)
            if scheme in ("http", "https"):
                return self._fetch(url)
            if scheme == "file":
                return self._open(url)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ImageError(f"can't be read ({error!s:.200})") from None
        raise ImageError(
            "must be a data URI, such as data:image/png;base64,... In Python, give a file as a pathlib.Path"
        )

    def check_host(self, url: str) -> None:
        parts = urlsplit(url)
        # Parsers disagree on where the host is in a URL that has credentials or a backslash.
        if (
            parts.scheme not in ("http", "https")
            or parts.hostname not in self._domains
            or {"@", "\\"} & set(parts.netloc)
        ):
            raise ImageError(
                f"leads to {parts.hostname!r:.100}, and this server fetches only from hosts that "
                "--allowed-media-domains names. Send the image as a data URI"
            )

    def _fetch(self, url: str) -> bytes:
        self.check_host(url)
        deadline, data = time.monotonic() + _FETCH_SECONDS, bytearray()
        request = urllib.request.Request(url, headers={"User-Agent": "spurdog"})
        with urllib.request.build_opener(_CheckedRedirects(self)).open(
            request, timeout=_FETCH_SECONDS
        ) as response:
            while piece := response.read1(_PIECE_BYTES):
                data += piece
                check_size(len(data))
                if time.monotonic() > deadline:
                    raise ImageError(f"took over {_FETCH_SECONDS:g} s to fetch. Send the image as a data URI")
        return bytes(data)

    def _open(self, url: str) -> bytes:
        parts = urlsplit(url)
        if self._folder and parts.netloc in ("", "localhost"):
            path = Path(os.path.realpath(urllib.request.url2pathname(parts.path)))
            if path.is_relative_to(self._folder):
                return read_file(path)
        raise ImageError(
            "is a local file, and this server opens only those in --allowed-local-media-path. "
            "Send the image as a data URI"
        )


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    max_redirections = 3

    def __init__(self, policy: MediaPolicy) -> None:
        self._policy = policy

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # Or its body would be read, however long.
        self._policy.check_host(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ImageError(f"is {str(path)!r:.200}, which is not a file")
        check_size(status.st_size)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ImageError(f"can't be read ({error!s:.300})") from None


def check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"is over {MAX_IMAGE_BYTES >> 20} MiB, the limit. Send a smaller image")


def _from_data_uri(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError("must be a data URI in base64, such as data:image/png;base64,... Encode it so")
    try:
        # Tools wrap lines, drop the padding, and use the alphabet for URLs.
        return base64.urlsafe_b64decode(data + "==")
    except (binascii.Error, ValueError):
        raise ImageError("is not valid base64. Encode the file's bytes again") from None


def _is_host(name: str) -> bool:
    return bool(name) and not set(name) & set("/*@, ") and name.count(":") != 1
