"""POST /v1/messages."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from starlette.responses import Response

from spurdog import LLM, GenerationHandle, GenerationOutput, Usage
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError, rename_params
from spurdog.server.http.wire import json_response, typed_event
from spurdog.server.protocols.anthropic import replies
from spurdog.server.protocols.anthropic.requests import CountTokensRequest, MessagesRequest
from spurdog.server.protocols.blocks import Block, BlockBuilder, arguments_of
from spurdog.server.protocols.bodies import provenance_of, read_limit, submit_within_cache

_PARAM_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}
_SIGNATURE = "unsigned"  # Some clients send back only the thinking that has a signature.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesAdapter(ProtocolAdapter):
    id_prefix = "msg_"
    keep_alive = typed_event({"type": "ping"})

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._request = request = MessagesRequest.read(fields)
        self._messages, self._options = request.to_chat()
        self._options |= request.sampling_options()
        self._options["max_tokens"] = read_limit(request.max_tokens)
        self._options["stop"] = request.stop_sequences
        self._options["response_format"] = request.response_format()
        self.stream = request.stream
        self._llm, self._id = llm, response_id
        self._blocks = BlockBuilder()
        self._last: GenerationOutput | None = None

    def submit(self) -> list[GenerationHandle]:
        with rename_params(_PARAM_NAMES):
            return [submit_within_cache(partial(self._llm.submit_chat, self._messages), self._options)]

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        [output] = outputs
        content = [self._content(block) for block in BlockBuilder.of(output)]
        return json_response(self._message(content, output, self._finish_fields(output)))

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[str]:
        return map(typed_event, self._events(outputs[0]))

    def render_final_events(self, failure: APIError | None) -> str:
        if failure:
            return typed_event(replies.error_body(failure))
        assert self._last
        end = {
            "type": "message_delta",
            "delta": self._finish_fields(self._last),
            "usage": _usage(self._last.usage),
        }
        return typed_event(end) + typed_event({"type": "message_stop"})

    @staticmethod
    def render_error(error: APIError) -> Response:
        return replies.error_response(error)

    def _events(self, output: GenerationOutput) -> Iterator[dict[str, Any]]:
        if self._last is None:  # This waits for the first output, since it reports the cached tokens.
            message = self._message([], output, {"stop_reason": None, "stop_sequence": None})
            yield {"type": "message_start", "message": message}
        self._last = output
        for change, block in self._blocks.push(output):
            if change == "open":
                content = self._content(block)
                if content["type"] == "thinking":
                    content["signature"] = ""
                yield {"type": "content_block_start", "index": block.index, "content_block": content}
            elif change == "close":
                if block.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield {"type": "content_block_delta", "index": block.index, "delta": delta}
                yield {"type": "content_block_stop", "index": block.index}
            elif not self._is_hidden(block):
                kind, name = _DELTAS[block.kind]
                delta = {"type": kind, name: block.parts[-1]}
                yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _is_hidden(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._request.thinking.display == "omitted"

    def _content(self, block: Block) -> replies.ContentBlock:
        if block.call:
            return {
                "type": "tool_use",
                "id": block.call.id,
                "name": block.call.name,
                "input": arguments_of(block.text),
            }
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        thinking = "" if self._is_hidden(block) else block.text
        return {"type": "thinking", "thinking": thinking, "signature": _SIGNATURE}

    def _message(
        self, content: list[replies.ContentBlock], output: GenerationOutput, finish_fields: replies.StopFields
    ) -> replies.MessageReply:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._llm.name,
            "content": content,
            "usage": _usage(output.usage),
            **provenance_of(output),
            **finish_fields,
        }

    def _finish_fields(self, output: GenerationOutput) -> replies.StopFields:
        if output.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if output.finish_reason == "stop":
            if isinstance(output.stop_reason, str):
                return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
            return {"stop_reason": "end_turn", "stop_sequence": None}
        if output.stop_reason == "cancelled":
            return {"stop_reason": "max_tokens", "stop_sequence": None, "cancelled": True}
        if output.usage.completion_tokens == self._request.max_tokens:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}


def count_tokens(llm: LLM, fields: dict[str, Any]) -> replies.TokenCount:
    messages, options = CountTokensRequest.read(fields).to_chat()
    return {"input_tokens": len(llm.tokenize_chat(messages, **options))}


def _usage(usage: Usage) -> replies.MessageUsage:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
