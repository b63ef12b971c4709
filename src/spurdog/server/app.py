"""The FastAPI app: each protocol's routes, and those for health, versions, metrics and cancelling."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Scope
from typing_extensions import TypedDict

import spurdog
from spurdog import LLM, EngineError, SpurdogError
from spurdog.server.http.access import AccessMiddleware, AccessPolicy
from spurdog.server.http.errors import APIError
from spurdog.server.http.metrics import make_registry
from spurdog.server.http.registry import ModelRegistry
from spurdog.server.http.request_log import RequestLogMiddleware, add_log_fields
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import json_response, route_path
from spurdog.server.protocols.anthropic import routes as anthropic
from spurdog.server.protocols.anthropic.messages import MessagesAdapter
from spurdog.server.protocols.llama_cpp import routes as llama_cpp
from spurdog.server.protocols.lora import routes as lora
from spurdog.server.protocols.ollama import replies as ollama_replies
from spurdog.server.protocols.ollama import routes as ollama
from spurdog.server.protocols.openai import routes as openai
from spurdog.server.protocols.openai.replies import Error, error_response
from spurdog.server.protocols.pooling import routes as pooling
from spurdog.server.protocols.responses import routes as responses
from spurdog.server.protocols.responses.store import DEFAULT_STORE_MIB
from spurdog.server.protocols.shortfin import routes as shortfin
from spurdog.server.protocols.shortfin.generate import GenerateAdapter
from spurdog.server.protocols.tokenize import routes as tokens
from spurdog.server.protocols.training import routes as training
from spurdog.server.ui import page


class Health(TypedDict):
    status: Literal["ok"]


class ModelVersion(TypedDict):
    id: str
    system_fingerprint: str
    fingerprint: dict[str, object]
    weight_version: str | None


class Version(TypedDict):
    version: str
    models: list[ModelVersion]


class Cancellation(TypedDict):
    id: str
    status: Literal["cancelled"]


def create_app(
    llm: LLM | Sequence[LLM] | Mapping[str, LLM] | ModelRegistry,
    *,
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    request_timeout: float | None = None,
    generate_format: str = "3.9",
    num_beams: int | None = None,
    allow_lora_updates: bool = False,
    default_model: str | None = None,
    auto_truncate: bool = False,
    response_store_size: int = DEFAULT_STORE_MIB,
    allow_weight_updates: bool = False,
) -> FastAPI:
    """An app that serves `llm`, to run or to mount in your own. Closing `llm` is left to you.

    Args:
        llm: A model, a list of them, or a dict of them by name. The first is the default.
        api_key: What clients must send, as a bearer token or in `x-api-key`.
        cors_origins: The other sites whose pages may call, or `["*"]`.
        allowed_hosts: The names to answer to, besides localhost and addresses, or `["*"]`.
        request_timeout: Seconds after which a request ends with a 504.
        generate_format: The Shortfin release, "3.9" or "3.2", whose shape `/generate` gives unary text.
        num_beams: The beams of a `/generate` request that doesn't say.
        allow_lora_updates: Lets clients load LoRA adapters from this machine or the Hub, and unload them.
        default_model: Answers the requests that name no model, or one that isn't served.
        auto_truncate: Cuts a text that is too long to embed or rerank, unless its request says not to.
        response_store_size: The MiB of memory for stored responses. With 0, none is stored.
        allow_weight_updates: Lets clients replace the weights from a folder on this machine, and pause.
    """
    app = FastAPI(
        title="spurdog",
        version=spurdog.__version__,
        redoc_url=None,
        docs_url=None,  # Both pages load their scripts from a CDN.
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys([APIError, SpurdogError, HTTPException], _handle_exception),
    )
    app.add_middleware(AccessMiddleware, AccessPolicy(api_key, cors_origins, allowed_hosts), _render_error)
    if cors_origins:  # Runs before the access checks, since a preflight request has no API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    app.add_middleware(RequestLogMiddleware)
    # The command line brings a registry of its own, which may load models on demand.
    models = llm if isinstance(llm, ModelRegistry) else ModelRegistry(llm, default_model)
    service = Service(models, request_timeout)
    tracker = app.state.request_tracker = service.tracker
    schema = OpenAPISchema(app, Error)
    registry = make_registry(models)
    for protocol in (openai, anthropic, ollama, llama_cpp, tokens):
        protocol.add_routes(app, schema, service)
    responses.add_routes(app, schema, service, response_store_size)
    pooling.add_routes(app, schema, service, auto_truncate)
    lora.add_routes(app, schema, service, allow_lora_updates)
    training.add_routes(app, schema, service, allow_weight_updates)
    page.add_routes(app)
    shortfin.add_routes(app, schema, service, generate_format, num_beams)

    @app.post("/v1/requests/{request_id:path}/cancel", **schema.of(Cancellation))
    async def cancel_request(request_id: str) -> Response:
        """Stops a request, by its response id, X-Request-Id or rid. Its reply ends with what it has."""
        tracker.stop(request_id)
        return json_response(Cancellation(id=request_id, status="cancelled"))

    @app.get("/health", **schema.of(Health))
    async def health() -> Response:
        """Fails with 503 if any engine is stuck or dead, or the server is shutting down."""
        tracker.check_accepting()
        for each in models.llms:
            try:
                each.check_health()
            except EngineError as error:
                raise APIError(503, str(error), code="engine_error") from None
        return json_response(Health(status="ok"))

    @app.get("/version", **schema.of(Version))
    async def version() -> Response:
        """Gives spurdog's version, and all that decides each loaded model's bits."""
        fingerprints = {llm.name: llm.fingerprint for llm, _ in models.loaded()}
        listed = [
            ModelVersion(
                id=name,
                system_fingerprint=each.id,
                fingerprint=asdict(each),
                weight_version=service.weight_versions.get(name),
            )
            for name, each in fingerprints.items()
        ]
        return json_response(Version(version=app.version, models=listed))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    return app


async def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"{error.detail}: {request.method} {request.scope['path'][:200]}. /openapi.json lists the routes."
        )
        error = APIError(error.status_code, message, headers=error.headers)
    return _render_error(request.scope, APIError.of(error))


def _render_error(scope: Scope, error: APIError) -> Response:
    """Renders an error in the format of the route's protocol."""
    add_log_fields(scope, error=error.code or "invalid_request")
    path = route_path(scope)
    if path == "/generate" and error.code:
        return GenerateAdapter.render_error(error)
    if path.startswith(ollama.PATH):
        return ollama_replies.error_response(error)
    return (MessagesAdapter.render_error if path.startswith(anthropic.PATH) else error_response)(error)
