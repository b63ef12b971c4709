"""OpenAI's routes."""

from datetime import UTC, datetime

from fastapi import FastAPI, Response

from spurdog import LLM
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import json_response
from spurdog.server.protocols.openai import replies
from spurdog.server.protocols.openai.chat import ChatAdapter
from spurdog.server.protocols.openai.completions import CompletionsAdapter
from spurdog.server.protocols.openai.requests import ChatRequest, CompletionRequest


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service) -> None:
    created = datetime.now(UTC)

    def describe(llm: LLM, name: str) -> replies.Model:
        """`name` is the model's, or one of its adapters'."""
        return {
            "id": name,
            "parent": None if name == llm.name else llm.name,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "spurdog",
            "max_model_len": llm.max_context,
            "task": llm.info.task,
            "input_modalities": ["text", "image"] if llm.info.takes_images else ["text"],
            "type": "model",
            "lifecycle": "active",
            "display_name": name,
            "created_at": f"{created:%Y-%m-%dT%H:%M:%SZ}",
            "max_input_tokens": llm.max_context,
            "max_tokens": llm.max_context,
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

    @app.get("/v1/models/", include_in_schema=False)
    @app.get("/v1/models", **schema.of(replies.ModelList))
    async def list_models() -> Response:
        """Lists the models and their LoRA adapters. The first is the default."""
        data = [describe(llm, name) for llm in service.llms for name in (llm.name, *llm.loras)]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"object": "list", "data": data, "has_more": False, **ends})

    @app.get("/v1/models/{name:path}", **schema.of(replies.Model))
    async def retrieve_model(name: str) -> Response:
        """Describes a model."""
        found = service.find(name)
        base = next((llm for llm in service.llms if found.name in llm.loras), found)
        return json_response(describe(base, found.name))
