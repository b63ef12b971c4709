"""POST /api/embed and the older /api/embeddings."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic_core
from numpy.typing import NDArray

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.http.errors import rename_params
from spurdog.server.http.wire import check_prompt_count
from spurdog.server.http.writing import Encoded
from spurdog.server.protocols.bodies import unsupported
from spurdog.server.protocols.ollama.replies import error_response, nanoseconds
from spurdog.server.protocols.ollama.requests import OllamaEmbeddingsRequest, OllamaEmbedRequest
from spurdog.server.protocols.pooling.routes import InputUsage, PoolingAdapter


class _EmbeddingAdapter(PoolingAdapter):
    id_prefix, task = "embd-", "embed"
    render_error = staticmethod(error_response)


class OllamaEmbedAdapter(_EmbeddingAdapter):
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._llm, self._request, self._started = llm, OllamaEmbedRequest.read(fields), time.perf_counter()
        self.keep_loaded, texts = self._request.keep_loaded, self._request.input
        if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
            check_prompt_count(len(texts), "input")
        elif not isinstance(texts, str):
            raise unsupported("input", texts, "Send text, or a list of texts.")

    def submit(self) -> Sequence[GenerationHandle]:
        request = self._request
        if not request.input:  # It only loads the model.
            return []
        with rename_params({"texts": "input"}):
            dimensions = request.dimensions or None
            return [self._llm.submit_embed(request.input, dimensions=dimensions, truncate=request.truncate)]

    def reply(self, outputs: Sequence[GenerationOutput], usage: InputUsage) -> dict[str, object]:
        vectors = (_normalized(each.embedding) for each in outputs if each.embedding is not None)
        return {
            "model": self._request.model or self._llm.name,
            "embeddings": (Encoded(pydantic_core.to_json(each.tolist()).decode()) for each in vectors),
            "total_duration": nanoseconds(self.load_seconds + time.perf_counter() - self._started),
            "load_duration": nanoseconds(self.load_seconds),
            "prompt_eval_count": usage["prompt_tokens"],
        }


class OllamaEmbeddingsAdapter(_EmbeddingAdapter):
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = OllamaEmbeddingsRequest.read(fields)
        self._llm, self._prompt, self.keep_loaded = llm, request.prompt, request.keep_loaded

    def submit(self) -> Sequence[GenerationHandle]:
        with rename_params({"texts": "prompt"}):
            return [self._llm.submit_embed(self._prompt, truncate=True)] if self._prompt else []

    def reply(self, outputs: Sequence[GenerationOutput], usage: InputUsage) -> dict[str, object]:
        vector = outputs[0].embedding if outputs else None
        return {"embedding": [] if vector is None else vector.tolist()}


def _normalized(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    """One that has unit length already keeps its bits."""
    length = float(np.linalg.norm(vector))
    return vector if abs(length - 1) < 1e-5 or not length else vector / np.float32(length)
