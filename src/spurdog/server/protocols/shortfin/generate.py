"""POST and PUT /generate."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, ClassVar

from starlette.responses import Response

from spurdog import LLM, GenerationHandle, GenerationOutput, RequestError
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import event, validate
from spurdog.server.protocols.shortfin import replies, requests


class GenerateAdapter(ProtocolAdapter):
    """Each prompt has its own handle, since it can have its own options and be cancelled alone."""

    id_prefix = "gen-"
    keep_alive = None
    text_format: ClassVar[str]
    default_beams: ClassVar[int]

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        request = validate(requests.GenerateRequest, fields)
        requests.reject_unsupported(fields)
        self.stream = request.stream
        self._llm = llm
        self._as_ids = request.return_input_ids
        self._prompts, self._batch = requests.prompts_of(request)
        self._sampling = requests.sampling_of(request, len(self._prompts))
        self._num_replies = [max(each.n, each.num_beams or self.default_beams) for each in self._sampling]
        if (asked := sum(self._num_replies)) > (limit := llm.info.max_queue):
            message = f"The request is for {asked:,} replies but the queue holds {limit:,}. Split it."
            raise APIError(400, message)

        rid = response_id if request.rid is None else request.rid
        requests.check_rid(rid, len(self._prompts))
        rids = rid if isinstance(rid, list) else _numbered(rid, len(self._prompts))
        self._ids: dict[str, int | None] = {name: part for part, name in enumerate(rids)}
        if isinstance(rid, str):
            self._ids[rid] = None
        self._labels = [
            label for pair in zip(rids, self._num_replies, strict=True) for label in _numbered(*pair)
        ]
        for names in (rids, self._labels):
            [(name, count)] = Counter(names).most_common(1)
            if count > 1:
                raise APIError(400, f"The rid {name!r} names two replies. Give each prompt its own.")
        self._cancelled: list[str] = []

    def ids(self) -> Mapping[str, int | None]:
        return self._ids

    def submit(self) -> list[GenerationHandle]:
        # Encode first, so that the prompts reach the engine together. An empty prompt is left as it is,
        # or a BOS token would make it valid.
        encoded = [
            self._llm.tokenize(each, as_prompt=True) if each and isinstance(each, str) else each
            for each in self._prompts
        ]
        with ExitStack() as undo:
            handles = [undo.enter_context(self._submit(*pair)) for pair in enumerate(encoded)]
            undo.pop_all()
        return handles

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        self._note_cancelled(dict(enumerate(outputs)))
        rest = iter(outputs)
        groups = [list(islice(rest, num_replies)) for num_replies in self._num_replies]
        result = self._token_ids(groups) if self._as_ids else self._texts(groups)
        if self._cancelled:
            return replies.json_reply({**self._cancellation(), "responses": result}, 499)
        if self._as_ids:
            return replies.json_reply(result)
        if self.text_format == "3.2":
            return Response(
                "".join(f"data: {output.text}\n\n" for output in outputs), media_type="text/plain"
            )
        return replies.json_reply({"responses": result})

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterator[str]:
        self._note_cancelled(outputs)
        pieces = [
            (position, index, piece)
            for index, output in outputs.items()
            for position, piece in enumerate(
                map(str, output.generated_ids) if self._as_ids else replies.pieces_of(output)
            )
        ]
        # Sorted by position, so that the prompts' tokens are interleaved even for a slow client.
        return (replies.token_event(self._labels[index], piece) for _, index, piece in sorted(pieces))

    def render_final_events(self, failure: APIError | None) -> str:
        if failure:
            text = event(replies.error_of(failure)[0])
        else:
            text = event(self._cancellation()) if self._cancelled else ""
        return text + "data: [DONE]\n\n"

    @staticmethod
    def render_error(error: APIError) -> Response:
        return replies.json_reply(*replies.error_of(error), error.headers)

    def _submit(self, index: int, prompt: Sequence[int]) -> GenerationHandle:
        sampling = self._sampling[index]
        try:
            return self._llm.submit(prompt, **sampling.options(self.default_beams))
        except RequestError as error:
            message = str(error).replace("max_tokens", "max_completion_tokens")
            if self._batch:
                message = f"Prompt {index}: {message}"
            if sampling.num_beams is None and self.default_beams > 1 and "beam" in message.lower():
                message += f" This server's num_beams is {self.default_beams} unless a request sets it."
            # The prompt fits the context, so the limit that it passed is the KV cache's.
            if error.code == "context_length_exceeded" and len(prompt) < self._llm.max_context:
                raise APIError(503, message, code="kvcache_pages_full") from None
            raise APIError(400, message) from None

    def _token_ids(self, groups: list[list[GenerationOutput]]) -> object:
        ids = [[output.generated_ids for output in group] for group in groups]
        entries = [group[0] if len(group) == 1 else group for group in ids]
        return entries if self._batch else entries[0]

    def _texts(self, groups: list[list[GenerationOutput]]) -> list[replies.PromptResponse]:
        return [
            {
                "prompt": prompt if isinstance(prompt, str) else None,
                "responses": [{"text": output.text} for output in group],
            }
            for prompt, group in zip(self._prompts, groups, strict=True)
        ]

    def _note_cancelled(self, outputs: Mapping[int, GenerationOutput]) -> None:
        self._cancelled += [
            self._labels[n] for n, output in outputs.items() if output.stop_reason == "cancelled"
        ]

    def _cancellation(self) -> replies.GenerateError:
        return {"error": "The request was cancelled.", "code": "CANCELLED", "rids": self._cancelled}


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}/{number}" for number in range(count)]
