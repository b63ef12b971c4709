"""Downloads a checkpoint from the Hugging Face Hub into the Hub's own cache."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download

from spurdog.compiler.families import identify
from spurdog.compiler.sources import INDEX_FILE, SINGLE_FILE, TEXT_FILES, shard_names
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object


def download(model: str) -> Path:
    """The folder of `owner/name` or `owner/name@revision`. The folder's name is the commit."""
    repository, _, revision = model.partition("@")
    try:
        config = Path(hf_hub_download(repository, "config.json", revision=revision or None))
        # Refuse an unsupported model before its weights are fetched.
        identify(read_object(config))
        small = [*TEXT_FILES, INDEX_FILE]
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=small))
        # Weights are fetched on this thread: snapshot_download's pool would make Ctrl-C wait for them.
        try:
            hf_hub_download(repository, SINGLE_FILE, revision=folder.name)
        except errors.EntryNotFoundError as error:
            if (folder / INDEX_FILE).exists():
                for name in shard_names(folder / INDEX_FILE):
                    hf_hub_download(repository, name, revision=folder.name)
            elif isinstance(error, errors.LocalEntryNotFoundError):
                raise
        return folder
    except ModelError:
        raise
    except Exception as error:
        # The client's errors share no base class, and differ with its HTTP library.
        raise ModelError(_explain(model, error)) from error


def _explain(model: str, error: BaseException) -> str:
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    status = getattr(getattr(error, "response", None), "status_code", status)
    if isinstance(error, errors.HFValidationError):
        return f"{model!r} is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The Hub has no such revision as {model}. Check what follows the @."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model} has no config.json on the Hub. Check that it names a transformers checkpoint."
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
