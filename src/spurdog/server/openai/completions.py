"""POST /v1/completions."""

from collections.abc import Iterable
from typing import Any

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.openai.replies import TextChoice, TextLogprobs
from spurdog.server.openai.requests import CompletionRequest, refuse_unsupported
from spurdog.server.openai.translation import OpenAITranslation, ending, finite, token_name
from spurdog.server.wire import check_prompt_count, validate


class Completions(OpenAITranslation):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = validate(CompletionRequest, fields)
        refuse_unsupported(fields, {"add_special_tokens": (True,), "top_logprobs": (0,)})
        self._prompt = prompt = request.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            check_prompt_count(len(prompt), "prompt")
        self._start(llm, response_id, request, request.logprobs)

    def submit(self) -> list[GenerationHandle]:
        return [self._llm.submit(self._prompt, **self._options)]

    def _choice(self, index: int, output: GenerationOutput) -> TextChoice:
        logprobs = self._logprobs_of(output) if self._logprobs else None
        return {"text": output.text, "logprobs": logprobs, **ending(index, output)}

    def _chunk_choices(self, index: int, output: GenerationOutput) -> Iterable[TextChoice]:
        return [self._choice(index, output)]

    def _logprobs_of(self, output: GenerationOutput) -> TextLogprobs:
        tokens = [token_name(self._llm.token_bytes(token)) for token in output.generated_ids]
        values = list(map(finite, output.generated_log_probs))
        tops = []
        for chosen, value, alternatives in zip(tokens, values, output.top_logprobs, strict=True):
            top: dict[str, float] = {}
            for token, logprob in alternatives:  # Two tokens can share a name; the likelier keeps it.
                top.setdefault(token_name(self._llm.token_bytes(token)), finite(logprob))
            tops.append({**top, chosen: value})
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": output.text_offsets,
        }
