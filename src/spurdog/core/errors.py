"""Every error that spurdog raises on purpose. A message gives the cause, the numbers and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager


class SpurdogError(Exception):
    """The base of them all. The command line prints these without a traceback."""


class ModelError(SpurdogError):
    """A model can't be found, read, compiled or loaded."""


class UnavailableError(ModelError):
    """A model can't be downloaded or cached just now. Nothing is known to be wrong with the model itself."""


class ConfigError(SpurdogError, ValueError):
    """A start-up option, such as the device or the size of the cache, can't be honoured."""


class RequestError(SpurdogError, ValueError):
    """A request was refused before any work was done. `param` names the option at fault."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.index: int | None = None
        """If a list was given, the item at fault."""


@contextmanager
def naming_index(what: str, index: int | None) -> Iterator[None]:
    """Says which item of a list was refused. The index is None if there is no list."""
    try:
        yield
    except RequestError as error:
        if index is not None and error.index is None:
            error.index, error.args = index, (f"{what} {index}: {error}",)
        raise


class QueueFullError(SpurdogError):
    """Too many requests are waiting. The same request may succeed later."""


class EngineError(SpurdogError):
    """The engine failed or is stuck, so the request can't finish."""


class ClosedError(SpurdogError, RuntimeError):
    """The model or its manager has been shut down."""


class HandleDroppedError(SpurdogError, RuntimeError):
    """A handle was read after `drop()`."""

    def __init__(self, message: str = "GenerationHandle cannot be used after it is dropped.") -> None:
        super().__init__(message)


class UnknownOptionError(RequestError, TypeError):
    """An option is misspelt. It is a `TypeError` too, like any other unexpected keyword."""


class CacheFullError(SpurdogError):
    """A `PagedCache` has fewer free pages than were asked for."""
