"""POST /infill and /completion."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from fastapi import FastAPI, Response

from spurdog import LLM, GenerationHandle, GenerationOutput, RequestError
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError, rename_params
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import event, json_response
from spurdog.server.protocols.bodies import Provenance, provenance_of, submit_within_cache, unsupported
from spurdog.server.protocols.llama_cpp.lines import LineCutter
from spurdog.server.protocols.llama_cpp.requests import InfillRequest, LlamaCompletionRequest, LlamaRequest
from spurdog.server.protocols.openai.replies import error_body, error_response

_PARAM_NAMES = {"max_tokens": "n_predict", "n": "n_cmpl", "response_format": "json_schema"}


class LlamaCompletion(Provenance, total=False):
    """A stream's chunks have only the first three, until the last."""

    index: int
    content: str
    stop: bool
    model: str
    stop_type: Literal["eos", "word", "limit"]
    stopping_word: str
    tokens_evaluated: int
    tokens_cached: int
    tokens_predicted: int
    truncated: bool
    timings: dict[str, float]


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service) -> None:
    documented = partial(schema.of, LlamaCompletion, event=LlamaCompletion)

    @app.post("/infill", **documented(request=InfillRequest))
    async def infill() -> Response:
        """Fills the gap between two texts, in llama.cpp's protocol."""
        return service.handle_generation(InfillAdapter)

    @app.post("/completion", **documented(request=LlamaCompletionRequest))
    async def completion() -> Response:
        """Continues text or token ids, in llama.cpp's protocol."""
        return service.handle_generation(CompletionAdapter)


class _LlamaAdapter(ProtocolAdapter):
    id_prefix = "cmpl-"
    render_error = staticmethod(error_response)

    def _start(self, llm: LLM, request: LlamaRequest) -> None:
        self.stream, self._llm, self._shared = request.stream, llm, request
        self._truncated = False
        self._cutters: dict[int, LineCutter] = {}
        self._texts: dict[int, list[str]] = {}
        self._ends: dict[int, LlamaCompletion] = {}

    @abstractmethod
    def _submit(self, **options: Any) -> GenerationHandle: ...

    def submit(self) -> list[GenerationHandle]:
        with rename_params(_PARAM_NAMES):
            self._handle = submit_within_cache(self._submit, self._shared.options(self._llm))
        return [self._handle]

    async def read_all(self, handles: Sequence[GenerationHandle]) -> Sequence[GenerationOutput]:
        async for outputs in self._handle:
            for chunk in self._chunks(outputs):
                self._texts.setdefault(chunk["index"], []).append(chunk["content"])
        return ()

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        replies = [
            self._selected({**end, "content": "".join(self._texts[index])})
            for index, end in sorted(self._ends.items())
        ]
        return json_response(replies if len(replies) > 1 else replies[0])

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[str]:
        chunks = [each for each in self._chunks(outputs) if each["content"] or each["stop"]]
        return (event(self._selected(each) if each["stop"] else each) for each in chunks)

    def render_final_events(self, failure: APIError | None) -> str:
        return event(error_body(failure)) if failure else ""

    def _chunks(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[LlamaCompletion]:
        request = self._shared
        is_late = 0 < request.t_max_predict_ms < 1e3 * (self._handle.get_metrics().decode_time or 0)
        for index, output in outputs.items():
            if index in self._ends:
                continue
            cutter = self._cutters.setdefault(index, LineCutter(request.n_indent))
            content = cutter.push(output.text, is_late, output.finish_reason is not None)
            yield {"index": index, "content": content, "stop": False}
            if cutter.has_cut or output.finish_reason:
                self._ends[index] = self._end(index, output, cutter.has_cut)
                yield self._ends[index]
        if len(self._ends) == request.n_cmpl:
            self._handle.stop()

    def _end(self, index: int, output: GenerationOutput, was_cut: bool) -> LlamaCompletion:
        usage, metrics = output.usage, self._handle.get_metrics()
        word = output.stop_reason if output.finish_reason == "stop" and not was_cut else None
        prefill = (metrics.time_to_first_token or 0) - (metrics.queue_time or 0)
        return {
            "index": index,
            "content": "",
            "stop": True,
            "model": self._llm.name,
            **provenance_of(output),
            "stop_type": "limit"
            if was_cut or output.finish_reason == "length"
            else "word"
            if isinstance(word, str)
            else "eos",
            "stopping_word": word if isinstance(word, str) else "",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.total_tokens,
            "tokens_predicted": usage.completion_tokens,
            "truncated": self._truncated,
            "timings": {
                "cache_n": usage.cached_tokens,
                **_timings("prompt", usage.prompt_tokens - usage.cached_tokens, max(prefill, 0)),
                **_timings("predicted", usage.completion_tokens, metrics.decode_time or 0),
            },
        }

    def _selected(self, reply: LlamaCompletion) -> Mapping[str, object]:
        if not (wanted := self._shared.response_fields):
            return reply
        flat = {**reply, **{f"timings/{name}": value for name, value in reply["timings"].items()}}
        return {name: flat[name] for name in wanted if name in flat}


class CompletionAdapter(_LlamaAdapter):
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = LlamaCompletionRequest.read(fields)
        self._prompt = prompt = request.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            raise unsupported("prompt", prompt, "Send one text or list of ids, or use /v1/completions.")
        self._start(llm, request)

    def _submit(self, **options: Any) -> GenerationHandle:
        return self._llm.submit(self._prompt, **options)


class InfillAdapter(_LlamaAdapter):
    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._request = InfillRequest.read(fields)
        self._start(llm, self._request)

    def _submit(self, **options: Any) -> GenerationHandle:
        """Editors send what other files they have, and expect the oldest to be left out if they don't fit."""
        request = self._request
        files = [(each.filename, each.text) for each in request.input_extra]
        while True:
            try:
                return self._llm.submit_infill(
                    request.input_prefix, request.input_suffix, middle=request.prompt, files=files, **options
                )
            except RequestError as error:
                if not files or (error.param, error.code) != ("prompt", "context_length_exceeded"):
                    raise
            del files[: -(-len(files) // 2)]
            self._truncated = True


def _timings(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
