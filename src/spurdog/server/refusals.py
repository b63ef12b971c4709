"""Why a request gets no reply, in terms that any protocol can put in its own shape."""

import logging
from collections.abc import Mapping

from spurdog import ClosedError, EngineError, QueueFullError, RequestError


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case RequestError():
                return cls(400, str(error), code=error.code, param=error.param)
            case QueueFullError():
                return cls(429, str(error), code="queue_full", headers={"Retry-After": "1"})
            case ClosedError():
                return cls(503, str(error), code="shutting_down")
            case EngineError():
                return cls(500, str(error), code="engine_error")
        logging.getLogger("spurdog.server").error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The server failed unexpectedly. Its log has the cause.", code="internal_error")
