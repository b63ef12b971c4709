"""The state that routes share: the served models and the in-flight requests."""

import json
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from spurdog import LLM
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError
from spurdog.server.http.handler import RequestHandler, background_task
from spurdog.server.http.in_flight import RequestTracker
from spurdog.server.http.registry import Found, ModelRegistry
from spurdog.server.http.request_log import add_log_fields
from spurdog.server.http.threads import RequestThreads
from spurdog.server.http.wire import parse_object, read_body
from spurdog.server.http.writing import LargeJsonResponse, wait_for_disconnect


class Service:
    def __init__(self, models: ModelRegistry, timeout: float | None) -> None:
        self.models = models
        self.tracker = RequestTracker(timeout)
        self.weight_versions: dict[str, str | None] = {}
        """By a model's name, the label that a trainer sent with its latest weights."""
        self._threads = RequestThreads()

    def handle_generation(self, adapter_class: type[ProtocolAdapter]) -> Response:
        """The response of a route that generates."""
        return RequestHandler(self.models, self.tracker, self._threads, adapter_class)

    async def handle_call(self, request: Request, work: Callable[[LLM, dict[str, Any]], object]) -> Response:
        """The response of a route that needs a model but doesn't generate. `work` runs off the event loop."""

        def parse(body: bytes) -> tuple[dict[str, Any], Found]:
            fields = parse_object(body)
            return fields, self.models.find(fields.get("model"))

        self.tracker.check_accepting()
        try:
            async with self.tracker.deadline():
                body = await _body_of(request)
                fields, found = await self._threads.run(len(body), lambda: parse(body))
                add_log_fields(request.scope, model=found.name)
                with background_task(wait_for_disconnect(request.receive)) as client_gone:
                    async with self.models.using(found, client_gone) as in_use:
                        return _response(await self._threads.run(len(body), lambda: work(in_use.llm, fields)))
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            raise APIError.of(error) from None

    async def handle_query(self, request: Request, work: Callable[[dict[str, Any]], object]) -> Response:
        """The response of a route that loads no model. `work` gets the body, off the event loop."""
        try:
            body = await _body_of(request)
            return _response(await self._threads.run(len(body), lambda: work(parse_object(body))))
        except ClientDisconnect:
            return Response(status_code=499)


async def _body_of(request: Request) -> bytes:
    """A GET has its fields in its query."""
    return (
        await read_body(request)
        if request.method == "POST"
        else json.dumps({**request.query_params}).encode()
    )


def _response(result: object) -> Response:
    return result if isinstance(result, Response) else LargeJsonResponse(result)
