"""The routes of the Responses protocol."""

from fastapi import FastAPI, Request, Response

from spurdog.server.http.errors import APIError
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import json_response
from spurdog.server.protocols.bodies import unsupported
from spurdog.server.protocols.responses.adapter import ResponsesAdapter
from spurdog.server.protocols.responses.replies import DeletedResponse, ResponseEvent, ResponseObject
from spurdog.server.protocols.responses.requests import ResponsesRequest
from spurdog.server.protocols.responses.store import ResponseStore


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service, store_mebibytes: int) -> None:
    class StoringAdapter(ResponsesAdapter):
        store = ResponseStore(store_mebibytes)

    @app.post("/v1/responses", **schema.of(ResponseObject, request=ResponsesRequest, event=ResponseEvent))
    async def create_response() -> Response:
        """Answers a conversation, in OpenAI's Responses protocol."""
        return service.handle_generation(StoringAdapter)

    @app.get("/v1/responses/{response_id}", **schema.of(ResponseObject))
    async def retrieve_response(request: Request, response_id: str) -> Response:
        """Gives a stored response."""
        if request.query_params.get("stream", "false") != "false":
            raise unsupported("stream", True, "A stored response comes whole.")
        return Response(StoringAdapter.store.response(response_id), media_type="application/json")

    @app.delete("/v1/responses/{response_id}", **schema.of(DeletedResponse))
    async def delete_response(response_id: str) -> Response:
        """Removes a stored response."""
        StoringAdapter.store.delete(response_id)
        return json_response(DeletedResponse(id=response_id, object="response", deleted=True))

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def other_response_route() -> Response:
        message = "A stored response can only be fetched, deleted or continued. /openapi.json has the routes."
        raise APIError(404, message)
