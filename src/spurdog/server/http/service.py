"""The state that routes share: the served models and the in-flight requests."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from spurdog import LLM, ConfigError
from spurdog.server.http.errors import APIError
from spurdog.server.http.handler import ProtocolAdapter, RequestHandler
from spurdog.server.http.in_flight import RequestTracker
from spurdog.server.http.request_log import add_log_fields
from spurdog.server.http.threads import RequestThreads
from spurdog.server.http.wire import parse_object, read_body
from spurdog.server.http.writing import LargeJsonResponse


class Service:
    def __init__(self, models: LLM | Sequence[LLM] | Mapping[str, LLM], timeout: float | None) -> None:
        self.llms = _named(models)
        if taken := next(
            (llm.name for llm in self.llms if any(llm.name in each.loras for each in self.llms)), None
        ):
            raise ConfigError(f"A model and an adapter are both named {taken!r}. Rename one.")
        self.tracker = RequestTracker(timeout)
        self._threads = RequestThreads()

    @property
    def names(self) -> list[str]:
        return [name for llm in self.llms for name in (llm.name, *llm.loras)]

    def find(self, name: object) -> LLM:
        """The model or adapter that a request names, or the first model if it names none.

        A single model matches any name, unless it takes adapters: a mistyped one must not get the base.
        """
        if name in (None, "") or (len(self.llms) == 1 and not self.llms[0].info.takes_loras):
            return self.llms[0]
        for llm in self.llms:
            if llm.name == name:
                return llm
        for llm in self.llms:
            if isinstance(name, str) and name in llm.loras:
                return llm.with_lora(name)
        if not isinstance(name, str):
            raise APIError(400, f"model must be a string, not {type(name).__name__}.", param="model")
        names = ", ".join(self.names)
        message = f"There is no model named {name[:200]!r}. This server has: {names}."
        raise APIError(404, message, code="model_not_found", param="model")

    def handle_generation(self, adapter_class: type[ProtocolAdapter]) -> Response:
        """The response of a route that generates."""
        return RequestHandler(self.find, self.tracker, self._threads, adapter_class)

    async def handle_call(self, request: Request, work: Callable[[LLM, dict[str, Any]], object]) -> Response:
        """The response of a route that doesn't generate. `work` runs off the event loop."""

        def respond(body: bytes) -> Response:
            fields = parse_object(body)
            llm = self.find(fields.get("model"))
            add_log_fields(request.scope, model=llm.name)
            result = work(llm, fields)
            return result if isinstance(result, Response) else LargeJsonResponse(result)

        self.tracker.check_accepting()
        try:
            async with self.tracker.deadline():
                body = await read_body(request)
                return await self._threads.run(len(body), lambda: respond(body))
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            raise APIError.of(error) from None


def _named(models: LLM | Sequence[LLM] | Mapping[str, LLM]) -> tuple[LLM, ...]:
    given = models.values() if isinstance(models, Mapping) else models
    llms = tuple(given) if isinstance(given, Iterable) else (given,)
    if not llms or not all(isinstance(llm, LLM) for llm in llms):
        raise ConfigError(f"Give an LLM, a list of them, or a dict of them by name, not {models!r}.")
    if isinstance(models, Mapping):
        return tuple(llm.named(name) for name, llm in models.items())
    if len({llm.name for llm in llms}) < len(llms):
        raise ConfigError("Two models have the same name. Give a dict, with a name for each.")
    return llms
