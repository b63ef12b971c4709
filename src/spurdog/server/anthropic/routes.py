"""Anthropic's routes."""

from fastapi import FastAPI, Request, Response

from spurdog.server.anthropic.messages import Messages, count_tokens
from spurdog.server.anthropic.replies import MessageError, MessageEvent, MessageReply, TokenCount
from spurdog.server.anthropic.requests import CountTokensRequest, MessagesRequest
from spurdog.server.schema import Schema
from spurdog.server.service import Service

PATH = "/v1/messages"


def add_routes(app: FastAPI, schema: Schema, service: Service) -> None:
    @app.post(
        PATH, **schema.of(MessageReply, request=MessagesRequest, event=MessageEvent, error=MessageError)
    )
    async def create_message() -> Response:
        """Answers a conversation, in Anthropic's protocol."""
        return service.exchange(Messages)

    @app.post(f"{PATH}/count_tokens", **schema.of(TokenCount, request=CountTokensRequest, error=MessageError))
    async def count_message_tokens(request: Request) -> Response:
        """Counts the tokens of a conversation's prompt."""
        return await service.answer(request, count_tokens)
