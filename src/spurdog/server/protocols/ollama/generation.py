"""POST /api/chat and /api/generate."""

import json
import logging
import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from starlette.responses import Response

from spurdog import LLM, GenerationHandle, GenerationOutput, RequestError, ToolCall
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError, rename_params
from spurdog.server.http.wire import to_json
from spurdog.server.http.writing import LargeJsonResponse
from spurdog.server.protocols.blocks import arguments_of
from spurdog.server.protocols.bodies import provenance_of, submit_within_cache, unsupported
from spurdog.server.protocols.ollama import replies
from spurdog.server.protocols.ollama.replies import OllamaReply, nanoseconds
from spurdog.server.protocols.ollama.requests import (
    PARAM_NAMES,
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaGeneration,
    content_of,
)
from spurdog.server.protocols.openai.adapter import finite, token_name

_REPLY_SHARE = 0.25
"""Of the context, what is left for the reply when a conversation has to be cut."""

_log = logging.getLogger("spurdog.server")


class _GenerationAdapter(ProtocolAdapter):
    id_prefix = "ollama-"
    keep_alive = None
    stream_type = "application/x-ndjson"
    render_error = staticmethod(replies.error_response)

    def _start(self, llm: LLM, request: OllamaGeneration, only_loads: bool) -> None:
        """A request with no input only loads or unloads the model."""
        self.stream, self.keep_loaded = request.stream and not only_loads, request.keep_loaded
        self._llm, self._name, self._only_loads = llm, request.model or llm.name, only_loads
        self._options, self._logprobs = request.sampling_options(llm), request.logprobs
        self._started = time.perf_counter()

    @abstractmethod
    def _submit(self) -> GenerationHandle: ...

    @abstractmethod
    def _content(self, output: GenerationOutput | None) -> OllamaReply:
        """The fields that carry the text. It is called once for each output, in order."""

    def _last_fields(self) -> OllamaReply:
        return {}

    def submit(self) -> list[GenerationHandle]:
        if self._only_loads:
            return []
        with rename_params(PARAM_NAMES):
            self._handle = self._submit()
        return [self._handle]

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        if not outputs:
            reason = "unload" if self.keep_loaded == 0 else "load"
            return LargeJsonResponse({**self._chunk(None), "done": True, "done_reason": reason})
        return LargeJsonResponse({**self._chunk(outputs[0]), **self._end(outputs[0])})

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[str]:
        output = outputs[0]
        chunk = self._chunk(output)
        said = {**chunk, **chunk.get("message", {})}
        if any(said.get(name) for name in ("content", "response", "thinking", "tool_calls", "logprobs")):
            yield to_json(chunk) + "\n"
        if output.finish_reason:
            yield to_json({**self._chunk(None), **self._end(output)}) + "\n"

    def render_final_events(self, failure: APIError | None) -> str:
        return to_json({"error": str(failure)}) + "\n" if failure else ""

    def _chunk(self, output: GenerationOutput | None) -> OllamaReply:
        now = replies.timestamp(time.time())
        chunk: OllamaReply = {"model": self._name, "created_at": now, **self._content(output), "done": False}
        if output and self._logprobs:
            rows = zip(output.generated_ids, output.generated_log_probs, output.top_logprobs, strict=True)
            chunk["logprobs"] = [
                {**self._entry(token, logprob), "top_logprobs": [self._entry(*each) for each in top]}
                for token, logprob, top in rows
            ]
        return chunk

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._llm.token_bytes(token)
        return {"token": token_name(data), "logprob": finite(logprob), "bytes": list(data)}

    def _end(self, output: GenerationOutput) -> OllamaReply:
        metrics = self._handle.get_metrics()
        return {
            "done": True,
            "done_reason": "length" if output.finish_reason == "length" else "stop",
            **self._last_fields(),
            **provenance_of(output),
            "total_duration": nanoseconds(self.load_seconds + time.perf_counter() - self._started),
            "load_duration": nanoseconds(self.load_seconds),
            "prompt_eval_count": metrics.prompt_tokens,
            "prompt_eval_duration": nanoseconds(
                (metrics.time_to_first_token or 0) - (metrics.queue_time or 0)
            ),
            "eval_count": metrics.completion_tokens,
            "eval_duration": nanoseconds(metrics.decode_time),
        }


