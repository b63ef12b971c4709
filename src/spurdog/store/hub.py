"""Downloads a checkpoint or a GGUF from the Hugging Face Hub into the Hub's own cache."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfApi, errors, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from spurdog.core.errors import ModelError, SpurdogError, UnavailableError
from spurdog.core.files import read_object
from spurdog.core.pooling import check_modules
from spurdog.core.spec import ModelSpec
from spurdog.models import identify
from spurdog.weights.dense import dense_files
from spurdog.weights.files import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS,
    MODELOPT_FILE,
    PROCESSOR_FILES,
    TEXT_FILES,
    WEIGHT_FILES,
    adapter_error,
    is_index,
    main_weight_file,
    shard_names,
    text_files,
)
from spurdog.weights.gguf.files import choose_gguf, fitting_gguf, gguf_models, mmproj_files

if TYPE_CHECKING:
    from spurdog.weights.gguf.header import Header

_TIMEOUT = 30


class Repository:
    """`owner/name` or `owner/name:tag`, either of which `@revision` may follow."""

    def __init__(self, model: str) -> None:
        name, _, revision = model.partition("@")
        self._model, self._revision = model, revision or None
        self._id, colon, self._tag = name.partition(":")
        with _explained(model):
            self._commit, self._sizes = self._list()
        self._names = list(self._sizes)
        has_weights = any(file in self._names for file in (*WEIGHT_FILES, ADAPTER_FILE))
        # Offline, the GGUFs that happen to be cached say nothing of which one is the default.
        only_ggufs = self._commit and not has_weights and gguf_models(self._names)
        self.means_gguf = bool(colon or only_ggufs)
        """Many repositories of GGUFs have a config.json too, so only other weights count against it."""

    def download(self, check: Callable[[Path, ModelSpec], object]) -> tuple[Path, ModelSpec]:
        """The checkpoint's folder, whose name is the commit. `check` may refuse it before the download."""
        if ADAPTER_FILE in self._names:
            raise adapter_error(self._model, any(name in self._names for name in WEIGHT_FILES))
        with _explained(self._model):
            config = read_object(self._fetch("config.json", self._revision))
            _, spec = identify(config)
            folder = Path(snapshot_download(self._id, revision=self._revision, allow_patterns=[*TEXT_FILES]))
            for name in {MODELOPT_FILE, *PROCESSOR_FILES}.intersection(self._names):
                self._fetch(name, folder.name)
            spec = check_modules(folder, spec)
            check(folder, spec)
            with self._unless_offline():
                text_files(folder)
                main = main_weight_file(self._model, config, self._names.__contains__)
                dense = dense_files(self._model, spec, self._names.__contains__)
            # Weights are fetched on this thread: snapshot_download's pool would make Ctrl-C wait for them.
            path = self._fetch(main, folder.name)
            for name in dense + (shard_names(path) if is_index(main) else []):
                self._fetch(name, folder.name)
            return folder, spec

    def download_gguf(self, check: "Callable[[Header], object]") -> tuple[list[Path], str, list[str]]:
        """The GGUF's parts, their commit, and their names."""
        from spurdog.weights.gguf.header import join

        with _explained(self._model):
            with self._unless_offline():
                names = choose_gguf(self._id, self._tag, self._names)
            if self._commit:
                check(join([_peek(self._id, name, self._commit) for name in names]))
            # The first is fetched by the revision's name, so that the Hub's cache learns its commit.
            first = self._fetch(names[0], self._revision)
            commit = first.parents[names[0].count("/")].name
            return [first, *(self._fetch(name, commit) for name in names[1:])], commit, names

    def download_mmproj(self, model: str, commit: str) -> list[Path]:
        """The vision tower of the GGUF with that name, if there is one."""
        with _explained(self._model):
            return [self._fetch(name, commit) for name in mmproj_files(model, self._names)[:1]]

    def download_adapter(self, check: Callable[[Path], object]) -> Path:
        """A GGUF, or else PEFT's folder, which `check` may refuse before its weights are downloaded."""
        with _explained(self._model):
            if self.means_gguf:
                return self._fetch(choose_gguf(self._id, self._tag, self._names)[0], self._revision)
            with self._unless_offline():
                if ADAPTER_FILE not in self._names:
                    raise ModelError(f"{self._model} has no {ADAPTER_FILE} or GGUF, so it is not an adapter.")
            check(folder := self._fetch(ADAPTER_FILE, self._revision).parent)
            for name in [name for name in ADAPTER_WEIGHTS if name in self._names][:1]:
                self._fetch(name, folder.name)
            return folder

    def gguf_that_fits(self, memory: int) -> str | None:
        """What to pass for the repository's largest quantization that would fit in `memory` bytes."""
        tag = fitting_gguf(self._sizes, memory)
        revision = f"@{self._revision}" if self._revision else ""
        return (
            f"{self._id}:{tag}{revision}" if tag and tag.lower() != (self._tag or "Q4_K_M").lower() else None
        )

    def _list(self) -> tuple[str | None, dict[str, int | None]]:
        """The commit and its files' sizes. With the Hub out of reach, None and those downloaded before."""
        try:
            info = HfApi().model_info(
                self._id, revision=self._revision, timeout=_TIMEOUT, files_metadata=True
            )
        except Exception as error:
            try:
                folder = _downloaded(self._id, self._revision)
            except errors.LocalEntryNotFoundError:
                if getattr(error, "response", None) is None:
                    raise
                raise error from None
            return None, dict.fromkeys(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        return info.sha, {file.rfilename: file.size for file in info.siblings or []}

    def _fetch(self, name: str, revision: str | None) -> Path:
        return Path(hf_hub_download(self._id, name, revision=revision))

    @contextmanager
    def _unless_offline(self) -> Iterator[None]:
        """Without the Hub's list, a missing file may only be one that was never downloaded."""
        try:
            yield
        except ModelError as error:
            if self._commit:
                raise
            raise errors.LocalEntryNotFoundError(self._model) from error


def downloaded_commit(model: str) -> str | None:
    """The commit that the main branch had when it was last downloaded, if the Hub's cache still knows."""
    with suppress(errors.LocalEntryNotFoundError):
        return _downloaded(model.partition(":")[0], None).name
    return None


def _downloaded(repository: str, revision: str | None) -> Path:
    return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))


