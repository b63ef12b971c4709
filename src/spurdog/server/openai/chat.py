"""POST /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.openai.replies import ChatChoice, ChatLogprobs, Delta, DeltaChoice, TokenLogprob
from spurdog.server.openai.requests import ChatRequest, refuse_unsupported
from spurdog.server.openai.translation import OpenAITranslation, ending, finite, token_name
from spurdog.server.refusals import Refusal
from spurdog.server.wire import validate


class Chat(OpenAITranslation):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = validate(ChatRequest, fields)
        refuse_unsupported(fields, {"add_special_tokens": (False,)})
        if request.top_logprobs and not request.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._messages = request.messages
        self._opened: set[int] = set()
        self._start(llm, response_id, request, (request.top_logprobs or 0) if request.logprobs else None)

    def submit(self) -> list[GenerationHandle]:
        return [self._llm.submit_chat(self._messages, **self._options)]

    def _choice(self, index: int, output: GenerationOutput) -> ChatChoice:
        return {
            "message": {"role": "assistant", "content": output.text, "refusal": None},
            "logprobs": self._logprobs_of(output),
            **ending(index, output),
        }

    def _chunk_choices(self, index: int, output: GenerationOutput) -> Iterator[DeltaChoice]:
        # The role waits for the first token, or tools that time the first chunk would measure nothing.
        if index not in self._opened:
            self._opened.add(index)
            role: Delta = {"role": "assistant", "content": ""}
            yield {"delta": role, "logprobs": None, "index": index, "finish_reason": None}
        yield {
            "delta": {"content": output.text},
            "logprobs": self._logprobs_of(output),
            **ending(index, output),
        }

    def _logprobs_of(self, output: GenerationOutput) -> ChatLogprobs | None:
        if not self._logprobs:
            return None
        rows = zip(output.generated_ids, output.generated_log_probs, output.top_logprobs, strict=True)
        return {
            "content": [
                {**self._entry(token, logprob), "top_logprobs": [self._entry(*pair) for pair in top]}
                for token, logprob, top in rows
            ],
            "refusal": None,
        }

    def _entry(self, token: int, logprob: float) -> TokenLogprob:
        data = self._llm.token_bytes(token)
        return {"token": token_name(data), "logprob": finite(logprob), "bytes": list(data)}
