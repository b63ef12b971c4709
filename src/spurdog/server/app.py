"""The FastAPI app: each protocol's routes, and those that operate the server."""

from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

import spurdog
from spurdog import LLM, EngineError, SpurdogError
from spurdog.server import page, tokens
from spurdog.server.anthropic import routes as anthropic
from spurdog.server.anthropic.messages import Messages
from spurdog.server.metrics import make_registry
from spurdog.server.openai import routes as openai
from spurdog.server.openai.replies import Error, error_response
from spurdog.server.refusals import Refusal
from spurdog.server.responses import routes as responses
from spurdog.server.schema import Schema
from spurdog.server.service import Service
from spurdog.server.shortfin import routes as shortfin
from spurdog.server.wire import json_response


class Health(TypedDict):
    status: Literal["ok"]


class Cancellation(TypedDict):
    id: str
    status: Literal["cancelled"]


def create_app(llm: LLM, *, generate_format: str = "3.9", num_beams: int | None = None) -> FastAPI:
    """An app that serves `llm`, to run or to mount in your own. Closing `llm` is left to you.

    Args:
        generate_format: The Shortfin release, "3.9" or "3.2", whose shape `/generate` gives unary text.
        num_beams: The beams of a `/generate` request that doesn't say.
    """
    app = FastAPI(
        title="spurdog",
        version=spurdog.__version__,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys([Refusal, SpurdogError, HTTPException], _refuse),
    )
    service = Service(llm)
    flights = app.state.flights = service.flights
    schema = Schema(app, Error)
    registry = make_registry(llm)
    for protocol in (openai, responses, anthropic, tokens):
        protocol.add_routes(app, schema, service)
    page.add_routes(app)
    shortfin.add_routes(app, schema, service, generate_format, num_beams)

    @app.post("/v1/requests/{request_id:path}/cancel", **schema.of(Cancellation))
    async def cancel_request(request_id: str) -> Response:
        """Stops a request, by its response id, X-Request-Id or rid. Its reply ends with what it has."""
        flights.stop(request_id)
        return json_response(Cancellation(id=request_id, status="cancelled"))

    @app.get("/health", **schema.of(Health))
    async def health() -> Response:
        """Fails with 503 if the engine is stuck or dead, or the server is shutting down."""
        flights.check_admitting()
        try:
            llm.check_health()
        except EngineError as error:
            raise Refusal(503, str(error), code="engine_error") from None
        return json_response(Health(status="ok"))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"{error.detail}: {request.method} {request.scope['path'][:200]}. /openapi.json lists the routes."
        )
        error = Refusal(error.status_code, message, headers=error.headers)
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return (Messages.refuse if path.startswith(anthropic.PATH) else error_response)(Refusal.of(error))
