"""POST /v1/responses."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, ClassVar

from starlette.responses import Response

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError, rename_params
from spurdog.server.http.wire import json_response, to_json, typed_event
from spurdog.server.protocols.blocks import Block, BlockBuilder, Change, arguments_of
from spurdog.server.protocols.bodies import provenance_of, unsupported
from spurdog.server.protocols.openai.replies import error_body, error_response
from spurdog.server.protocols.responses import replies
from spurdog.server.protocols.responses.items import to_messages
from spurdog.server.protocols.responses.requests import ResponsesRequest
from spurdog.server.protocols.responses.store import ResponseStore
from spurdog.server.protocols.responses.tools import SEARCH, CustomInput, Origin, Toolbox

_PARAM_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
_STREAMS = {"text": "response.output_text", "reasoning": "response.reasoning_text"}


class ResponsesAdapter(ProtocolAdapter):
    id_prefix = "resp_"
    store: ClassVar[ResponseStore]

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = ResponsesRequest.read(fields)
        items, own_from = request.items(self.store)
        self._toolbox = toolbox = Toolbox(request.tools)
        self._messages = to_messages(request.instructions, items, own_from, toolbox)
        self._options = request.options(toolbox)
        self._stored_inputs = None if request.store is False else self.store.encode(items)
        if request.store and not self._stored_inputs:
            why = "This conversation is too large for the server's --response-store-size. Send store false."
            raise unsupported("store", True, why)
        self._custom_input = CustomInput()
        self.stream = request.stream
        self._llm = llm
        self._blocks = BlockBuilder()
        self._numbers = count()
        self._last: GenerationOutput | None = None
        self._initial: replies.ResponseObject = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": llm.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tools": toolbox.echoed,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "text": {"format": request.text.format or {"type": "text"}},
            "metadata": request.metadata,
            "store": self._stored_inputs is not None,
            "previous_response_id": request.previous_response_id,
        }
        try:
            to_json(self._initial)
        except ValueError:
            message = "The body has a number too large for a 64-bit float. Send a smaller one."
            raise APIError(400, message, code="invalid_json") from None

    def submit(self) -> list[GenerationHandle]:
        with rename_params(_PARAM_NAMES):
            return [self._llm.submit_chat(self._messages, **self._options)]

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        [output] = outputs
        return json_response(self._final_response(BlockBuilder.of(output), output))

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[str]:
        opening = self._opening()
        self._last = outputs[0]
        changes = self._blocks.push(self._last)
        return iter([opening, *(text for change in changes for text in self._events(change))])

    def render_final_events(self, failure: APIError | None) -> str:
        if failure is None:
            assert self._last
            response = self._final_response(self._blocks.all, self._last)
            return self._event(f"response.{response['status']}", response=response)
        error = error_body(failure)["error"]
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        failed = {**self._initial, "status": "failed", "error": {"code": code, "message": str(failure)}}
        return (
            self._opening()
            # The schema puts the fields beside `type`, but the stock client raises only for an `error`.
            + self._event("error", code=failure.code, message=str(failure), param=failure.param, error=error)
            + self._event("response.failed", response=failed)
        )

    @staticmethod
    def render_error(error: APIError) -> Response:
        return error_response(error)

    def _event(self, kind: str, **fields: object) -> str:
        return typed_event({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _opening(self) -> str:
        kinds = () if self._last else ("response.created", "response.in_progress")
        return "".join([self._event(kind, response=self._initial) for kind in kinds])

    def _events(self, change: Change) -> Iterator[str]:
        step, block = change
        place: dict[str, object] = {"item_id": self._id_of(block), "output_index": block.index}
        if step == "open":
            item = self._item(block, "in_progress")
            yield self._event("response.output_item.added", output_index=block.index, item=item)
        yield from (self._call_events if block.call else self._text_events)(step, block, place)
        if step == "close":
            yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _text_events(self, step: str, block: Block, place: dict[str, object]) -> Iterator[str]:
        stream, place = _STREAMS[block.kind], {**place, "content_index": 0}
        extra: dict[str, object] = {"logprobs": []} if block.kind == "text" else {}
        if step == "open":
            yield self._event("response.content_part.added", **place, part=_part(block))
        elif step == "delta":
            yield self._event(f"{stream}.delta", **place, delta=block.parts[-1], **extra)
        else:
            yield self._event(f"{stream}.done", **place, text=block.text, **extra)
            yield self._event("response.content_part.done", **place, part=_part(block))

    def _call_events(self, step: str, block: Block, place: dict[str, object]) -> Iterator[str]:
        assert block.call
        kind, name, _ = self._toolbox.origin(block.call.name)
        match kind, step:
            case "function", "delta":
                yield self._event("response.function_call_arguments.delta", **place, delta=block.parts[-1])
            case "function", "close":
                yield self._event(
                    "response.function_call_arguments.done", **place, name=name, arguments=block.text
                )
            case "custom", "open":
                self._custom_input = CustomInput()
            case "custom", "delta" if text := self._custom_input.push(block.parts[-1]):
                yield self._event("response.custom_tool_call_input.delta", **place, delta=text)
            case "custom", "close":
                yield self._event(
                    "response.custom_tool_call_input.done", **place, input=CustomInput().push(block.text)
                )

    def _id_of(self, block: Block) -> str:
        prefix = _ID_PREFIXES[self._toolbox.origin(block.call.name).type if block.call else block.kind]
        return f"{prefix}_{self._initial['id'].removeprefix(self.id_prefix)}{block.index}"

    def _item(self, block: Block, status: replies.ItemStatus = "completed") -> replies.Item:
        item: replies.OutputItem = {
            "id": self._id_of(block),
            "status": "incomplete" if block.truncated else status,
        }
        if block.call:
            return _call(item, block.call.id, self._toolbox.origin(block.call.name), block.text)
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "reasoning", "summary": [], "content": content}

    def _final_response(self, blocks: list[Block], last: GenerationOutput) -> replies.ResponseObject:
        usage = last.usage
        thought = "".join(block.text for block in blocks if block.kind == "reasoning")
        reasoning_tokens = len(self._llm.tokenize(thought, add_special_tokens=False)) if thought else 0
        response: replies.ResponseObject = {
            **self._initial,
            "status": "completed",
            "stop_reason": last.stop_reason,
            **provenance_of(last),
            "output": [self._item(block) for block in blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, usage.completion_tokens)},
                "total_tokens": usage.total_tokens,
            },
        }
        if last.finish_reason == "length":
            response["status"], response["incomplete_details"] = "incomplete", {"reason": "max_output_tokens"}
        if self._stored_inputs:
            self.store.add(response["id"], response, self._stored_inputs)
        return response


def _call(item: replies.OutputItem, call_id: str, origin: Origin, arguments: str) -> replies.Call:
    if origin.type == SEARCH:
        parsed = arguments_of(arguments)
        return {
            **item,
            "type": "tool_search_call",
            "call_id": call_id,
            "execution": "client",
            "arguments": parsed,
        }
    named: replies.NamedCall = {
        "id": item["id"],
        "status": item["status"],
        "call_id": call_id,
        "name": origin.name,
    }
    if origin.namespace:
        named["namespace"] = origin.namespace
    if origin.type == "custom":
        return {**named, "type": "custom_tool_call", "input": CustomInput().push(arguments)}
    return {**named, "type": "function_call", "arguments": arguments}


def _part(block: Block) -> replies.OutputText | replies.ReasoningText:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": block.text}
