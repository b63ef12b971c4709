"""Anthropic's routes."""

from fastapi import FastAPI, Request, Response

from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.protocols.anthropic.messages import MessagesAdapter, count_tokens
from spurdog.server.protocols.anthropic.replies import MessageError, MessageEvent, MessageReply, TokenCount
from spurdog.server.protocols.anthropic.requests import CountTokensRequest, MessagesRequest

PATH = "/v1/messages"


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service) -> None:
    @app.post(
        PATH, **schema.of(MessageReply, request=MessagesRequest, event=MessageEvent, error=MessageError)
    )
    async def create_message() -> Response:
        """Answers a conversation, in Anthropic's protocol."""
        return service.handle_generation(MessagesAdapter)

    @app.post(f"{PATH}/count_tokens", **schema.of(TokenCount, request=CountTokensRequest, error=MessageError))
    async def count_message_tokens(request: Request) -> Response:
        """Counts the tokens of a conversation's prompt."""
        return await service.handle_call(request, count_tokens)
