"""Whether IREE's compiler is installed. Serving a bundle doesn't need it."""

from importlib import metadata, util

from spurdog.core.errors import ModelError


def has_compiler() -> bool:
    return util.find_spec("iree.compiler") is not None


def require_compiler(cause: str) -> None:
    """`cause` says why something must be compiled."""
    if not has_compiler():
        raise ModelError(
            f"{cause}, and IREE's compiler is not installed. Install it with: "
            f"pip install iree-base-compiler=={metadata.version('iree-base-runtime')}"
        )
