"""What chat and completions share: options, the fields around the choices, usage and errors."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import ClassVar

from starlette.responses import Response

from spurdog import LLM, GenerationOutput, Usage
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import event, to_json
from spurdog.server.http.writing import LargeJsonResponse, json_parts
from spurdog.server.protocols.bodies import provenance_of
from spurdog.server.protocols.openai import replies
from spurdog.server.protocols.openai.requests import GenerationRequest

MIN_LOGPROB = -9999.0


class OpenAIAdapter(ProtocolAdapter):
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _start(self, llm: LLM, response_id: str, request: GenerationRequest, top: int | None) -> None:
        """`top` is how many alternatives each logprob comes with, or None for no logprobs."""
        self.stream = request.stream
        self._llm = llm
        self._token_bytes = (
            lru_cache(1024)(llm.token_bytes)
            if top is not None or request.prompt_logprobs
            else llm.token_bytes
        )
        self._n = request.n
        self._logprobs = top is not None
        self._token_ids = request.return_token_ids
        self._names_by_id = request.return_tokens_as_token_ids
        self._prompt_top = request.prompt_logprobs
        self._options = {**request.options(), "top_logprobs": top}
        asked = request.stream_options
        self._final_usage = bool(asked and asked.include_usage)
        self._running_usage = bool(asked and asked.continuous_usage_stats)
        self._usage_by_choice: dict[int, Usage] = {}
        self._envelope = {
            "id": response_id,
            "object": self.chunk_object if self.stream else self.response_object,
            "created": int(time.time()),
            "model": llm.name,
        }
        self._chunk_start = ""
        """Every chunk starts the same way, so that part is rendered once."""
        self._first_fields: dict[int, dict[str, object]] = {}
        """For each choice that has yet to send a chunk, what its first adds."""

    @abstractmethod
    def _choice(self, index: int, output: GenerationOutput) -> replies.ChoiceBase: ...

    @abstractmethod
    def _chunk_choices(self, index: int, output: GenerationOutput) -> Iterable[replies.ChoiceBase]: ...

    def _top_level_fields(self, output: GenerationOutput) -> dict[str, object]:
        """More fields for the whole reply, or for a choice's first chunk."""
        return {}

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        choices = (self._choice(index, output) for index, output in enumerate(outputs))
        self._usage_by_choice = {index: output.usage for index, output in enumerate(outputs)}
        reply = {**self._envelope, **provenance_of(outputs[0]), "choices": choices, "usage": self._usage()}
        if len({output.seed for output in outputs}) > 1:  # Each prompt of a list has drawn its own.
            del reply["seed"]
            reply["choices"] = (
                {**each, "seed": output.seed} for each, output in zip(choices, outputs, strict=True)
            )
        return LargeJsonResponse(reply | self._top_level_fields(outputs[0]))

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[str]:
        for index, output in outputs.items():
            if index not in self._usage_by_choice:
                self._start_choice(index, output)
            self._usage_by_choice[index] = output.usage
        if self._running_usage:
            end = self._end_with_usage()
        else:
            end = ',"usage":null}\n\n' if self._final_usage else "}\n\n"
        for index, output in outputs.items():
            for choice in self._chunk_choices(index, output):
                first = self._first_fields.pop(index, None)
                if not (first or self._logprobs):
                    yield f"{self._chunk_start}{to_json(choice)}]{end}"
                    continue
                yield self._chunk_start
                yield from json_parts(choice)
                yield "]"
                for name, value in first.items() if first else ():
                    yield f',"{name}":'
                    yield from json_parts(value)
                yield end

    def render_final_events(self, failure: APIError | None) -> str:
        if failure:
            text = event(replies.error_body(failure))
        else:
            text = f"{self._chunk_start}]{self._end_with_usage()}" if self._final_usage else ""
        return text + "data: [DONE]\n\n"

    @staticmethod
    def render_error(error: APIError) -> Response:
        return replies.error_response(error)

    def _start_choice(self, index: int, output: GenerationOutput) -> None:
        """The fingerprint isn't known before, since a request may wait for new weights."""
        self._first_fields[index] = {"seed": output.seed, **self._top_level_fields(output)}
        if not self._chunk_start:
            envelope = {**self._envelope, "system_fingerprint": output.system_fingerprint}
            self._chunk_start = f'data: {to_json(envelope)[:-1]},"choices":['

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._names_by_id else token_name(self._token_bytes(token))

    def _prompt_fields(self, output: GenerationOutput) -> dict[str, object]:
        """What was asked for of the prompt, if this is a choice's first output."""
        fields: dict[str, object] = {}
        if self._token_ids and output.prompt_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self._prompt_top is not None and output.prompt_token_ids:
            fields["prompt_logprobs"] = self._prompt_logprobs(output)
        return fields

    def _prompt_logprobs(self, output: GenerationOutput) -> replies.PromptLogprobs:
        def entry(token: int, logprob: float, rank: int) -> replies.RankedLogprob:
            return {
                "logprob": finite(logprob),
                "rank": rank,
                "decoded_token": token_name(self._token_bytes(token)),
            }

        yield None
        scores = zip(output.prompt_token_ids[1:], output.prompt_logprobs, output.prompt_ranks, strict=False)
        for own, top in zip(scores, output.prompt_top_logprobs, strict=True):
            others = ((*pair, rank) for rank, pair in enumerate(top[: self._prompt_top], 1))
            yield {str(each[0]): entry(*each) for each in (own, *others)}

    def _has_update(self, output: GenerationOutput) -> bool:
        said = output.text or output.reasoning_content or output.tool_calls
        has_scores = self._prompt_top is not None and output.prompt_token_ids
        return bool(said or output.finish_reason or self._logprobs or self._token_ids or has_scores)

    def _finish_fields(self, index: int, output: GenerationOutput) -> replies.ChoiceBase:
        finish_fields: replies.ChoiceBase = {"index": index, "finish_reason": output.finish_reason}
        if output.finish_reason:
            finish_fields["stop_reason"] = output.stop_reason
        if self._token_ids:
            finish_fields["token_ids"] = output.generated_ids
        return finish_fields

    def _end_with_usage(self) -> str:
        return f',"usage":{to_json(self._usage())}}}\n\n'

    def _usage(self) -> replies.Usage:
        # Each prompt is counted once, from its first choice. The other choices hit the prefix cache.
        last_first = sorted(self._usage_by_choice.items(), reverse=True)
        firsts = {index // self._n: usage for index, usage in last_first}.values()
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.completion_tokens for usage in self._usage_by_choice.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        }


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB


def token_name(data: bytes) -> str:
    """A partial UTF-8 character is written as OpenAI writes it, which also keeps such tokens distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
