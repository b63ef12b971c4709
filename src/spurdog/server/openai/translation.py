"""What chat and completions share: options, the envelope round their choices, usage and errors."""

import time
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar

from starlette.responses import Response

from spurdog import LLM, GenerationOutput, Options, Usage
from spurdog.server.exchange import Translation
from spurdog.server.openai import replies
from spurdog.server.openai.requests import GenerationRequest
from spurdog.server.refusals import Refusal
from spurdog.server.wire import event, json_response, to_json

LEAST_LOGPROB = -9999.0


class OpenAITranslation(Translation):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _start(self, llm: LLM, response_id: str, request: GenerationRequest, top: int | None) -> None:
        """`top` is how many alternatives each logprob comes with, or None for no logprobs."""
        self.stream = bool(request.stream)
        self._llm = llm
        self._logprobs = top is not None
        self._options: Options = {
            "max_tokens": request.max_completion_tokens or request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "min_p": request.min_p,
            "seed": request.seed,
            "stop": request.stop,
            "ignore_eos": request.ignore_eos,
            "top_logprobs": top,
        }
        asked = request.stream_options
        self._final_usage = bool(asked and asked.include_usage)
        self._running_usage = bool(asked and asked.continuous_usage_stats)
        self._usages: dict[int, Usage] = {}
        self._envelope = {
            "id": response_id,
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": llm.name,
        }
        # Every chunk starts the same way, so that part is rendered once.
        self._chunk_start = f'data: {to_json(self._envelope)[:-1]},"choices":['

    @abstractmethod
    def _choice(self, index: int, output: GenerationOutput) -> replies.Ending: ...

    @abstractmethod
    def _chunk_choices(self, index: int, output: GenerationOutput) -> Iterable[replies.Ending]: ...

    def whole(self, outputs: Sequence[GenerationOutput]) -> Response:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        usage = _total([output.usage for output in outputs])
        return json_response({**self._envelope, "choices": choices, "usage": usage})

    def events(self, outputs: Mapping[int, GenerationOutput]) -> str:
        choices: list[replies.Ending] = []
        for index, output in outputs.items():
            self._usages[index] = output.usage
            if output.text or output.finish_reason or self._logprobs:
                choices += self._chunk_choices(index, output)
        if self._running_usage:
            end = self._end_with_usage()
        else:
            end = '],"usage":null}\n\n' if self._final_usage else "]}\n\n"
        return "".join([self._chunk_start + to_json(choice) + end for choice in choices])

    def last_events(self, failure: Refusal | None) -> str:
        if failure:
            text = event(replies.error_body(failure))
        else:
            text = self._chunk_start + self._end_with_usage() if self._final_usage else ""
        return text + "data: [DONE]\n\n"

    @staticmethod
    def refuse(refusal: Refusal) -> Response:
        return replies.error_response(refusal)

    def _end_with_usage(self) -> str:
        return f'],"usage":{to_json(_total(self._usages.values()))}}}\n\n'


def ending(index: int, output: GenerationOutput) -> replies.Ending:
    if output.finish_reason is None:
        return {"index": index, "finish_reason": None}
    return {"index": index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason}


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


def token_name(data: bytes) -> str:
    """Part of a character is spelt as OpenAI spells it, which also keeps two such tokens apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _total(usages: Collection[Usage]) -> replies.Usage:
    return {
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
        "completion_tokens": sum(usage.completion_tokens for usage in usages),
        "total_tokens": sum(usage.total_tokens for usage in usages),
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }
