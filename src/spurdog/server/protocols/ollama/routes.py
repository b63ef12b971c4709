"""Ollama's routes."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

import spurdog
from spurdog import LLM, ModelDetails
from spurdog.server.http.registry import ModelRegistry, details_of
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import json_response
from spurdog.server.protocols.ollama import replies, requests
from spurdog.server.protocols.ollama.embeddings import OllamaEmbedAdapter, OllamaEmbeddingsAdapter
from spurdog.server.protocols.ollama.generation import OllamaChatAdapter, OllamaGenerateAdapter

PATH = "/api/"
API_VERSION = "0.33.0"
"""The release of Ollama whose API this follows. Clients choose their features by it."""
_NEVER = 2**32 - 1


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service) -> None:
    documented, models = partial(schema.of, error=replies.OllamaError), service.models

    @app.post("/api/chat", **documented(replies.OllamaReply, request=requests.OllamaChatRequest))
    async def ollama_chat() -> Response:
        """Answers a conversation, by default in lines of JSON."""
        return service.handle_generation(OllamaChatAdapter)

    @app.post("/api/generate", **documented(replies.OllamaReply, request=requests.OllamaGenerateRequest))
    async def ollama_generate() -> Response:
        """Answers a prompt, by default in lines of JSON."""
        return service.handle_generation(OllamaGenerateAdapter)

    @app.post("/api/embed", **documented(replies.OllamaEmbeddings, request=requests.OllamaEmbedRequest))
    async def ollama_embed() -> Response:
        """Gives a vector of unit length for each text."""
        return service.handle_generation(OllamaEmbedAdapter)

    @app.post(
        "/api/embeddings", **documented(replies.OllamaEmbedding, request=requests.OllamaEmbeddingsRequest)
    )
    async def ollama_embeddings() -> Response:
        """Gives one text's vector."""
        return service.handle_generation(OllamaEmbeddingsAdapter)

    @app.head("/api/tags", include_in_schema=False)
    @app.get("/api/tags", **documented(replies.OllamaModelList))
    async def ollama_tags(request: Request) -> Response:
        """Lists the models."""
        return await service.handle_query(
            request, lambda _: {"models": [_listed(each) for each, _ in models.listed()]}
        )

    @app.get("/api/ps", **documented(replies.OllamaModelList))
    async def ollama_ps() -> Response:
        """Lists the models that are loaded."""
        return json_response({"models": [_loaded(*each) for each in models.loaded()]})

    @app.post("/api/show", **documented(replies.OllamaShown, request=requests.OllamaModelRequest))
    async def ollama_show(request: Request) -> Response:
        """Describes a model, without loading it."""
        return await service.handle_query(request, lambda fields: _shown(_find(models, fields)))

    @app.post("/api/pull", **documented(replies.OllamaStatus, request=requests.OllamaModelRequest))
    async def ollama_pull(request: Request) -> Response:
        """Succeeds for a model that is served, since apps pull before they chat. It downloads nothing."""
        return await service.handle_query(
            request, lambda fields: _find(models, fields) and {"status": "success"}
        )

    @app.head("/api/version", include_in_schema=False)
    @app.get("/api/version", **documented(replies.OllamaVersion))
    async def ollama_version() -> Response:
        """The release of Ollama whose API this follows, and our own."""
        return json_response(replies.OllamaVersion(version=API_VERSION, spurdog_version=spurdog.__version__))


def _find(models: ModelRegistry, fields: dict[str, Any]) -> ModelDetails:
    request = requests.OllamaModelRequest.read(fields)
    return details_of(models.find(request.model or request.name))


def _listed(model: ModelDetails) -> replies.OllamaModel:
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": replies.timestamp(model.modified),
        "size": model.weight_bytes,
        "digest": model.digest,
        "details": _details(model),
        "capabilities": _capabilities(model),
    }


def _loaded(llm: LLM, expires_at: float | None) -> replies.OllamaModel:
    size = llm.details.weight_bytes + llm.info.kv_cache_bytes
    return {
        **_listed(llm.details),
        "size": size,
        "size_vram": 0 if llm.info.threads else size,
        "expires_at": replies.timestamp(expires_at or _NEVER),
        "context_length": llm.max_context,
    }


def _shown(model: ModelDetails) -> replies.OllamaShown:
    return {
        "modified_at": replies.timestamp(model.modified),
        "details": _details(model),
        "model_info": {
            "general.architecture": model.family,
            "general.basename": model.name,
            "general.parameter_count": model.parameters,
            f"{model.family}.context_length": model.max_context,
            f"{model.family}.embedding_length": model.hidden_size,
        },
        "capabilities": _capabilities(model),
    }


def _details(model: ModelDetails) -> dict[str, Any]:
    count = model.parameters
    return {
        "parent_model": "",
        "format": "irpa",
        "family": model.family,
        "families": [model.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M",
        "quantization_level": model.weights,
        "context_length": model.max_context,
        "embedding_length": model.hidden_size,
    }


def _capabilities(model: ModelDetails) -> list[str]:
    able = {
        "completion": model.task == "generate",
        "embedding": model.task == "embed",
        "tools": model.task == "generate" and model.has_chat_template,
        "insert": model.infills,
        "vision": model.takes_images,
        "thinking": model.task == "generate" and model.reasons,
    }
    return [name for name, has in able.items() if has]
