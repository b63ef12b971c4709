"""`LLM`'s methods that generate text."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Unpack, overload

from spurdog.api.base import LoadedModel
from spurdog.api.progress import on_terminal, progress_bar
from spurdog.api.prompts import Messages, Prompt, Prompts
from spurdog.api.requests import Request, chat_request, chat_requests, prompt_request
from spurdog.api.results import results_of
from spurdog.api.text_stream import TextStream
from spurdog.core.errors import RequestError, naming_index
from spurdog.core.options import ChatOptions, Options
from spurdog.core.outputs import GenerationOutput, GenerationResult
from spurdog.engine.output.handle import GenerationHandle
from spurdog.text.processor import TextProcessor

_Show = Callable[[list[GenerationOutput]], list[GenerationOutput]]


class Generating(LoadedModel):
    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> GenerationResult: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompts, **options: Unpack[Options]) -> list[GenerationResult]: ...
    def generate(
        self, prompt: Prompt | Prompts, **options: Unpack[Options]
    ) -> GenerationResult | list[GenerationResult]:
        """Continues text or token ids. A list of any length is batched, and its results come in order."""
        request = prompt_request(self._generator, prompt, options)
        with self._submit(request, bounded=not request.many) as handle:
            if request.many and on_terminal():
                with progress_bar(handle.num_sequences) as show:
                    for outputs in handle:
                        show(outputs)
            results = results_of(handle.read_all(), request)
        return results if request.many else results[0]

    @overload
    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> GenerationResult: ...  # type: ignore[overload-overlap]
    @overload
    async def agenerate(self, prompt: Prompts, **options: Unpack[Options]) -> list[GenerationResult]: ...
    async def agenerate(
        self, prompt: Prompt | Prompts, **options: Unpack[Options]
    ) -> GenerationResult | list[GenerationResult]:
        """`generate` for a coroutine. Cancelling the task ends the work."""
        request = await asyncio.to_thread(prompt_request, self._generator, prompt, options)
        with self._submit(request, bounded=not request.many) as handle:
            if request.many and on_terminal():
                with progress_bar(handle.num_sequences) as show:
                    async for outputs in handle:
                        show(outputs)
            results = results_of(await handle.aread_all(), request)
        return results if request.many else results[0]

    @overload
    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerationResult: ...  # type: ignore[overload-overlap]
    @overload
    def chat(
        self, messages: Sequence[Messages], **options: Unpack[ChatOptions]
    ) -> list[GenerationResult]: ...
    def chat(
        self, messages: Messages | Sequence[Messages], **options: Unpack[ChatOptions]
    ) -> GenerationResult | list[GenerationResult]:
        """Answers a conversation, or each of a list, in order. A string is one user message."""
        requests = chat_requests(self._generator, self._images, messages, options)
        with self._submit_all(requests) as handles, _progress(requests, handles) as show:
            results = [
                results_of(show(handle.read_all()), request)[0]
                for handle, request in zip(handles, requests, strict=True)
            ]
        return results if requests[0].many else results[0]

    @overload
    async def achat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerationResult: ...  # type: ignore[overload-overlap]
    @overload
    async def achat(
        self, messages: Sequence[Messages], **options: Unpack[ChatOptions]
    ) -> list[GenerationResult]: ...
    async def achat(
        self, messages: Messages | Sequence[Messages], **options: Unpack[ChatOptions]
    ) -> GenerationResult | list[GenerationResult]:
        """`chat` for a coroutine. Cancelling the task ends the work."""
        requests = await asyncio.to_thread(chat_requests, self._generator, self._images, messages, options)
        with self._submit_all(requests) as handles, _progress(requests, handles) as show:
            results = [
                results_of(show(await handle.aread_all()), request)[0]
                for handle, request in zip(handles, requests, strict=True)
            ]
        return results if requests[0].many else results[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> TextStream:
        """The continuation of one prompt, as text deltas."""
        _check_one_reply(options)
        request = prompt_request(self._generator, prompt, options)
        if request.many:
            raise RequestError("stream takes one prompt. For a list, use submit.", param="prompt")
        return TextStream(self._submit(request))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> TextStream:
        """The answer to a conversation, as text deltas."""
        _check_one_reply(options)
        if options.get("tools") and options.get("tool_choice") != "none":
            raise RequestError("A stream of text can't hold tool calls. Use submit_chat.", param="tools")
        return TextStream(self.submit_chat(messages, **options))

    def submit(self, prompt: Prompt | Prompts, **options: Unpack[Options]) -> GenerationHandle:
        """Encodes and checks a request in this thread, and queues it. A list is admitted all or none.

        Raises `RequestError`, `QueueFullError`, `ClosedError` or `EngineError` before any work is done.
        """
        return self._submit(prompt_request(self._generator, prompt, options))

    def submit_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> GenerationHandle:
        """`submit` for a conversation."""
        return self._submit(chat_request(self._generator, self._images, messages, options))

    def submit_infill(
        self,
        prefix: str,
        suffix: str,
        /,
        *,
        middle: str = "",
        files: Sequence[tuple[str, str]] = (),
        **options: Unpack[Options],
    ) -> GenerationHandle:
        """`submit` with a `suffix`. The reply continues `middle`. `files` has other (name, text) pairs."""
        given = {**options, "suffix": suffix}
        return self._submit(prompt_request(self._generator, prefix, given, middle, files))

    @contextmanager
    def _submit_all(self, requests: Sequence[Request]) -> Iterator[list[GenerationHandle]]:
        with ExitStack() as stack:
            handles = []
            for index, request in enumerate(requests):
                with naming_index("Conversation", index if request.many else None):
                    handles.append(stack.enter_context(self._submit(request, bounded=not request.many)))
            yield handles

    @property
    def _generator(self) -> TextProcessor:
        self._check_task("generate")
        return self._processor


def _check_one_reply(options: Mapping[str, object]) -> None:
    if options.get("n") not in (None, 1):
        raise RequestError("A stream of text is one reply. For n, use submit.", param="n")


@contextmanager
def _progress(requests: Sequence[Request], handles: Sequence[GenerationHandle]) -> Iterator[_Show]:
    """Gives a function to pass each conversation's outputs through."""
    if not (requests[0].many and on_terminal()):
        yield lambda outputs: outputs
        return
    with progress_bar(sum(handle.num_sequences for handle in handles)) as show:

        def shown(outputs: list[GenerationOutput]) -> list[GenerationOutput]:
            show(dict(enumerate(outputs)))
            return outputs

        yield shown
