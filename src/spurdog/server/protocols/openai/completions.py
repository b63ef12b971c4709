"""POST /v1/completions."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, cast

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.http.wire import check_prompt_count
from spurdog.server.http.writing import in_slices
from spurdog.server.protocols.bodies import unsupported
from spurdog.server.protocols.openai.adapter import OpenAIAdapter, finite
from spurdog.server.protocols.openai.replies import TextChoice, TextLogprobs
from spurdog.server.protocols.openai.requests import CompletionRequest

_SLICE_TOKENS = 256


class CompletionsAdapter(OpenAIAdapter):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._request = request = CompletionRequest.read(fields)
        prompt = request.prompt
        self._many = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
        self._prompts: Sequence[Any] = prompt if self._many else [prompt]
        check_prompt_count(len(self._prompts), "prompt")
        self._start(llm, response_id, request, request.logprobs)
        if request.suffix:
            if request.echo or not request.add_special_tokens:
                raise unsupported("suffix", request.suffix, "It can't go with echo or add_special_tokens.")
            self._options["suffix"] = request.suffix
        if request.echo and request.logprobs is not None:
            self._options["prompt_logprobs"] = max(request.logprobs, request.prompt_logprobs or 0)
            if _is_scoring_request(request, self._options["max_tokens"]):
                # lm-eval drops the last entry unread. If EOS were left out, that would be the prompt's.
                self._options["ignore_eos"] = True
        self._echoed: dict[int, int] = {}
        """For each choice, the length in characters of its echoed prompt."""

    def submit(self) -> list[GenerationHandle]:
        prompts = self._prompts
        if not self._request.add_special_tokens:
            prompts = [
                self._llm.tokenize(
                    each, add_special_tokens=False, as_prompt=not self._request.truncate_prompt_tokens
                )
                if isinstance(each, str)
                else each
                for each in prompts
            ]
        return [self._llm.submit(prompts if self._many else prompts[0], **self._options)]

    def _choice(self, index: int, output: GenerationOutput) -> TextChoice:
        echo = None
        if self._request.echo and output.prompt_token_ids:
            prompt = self._prompts[index // self._n]
            is_whole = isinstance(prompt, str) and not self._request.truncate_prompt_tokens
            echo = prompt if is_whole else self._llm.detokenize(output.prompt_token_ids)
            self._echoed[index] = len(echo)
        text = (echo or "") + output.text
        logprobs = self._logprobs_of(index, output, echo) if self._logprobs else None
        choice = {"text": text, "logprobs": logprobs, **self._finish_fields(index, output)}
        return cast(TextChoice, choice | self._prompt_fields(output))

    def _chunk_choices(self, index: int, output: GenerationOutput) -> Iterable[TextChoice]:
        echoes = self._request.echo and output.prompt_token_ids
        return [self._choice(index, output)] if echoes or self._has_update(output) else []

    def _logprobs_of(self, index: int, output: GenerationOutput, echo: str | None) -> TextLogprobs:
        rows: list[Any] = []
        offsets: Iterable[int] = ()
        if echo is not None:
            prompt = output.prompt_token_ids
            asked = (top[: self._request.logprobs] for top in output.prompt_top_logprobs)
            rows += zip(prompt[1:], output.prompt_logprobs, asked, strict=False)
            # Nothing predicts the first token, and a prompt cancelled during prefill has no logprobs.
            rows[:0] = [(token, None, ()) for token in prompt[: len(prompt) - len(rows)]]
            offsets = self._offsets_in(echo, prompt)
        rows += zip(output.generated_ids, output.generated_log_probs, output.top_logprobs, strict=True)
        offsets = chain(offsets, [self._echoed.get(index, 0) + offset for offset in output.text_offsets])
        tops = (None if row[1] is None else self._top(*row) for row in rows)
        logprobs = {
            "tokens": in_slices((self._name(token) for token, _, _ in rows), _SLICE_TOKENS),
            "token_logprobs": [None if value is None else finite(value) for _, value, _ in rows],
            "top_logprobs": in_slices(tops, _SLICE_TOKENS // (1 + (self._request.logprobs or 0))),
            "text_offset": in_slices(offsets, _SLICE_TOKENS),
        }
        return cast(TextLogprobs, logprobs)

    def _top(self, chosen: int, value: float, alternatives: Iterable[tuple[int, float]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in alternatives:  # Two tokens can share a name; the likelier keeps it.
            top.setdefault(self._name(token), finite(logprob))
        return {**top, self._name(chosen): finite(value)}

    def _offsets_in(self, text: str, tokens: Iterable[int]) -> Iterable[int]:
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for token in tokens:
            yield min(offset, len(text))
            piece = decoder.decode(self._token_bytes(token))
            if text.startswith(piece, offset):
                offset += len(piece)
            else:  # The tokenizer added this piece, such as BOS or a leading space, or normalized it.
                offset += len(self._llm.detokenize([token]))


def _is_scoring_request(request: CompletionRequest, max_tokens: int | None) -> bool:
    sets_eos_options = request.ignore_eos is not None or request.min_tokens
    constrained = request.structured_outputs or request.response_format
    return max_tokens == 1 and not sets_eos_options and not constrained