def _peek(repository: str, name: str, commit: str | None) -> "Header":
    """Starts a download, and hangs up after the header."""
    from spurdog.weights.gguf.header import read_header

    url, headers = hf_hub_url(repository, name, revision=commit), build_hf_headers()
    headers["Accept-Encoding"] = "identity"
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT
    ) as response:
        hf_raise_for_status(response)
        length = int(response.headers.get("Content-Length", 1 << 62))
        return read_header(io.BufferedReader(_Body(response.iter_bytes())), f"{repository}:{name}", length)


class _Body(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except SpurdogError:
        raise
    except Exception as error:
        # The client's errors share no base class, and differ with its HTTP library.
        raise UnavailableError(_explain(model, error)) from error


def _explain(model: str, error: BaseException) -> str:
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    status = getattr(getattr(error, "response", None), "status_code", status)
    if isinstance(error, errors.HFValidationError):
        return f"{model!r} is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The Hub has no such revision as {model}. Check what follows the @."
    if isinstance(error, errors.RemoteEntryNotFoundError) and ":" in model:
        return f"A part of {model} is missing from the Hub. Choose another quantization."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model} lacks config.json or a shard on the Hub. Check that it is a checkpoint or has GGUFs."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{model} is not a folder, and the Hub has no such model that you may read. "
            "Check the name; for a private or gated model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{model} is no folder, isn't cached, and the Hub can't be reached. Connect, or pass a folder."
    if isinstance(error, OSError) and error.strerror:
        return f"Can't download {model}: {error.strerror}. Free some space, or set HF_HOME to another disk."
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Can't download {model}: {reason}. Try again."
