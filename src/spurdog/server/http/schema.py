"""The OpenAPI document. Routes read and write their own bodies, so FastAPI can't infer their schemas."""

from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter

_REF = "#/components/schemas/{model}"


class OpenAPISchema:
    """Collects body types as routes are added, and builds their schemas when the document is requested."""

    def __init__(self, app: FastAPI, error: type) -> None:
        self._app = app
        self._error = error
        self._body_types: list[type] = []
        app.openapi = self._document  # type: ignore[method-assign]

    def of(
        self,
        reply: type | None,
        *,
        request: type | None = None,
        event: type | None = None,
        error: type | None = None,
    ) -> dict[str, Any]:
        """Returns the keyword arguments that document a route, for FastAPI's decorator.

        With no `reply`, that is plain text.
        """
        content = {"application/json": self._schema(reply)} if reply else {"text/plain": {}}
        if event is not None:
            content["text/event-stream"] = self._schema(event)
        error_response = {
            "description": "A refusal",
            "content": {"application/json": self._schema(error or self._error)},
        }
        arguments: dict[str, Any] = {
            "responses": {200: {"content": content}, "4XX": error_response, "5XX": error_response}
        }
        if request is not None:
            request_id = {
                "name": "X-Request-Id",
                "in": "header",
                "description": "An id to cancel the request by.",
                "schema": {"type": "string"},
            }
            body = {"required": True, "content": {"application/json": self._schema(request)}}
            arguments["openapi_extra"] = {"requestBody": body, "parameters": [request_id]}
        return arguments

    def _schema(self, body_type: type) -> dict[str, Any]:
        if body_type not in self._body_types:
            self._body_types.append(body_type)
        return {"schema": {"$ref": _REF.format(model=body_type.__name__)}}

    def _document(self) -> dict[str, Any]:
        document = FastAPI.openapi(self._app)
        _, schemas = TypeAdapter.json_schemas(
            [(body_type, "validation", TypeAdapter(body_type)) for body_type in self._body_types],
            ref_template=_REF,
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document
