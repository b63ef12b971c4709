"""A fast library and server for large language models compiled to IREE VMFBs.

The names here are the whole public API. Each is imported on first use, so `import spurdog` starts nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spurdog.api.llm import LLM
    from spurdog.api.text_stream import TextStream
    from spurdog.core.errors import (
        CacheFullError,
        ClosedError,
        ConfigError,
        EngineError,
        HandleDroppedError,
        ModelError,
        QueueFullError,
        RequestError,
        SpurdogError,
    )
    from spurdog.core.fingerprint import Fingerprint
    from spurdog.core.options import ChatOptions, Options
    from spurdog.core.outputs import (
        GenerationOutput,
        GenerationResult,
        GenerationStatus,
        Histogram,
        ModelDetails,
        ModelInfo,
        RankedDocument,
        RequestMetrics,
        Stats,
        ToolCall,
        Usage,
    )
    from spurdog.engine.output.handle import GenerationHandle
    from spurdog.runtime.manager import SystemManager
    from spurdog.runtime.paged_cache import PagedCache
    from spurdog.runtime.worker import Fiber, Worker
    from spurdog.server.app import create_app

    __version__: str

__all__ = [
    "LLM",
    "CacheFullError",
    "ChatOptions",
    "ClosedError",
    "ConfigError",
    "EngineError",
    "Fiber",
    "Fingerprint",
    "GenerationHandle",
    "GenerationOutput",
    "GenerationResult",
    "GenerationStatus",
    "HandleDroppedError",
    "Histogram",
    "ModelDetails",
    "ModelError",
    "ModelInfo",
    "Options",
    "PagedCache",
    "QueueFullError",
    "RankedDocument",
    "RequestError",
    "RequestMetrics",
    "SpurdogError",
    "Stats",
    "SystemManager",
    "TextStream",
    "ToolCall",
    "Usage",
    "Worker",
    "__version__",
    "create_app",
]

_HOMES = {
    "api.llm": ("LLM",),
    "api.text_stream": ("TextStream",),
    "core.errors": tuple(name for name in __all__ if name.endswith("Error")),
    "core.fingerprint": ("Fingerprint",),
    "core.options": ("ChatOptions", "Options"),
    "core.outputs": (
        "GenerationOutput",
        "GenerationResult",
        "GenerationStatus",
        "Histogram",
        "ModelDetails",
        "ModelInfo",
        "RankedDocument",
        "RequestMetrics",
        "Stats",
        "ToolCall",
        "Usage",
    ),
    "engine.output.handle": ("GenerationHandle",),
    "runtime.manager": ("SystemManager",),
    "runtime.paged_cache": ("PagedCache",),
    "runtime.worker": ("Fiber", "Worker"),
    "server.app": ("create_app",),
}

if not TYPE_CHECKING:  # Hidden, or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
