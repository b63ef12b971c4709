"""One log line for each request. It never has a body, a query or a key."""

import json
import logging
import re
import secrets
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spurdog import RequestMetrics
from spurdog.server.http.in_flight import CLIENT_ID
from spurdog.server.http.wire import route_path

LOGGER = "spurdog.requests"
_log = logging.getLogger(LOGGER)
_LOG_FIELDS = "spurdog.notes"
_POLLED = ("/health", "/metrics", "/static/markdown")
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


def add_log_fields(scope: Scope, **fields: object) -> None:
    """Adds fields to the request's log line."""
    scope.get(_LOG_FIELDS, {}).update(fields)


def metric_fields(parts: Sequence[RequestMetrics]) -> dict[str, float]:
    """The tokens and times of a request, from those of its handles."""
    if not parts:
        return {}
    tokens = sum(each.completion_tokens for each in parts)
    fields: dict[str, float] = {
        "prompt_tokens": sum(each.prompt_tokens for each in parts),
        "cached_tokens": sum(each.cached_tokens for each in parts),
        "completion_tokens": tokens,
    }
    if queued := [each.queue_time for each in parts if each.queue_time is not None]:
        fields["queue_seconds"] = round(min(queued), 3)
    if firsts := [each.time_to_first_token for each in parts if each.time_to_first_token is not None]:
        fields["first_token_seconds"] = round(min(firsts), 3)
    if decoding := max(each.decode_time or 0 for each in parts):
        fields["tokens_per_second"] = round((tokens - len(firsts)) / decoding, 1)
    return fields


class RequestLogMiddleware:
    """Logs each request. It adds an X-Request-Id to any reply without one, so that its line can be found."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, path = time.monotonic(), route_path(scope)
        given = Headers(scope=scope).get("x-request-id", "")
        fields: dict[str, Any] = {
            "id": given if CLIENT_ID.fullmatch(given) else f"req-{secrets.token_hex(16)}",
            "method": scope["method"],
            "path": path[:200],
            "status": 500,
        }
        scope[_LOG_FIELDS] = fields

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"], headers = message["status"], list(message.get("headers", ()))
                if own := dict(headers).get(b"x-request-id"):
                    fields["id"] = own.decode("latin-1")
                else:
                    message = {**message, "headers": [*headers, (b"x-request-id", fields["id"].encode())]}
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            level = logging.DEBUG if path in _POLLED and fields["status"] == 200 else logging.INFO
            if _log.isEnabledFor(level):
                fields["seconds"] = round(time.monotonic() - start, 3)
                line = " ".join(f"{name}={_quoted(value)}" for name, value in fields.items())
                _log.log(level, "%s", line, extra={"request": fields})


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with a request's fields or else the record's message."""

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "request", None) or {"message": super().format(record)}
        return json.dumps({"time": when, "level": record.levelname.lower(), **fields})


def _quoted(value: object) -> str:
    """Quotes a client's text, so that it can't forge a line or a field, or control a terminal."""
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)