class OllamaChatAdapter(_GenerationAdapter):
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = OllamaChatRequest.read(fields)
        self._start(llm, request, not request.messages)
        self._messages, self._truncates = request.chat_messages(), request.truncate
        self._prompt_options = {**request.template_options(llm), "tools": request.chat_tools()}
        last = self._messages[-1] if self._messages else {}
        if last.get("role") == "assistant" and last["content"] and "tool_calls" not in last:
            self._prompt_options["continue_final_message"] = True
        self._call: list[ToolCall] = []
        """The parts of the call in progress. Ollama sends each whole."""

    def _submit(self) -> GenerationHandle:
        options = self._options | self._prompt_options
        try:
            return submit_within_cache(partial(self._llm.submit_chat, self._messages), options)
        except RequestError as error:
            if not self._truncates or error.code != "context_length_exceeded":
                raise
        return submit_within_cache(partial(self._llm.submit_chat, self._latest_turns()), options)

    def _latest_turns(self) -> list[dict[str, Any]]:
        """The system messages, and as many whole turns as leave room for a reply. The last always stays."""
        messages, context = self._messages, min(self._llm.max_context, self._llm.info.kv_cache_tokens)
        room = context - min(self._options.get("max_tokens") or context, int(context * _REPLY_SHARE))
        starts = [n for n, message in enumerate(messages) if message["role"] == "user"] or [0]

        def kept(start: int) -> list[dict[str, Any]]:
            return [each for n, each in enumerate(messages) if n >= start or each["role"] == "system"]

        def fits(start: int) -> bool:
            try:
                return len(self._llm.tokenize_chat(kept(start), **self._prompt_options)) <= room
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                return False

        latest = kept(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
        if dropped := len(messages) - len(latest):
            _log.warning("Leaving out the oldest %d messages of a chat, to fit %d tokens.", dropped, context)
        return latest

    def _content(self, output: GenerationOutput | None) -> OllamaReply:
        message: replies.OllamaReplyMessage = {"role": "assistant", "content": output.text if output else ""}
        if output and output.reasoning_content:
            message["thinking"] = output.reasoning_content
        for call, text in self._finished_calls(output) if output else ():
            if _is_json(text):
                function = {"index": call.index, "name": call.name, "arguments": arguments_of(text)}
                message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            else:  # It was cut short, and a client would run it as it is.
                message["content"] += f"{call.name}({text}"
        return {"message": message}

    def _finished_calls(self, output: GenerationOutput) -> Iterator[tuple[ToolCall, str]]:
        for part in [*output.tool_calls, *([None] if output.finish_reason else [])]:
            if self._call and (part is None or part.index != self._call[0].index):
                yield self._call[0], "".join(each.arguments for each in self._call)
                self._call = []
            self._call += [part] if part else []


class OllamaGenerateAdapter(_GenerationAdapter):
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._request = request = OllamaGenerateRequest.read(fields)
        self._start(llm, request, not (request.prompt or request.suffix or request.images))
        self._is_raw = bool(request.raw or request.template or request.suffix or not llm.has_chat_template)
        self._context: list[int] | None = None if self._is_raw or request.images else []
        for name in ("system", "images", "context", "think"):
            if self._is_raw and (value := getattr(request, name)):
                raise unsupported(
                    name, value, "It needs a chat template, and so can't go with raw or suffix."
                )
        if request.context and request.images:
            raise unsupported("context", request.context, "It can't go with images. Use /api/chat.")

    def _submit(self) -> GenerationHandle:
        request, llm = self._request, self._llm
        if self._is_raw:
            return submit_within_cache(
                partial(llm.submit, request.prompt, suffix=request.suffix or None), self._options
            )
        messages = [{"role": "system", "content": request.system}] if request.system else []
        messages.append({"role": "user", "content": content_of(request.prompt, request.images)})
        template_options = request.template_options(llm)
        if not request.context:
            return submit_within_cache(partial(llm.submit_chat, messages), self._options | template_options)
        ids, start = llm.tokenize_chat(messages, **template_options), llm.tokenize("")
        ids = ids[len(start) :] if ids[: len(start)] == start else ids
        return submit_within_cache(partial(llm.submit, request.context + ids), self._options)

    def _content(self, output: GenerationOutput | None) -> OllamaReply:
        if output and self._context is not None:
            self._context += output.prompt_token_ids + output.generated_ids
        thinking: OllamaReply = (
            {"thinking": output.reasoning_content} if output and output.reasoning_content else {}
        )
        return {"response": output.text if output else "", **thinking}

    def _last_fields(self) -> OllamaReply:
        return {} if self._context is None else {"context": self._context}


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
