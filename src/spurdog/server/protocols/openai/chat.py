"""POST /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from spurdog import LLM, GenerationHandle, GenerationOutput, ToolCall
from spurdog.server.http.errors import APIError
from spurdog.server.protocols.openai.adapter import OpenAIAdapter, finite
from spurdog.server.protocols.openai.replies import (
    AssistantMessage,
    Call,
    ChatChoice,
    ChatLogprobs,
    Delta,
    DeltaChoice,
    TokenLogprob,
)
from spurdog.server.protocols.openai.requests import ChatRequest


class ChatAdapter(OpenAIAdapter):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = ChatRequest.read(fields)
        if request.top_logprobs and not request.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._messages = request.messages
        self._calls: dict[int, int] = {}
        """How many tool calls each choice has started. A choice is absent until its first chunk."""
        self._start(llm, response_id, request, (request.top_logprobs or 0) if request.logprobs else None)
        self._options |= request.prompt_options()

    def submit(self) -> list[GenerationHandle]:
        return [self._llm.submit_chat(self._messages, **self._options)]

    def _top_level_fields(self, output: GenerationOutput) -> dict[str, object]:
        return self._prompt_fields(output)

    def _choice(self, index: int, output: GenerationOutput) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": output.text, "refusal": None}
        if output.reasoning_content:
            message["reasoning_content"] = output.reasoning_content
        if output.tool_calls:
            message["content"] = output.text or None
            message["tool_calls"] = [_call(call) for call in output.tool_calls]
        return {
            "message": message,
            "logprobs": self._logprobs_of(output),
            **self._finish_fields(index, output),
        }

    def _chunk_choices(self, index: int, output: GenerationOutput) -> Iterator[DeltaChoice]:
        if not self._has_update(output):
            return
        # The role is sent with the first token, since benchmarks take the first chunk as time to first token.
        if index not in self._calls:
            self._calls[index] = 0
            role: Delta = {"role": "assistant", "content": ""}
            yield {"delta": role, "logprobs": None, "index": index, "finish_reason": None}
        *earlier, last = [*self._deltas(index, output)] or [Delta(content="")]
        for delta in earlier:
            yield {"delta": delta, "logprobs": None, "index": index, "finish_reason": None}
        yield {"delta": last, "logprobs": self._logprobs_of(output), **self._finish_fields(index, output)}

    def _deltas(self, index: int, output: GenerationOutput) -> Iterator[Delta]:
        """One field or tool call in each delta, since many clients read only the first."""
        if output.reasoning_content:
            yield {"reasoning_content": output.reasoning_content}
        if output.text:
            yield {"content": output.text}
        for call in output.tool_calls:
            # Clients join the pieces of every field, so the id and name are sent once.
            piece = (
                _call(call)
                if call.index >= self._calls[index]
                else Call(function={"arguments": call.arguments})
            )
            self._calls[index] = call.index + 1
            yield {"tool_calls": [{"index": call.index, **piece}]}

    def _logprobs_of(self, output: GenerationOutput) -> ChatLogprobs | None:
        if not self._logprobs:
            return None
        rows = zip(output.generated_ids, output.generated_log_probs, output.top_logprobs, strict=True)
        return {
            "content": (
                {**self._entry(token, logprob), "top_logprobs": [self._entry(*pair) for pair in top]}
                for token, logprob, top in rows
            ),
            "refusal": None,
        }

    def _entry(self, token: int, logprob: float) -> TokenLogprob:
        return {
            "token": self._name(token),
            "logprob": finite(logprob),
            "bytes": list(self._token_bytes(token)),
        }


def _call(call: ToolCall) -> Call:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
