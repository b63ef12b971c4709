"""OpenAI's routes."""

from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response

from spurdog import ModelDetails
from spurdog.server.http.registry import details_of
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.protocols.openai import replies
from spurdog.server.protocols.openai.chat import ChatAdapter
from spurdog.server.protocols.openai.completions import CompletionsAdapter
from spurdog.server.protocols.openai.requests import ChatRequest, CompletionRequest


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service) -> None:
    created = datetime.now(UTC)

    def describe(model: ModelDetails, base: str | None) -> replies.Model:
        return {
            "id": model.name,
            "parent": base,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "spurdog",
            "max_model_len": model.max_context,
            "task": model.task,
            "input_modalities": ["text", "image"] if model.takes_images else ["text"],
            "type": "model",
            "lifecycle": "active",
            "display_name": model.name,
            "created_at": f"{created:%Y-%m-%dT%H:%M:%SZ}",
            "max_input_tokens": model.max_context,
            "max_tokens": model.max_context,
            "system_fingerprint": model.fingerprint.id if model.fingerprint else None,
            "fingerprint": asdict(model.fingerprint) if model.fingerprint else None,
        }

    chat = schema.of(replies.ChatCompletion, request=ChatRequest, event=replies.ChatCompletionChunk)
    completion = schema.of(replies.Completion, request=CompletionRequest, event=replies.Completion)

    @app.post("/v1/chat/completions", **chat)
    async def create_chat_completion() -> Response:
        """Answers a conversation."""
        return service.handle_generation(ChatAdapter)

    @app.post("/v1/completions", **completion)
    async def create_completion() -> Response:
        """Continues text or token ids, or each of a list of either."""
        return service.handle_generation(CompletionsAdapter)

    def model_list(_: object) -> replies.ModelList:
        data = [describe(*each) for each in service.models.listed()]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}

    def one_model(name: str) -> replies.Model:
        found = service.models.find(name)
        base = next((llm.name for llm in service.models.llms if found.name in llm.loras), None)
        return describe(details_of(found), base)

    @app.get("/v1/models/", include_in_schema=False)
    @app.get("/v1/models", **schema.of(replies.ModelList))
    async def list_models(request: Request) -> Response:
        """Lists the models and their LoRA adapters. The first is the default."""
        return await service.handle_query(request, model_list)

    @app.get("/v1/models/{name:path}", **schema.of(replies.Model))
    async def retrieve_model(request: Request, name: str) -> Response:
        """Describes a model."""
        return await service.handle_query(request, lambda _: one_model(name))
