"""Answers one row: a request in OpenAI's batch format, or a prompt."""

import asyncio
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from pydantic_core import from_json, to_json
from starlette.types import ASGIApp, Message

import spurdog
from spurdog import LLM, EngineError, QueueFullError, RequestError
from spurdog.batch.rows import Row, column_of

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/messages",
)
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class RowFormat:
    column: str
    system: str | None

    def error_in(self, row: Row) -> str | None:
        """What is wrong with a row, as far as is known without the model."""
        fields = row.fields
        if row.error:
            return row.error
        if is_request(row):
            if str(fields.get("method", "POST")).upper() != "POST" or fields.get("url") not in URLS:
                return f"Its method must be POST, and its url one of {', '.join(URLS)}."
            if not isinstance(fields.get("body"), dict) or fields["body"].get("stream"):
                return "Its body must be an object, without stream."
            return "--system is for prompts. Put the message in the row's body." if self.system else None
        if (prompt := self.prompt_of(row)) is None:
            return f"It has no {self.column}, only {brief(list(fields))}. Name the field with --column."
        if not isinstance(prompt, str | list):
            return f"Its {self.column} must be text or a list of messages, not {brief(prompt)}."
        return None if prompt else f"Its {self.column} is empty."

    def prompt_of(self, row: Row) -> Any:
        return row.fields.get(column_of(row.fields, self.column) or "messages")


def is_request(row: Row) -> bool:
    """A table may have columns named url and body too."""
    return isinstance(row.fields.get("body"), dict) or {"custom_id", "method", "url"} <= row.fields.keys()


class Answerer:
    def __init__(self, llm: LLM, row_format: RowFormat) -> None:
        self._llm, self._format = llm, row_format
        self._app: ASGIApp | None = None

    async def result(self, row: Row) -> dict[str, Any]:
        """Raises only if the engine has failed, so that no row could be answered."""
        own: dict[str, Any] = {} if is_request(row) else {"input": row.fields, "output": None}
        if is_request(row) or row.error:  # A row that can't be read may be of either kind.
            own["response"] = None
        result = {"custom_id": row.fields.get("custom_id"), "line": row.line, **own, "error": None}
        if error := self._format.error_in(row):
            return result | _failure("invalid_row", error)
        while True:
            try:
                return result | await (self._request if is_request(row) else self._prompt)(row)
            except QueueFullError:
                await asyncio.sleep(_RETRY_SECONDS)
            except RequestError as refusal:
                return result | _failure(refusal.code or "invalid_request", str(refusal))
            except EngineError as failure:
                self._llm.check_health()
                return result | _failure("engine_error", str(failure))

    async def _prompt(self, row: Row) -> dict[str, Any]:
        llm, prompt, system = self._llm, self._format.prompt_of(row), self._format.system
        if llm.info.task == "embed":
            return {"output": (await llm.aembed(prompt)).tolist()}
        if isinstance(prompt, str) and not llm.has_chat_template:
            handle = llm.submit(prompt)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            handle = llm.submit_chat(
                [{"role": "system", "content": system}, *messages] if system else messages
            )
        with handle:
            [output] = await handle.aread_all()
        usage = {
            "prompt_tokens": output.usage.prompt_tokens,
            "completion_tokens": output.usage.completion_tokens,
        }
        reasoning = {"reasoning": output.reasoning_content} if output.reasoning_content else {}
        ending = {"finish_reason": output.finish_reason, "usage": usage}
        provenance = {"seed": output.seed, "system_fingerprint": output.system_fingerprint}
        return {"output": output.text, **reasoning, **ending, **provenance}

    async def _request(self, row: Row) -> dict[str, Any]:
        """It goes to the server's own routes, in this process, so it gets the same reply as over HTTP."""
        self._app = self._app or spurdog.create_app(self._llm, response_store_size=0)
        status, request_id, body = await _post(self._app, row.fields["url"], to_json(row.fields["body"]))
        if status == 429:
            raise QueueFullError
        if status >= 500:
            self._llm.check_health()
        response = {"response": {"status_code": status, "request_id": request_id, "body": body}}
        if status == 200:
            return response
        return response | _failure(body["error"]["code"] or "invalid_request", body["error"]["message"])


def _failure(code: str, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": message}}


async def _post(app: ASGIApp, path: str, body: bytes) -> tuple[int, str, Any]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await app(scope, incoming.get, send)
    head, *pieces = sent
    reply = from_json(b"".join(piece["body"] for piece in pieces))
    return head["status"], dict(head["headers"])[b"x-request-id"].decode(), reply
