"""What every route is given: the choice of a model, and the two ways to answer with one."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from spurdog import LLM
from spurdog.server.exchange import Exchange, Translation
from spurdog.server.flights import Flights
from spurdog.server.refusals import Refusal
from spurdog.server.wire import json_response, parse_object, read_body


class Service:
    def __init__(self, llm: LLM) -> None:
        self.llms = (llm,)
        self.flights = Flights()

    def find(self, name: object) -> LLM:
        """The model that a request names. There is only one, and it answers to any name."""
        return self.llms[0]

    def exchange(self, protocol: type[Translation]) -> Response:
        """The response of a route that generates."""
        return Exchange(self.find, self.flights, protocol)

    async def answer(self, request: Request, work: Callable[[LLM, dict[str, Any]], object]) -> Response:
        """The response of a route that needs only the tokenizer. `work` runs off the event loop."""

        def respond(body: bytes) -> Response:
            fields = parse_object(body)
            return json_response(work(self.find(fields.get("model")), fields))

        self.flights.check_admitting()
        try:
            return await asyncio.to_thread(respond, await read_body(request))
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            raise Refusal.of(error) from None
