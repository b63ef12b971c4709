"""Updating the weights, pausing, and emptying the prefix cache."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Literal

from fastapi import FastAPI, Request, Response
from pydantic import ConfigDict, Field
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from spurdog import LLM, ConfigError, ModelError
from spurdog.server.http.errors import APIError
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import json_response, parse_object, read_body
from spurdog.server.protocols.bodies import NeutralValues, RequestBody, unsupported
from spurdog.server.protocols.openai.replies import Error, error_body

_Work = Callable[[dict[str, Any]], object]


class UpdateWeightsRequest(RequestBody):
    neutral_values: ClassVar[NeutralValues] = {
        "load_format": ("auto", "safetensors"),
        "flush_cache": (True,),
        "token_step": (0,),
        **dict.fromkeys(["is_async", "torch_empty_cache", "recapture_cuda_graph"], (False,)),
    }
    hints: ClassVar[Mapping[str, str]] = {"flush_cache": "The old weights' pages are never reused."}

    model_path: str = Field(min_length=1, max_length=4096, description="A checkpoint or a bundle folder.")
    abort_all_requests: bool = Field(False, description="Stops those in flight, in place of waiting.")
    keep_pause: bool = Field(False, description="Leaves the model paused.")
    weight_version: str | None = Field(None, max_length=256, description="A label that /version reports.")


class _QueryOrBody(RequestBody):
    model_config = ConfigDict(strict=False)  # A query's values are text.

    neutral_values: ClassVar[NeutralValues] = {}

    model: str | None = Field(None, description="By default, every model.")


class PauseRequest(_QueryOrBody):
    mode: Literal["abort", "wait", "keep", "in_place", "retract"] | None = Field(
        None, description="For the requests in flight: `abort`, the default, or `wait`."
    )
    wait_for_inflight_requests: bool = False
    clear_cache: bool = Field(True, description="Empties the prefix cache.")


class ResetRequest(_QueryOrBody):
    # Running requests keep their pages, which hold the very bits that computing them again would give.
    reset_running_requests: bool = False
    reset_external: bool = False


class UpdateResult(TypedDict):
    success: bool
    message: str
    num_paused_requests: int
    system_fingerprint: str


class UpdateFailure(Error):
    success: bool
    message: str


class PauseStatus(TypedDict):
    status: Literal["paused", "resumed", "ok"]
    message: str


class IsPaused(TypedDict):
    is_paused: bool


class ResetResult(TypedDict):
    success: bool


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service, allowed: bool) -> None:
    trainer = _Trainer(service)

    def route(path: str, work: _Work, reply: type, method: str = "POST", **documented: Any) -> None:
        async def endpoint(request: Request) -> Response:
            if not allowed:
                message = "Clients may not pause or update this server. Start it with --allow-weight-updates."
                raise APIError(403, message, code="weight_updates_not_allowed")
            service.tracker.check_accepting()
            try:
                body = await read_body(request)
            except ClientDisconnect:
                return Response(status_code=499)
            query = dict(request.query_params)
            result = await _in_own_thread(lambda: work(query | (parse_object(body) if body else {})))
            return result if isinstance(result, Response) else json_response(result)

        app.add_api_route(
            path,
            endpoint,
            methods=[method],
            name=path[1:],
            description=work.__doc__,
            include_in_schema=allowed,
            **schema.of(reply, **documented),
        )

    route(
        "/update_weights_from_disk",
        trainer.update,
        UpdateResult,
        request=UpdateWeightsRequest,
        error=UpdateFailure,
    )
    route("/pause", trainer.pause, PauseStatus, request=PauseRequest)
    route("/resume", trainer.resume, PauseStatus)
    route("/pause_generation", trainer.pause_generation, PauseStatus, request=PauseRequest)
    route("/continue_generation", trainer.continue_generation, PauseStatus)
    route("/is_paused", trainer.is_paused, IsPaused, "GET")
    route("/reset_prefix_cache", trainer.reset_prefix_cache, ResetResult)
    route("/flush_cache", trainer.reset_prefix_cache, ResetResult)


class _Trainer:
    def __init__(self, service: Service) -> None:
        self._service = service

    def update(self, fields: dict[str, Any]) -> UpdateResult | Response:
        """Replaces a model's weights. Each request runs on one version, and a failure changes nothing."""
        try:
            request = UpdateWeightsRequest.read(fields)
            llm = self._update(request)
        except (APIError, ConfigError, ModelError) as error:
            refusal = error if isinstance(error, APIError) else APIError(400, str(error), param="model_path")
            return json_response(
                {"success": False, "message": str(error), **error_body(refusal)}, refusal.status
            )
        self._service.weight_versions[llm.name] = request.weight_version
        return {
            "success": True,
            "message": "The new weights are serving.",
            "num_paused_requests": 0,  # None is ever left half done.
            "system_fingerprint": llm.fingerprint.id,
        }

    def pause(self, fields: dict[str, Any]) -> PauseStatus:
        """Keeps new requests queued, once those in flight have been stopped or have ended."""
        request = PauseRequest.read(fields)
        mode = request.mode or ("wait" if request.wait_for_inflight_requests else "abort")
        if mode not in ("abort", "wait"):
            raise unsupported(
                "mode", mode, "A request could see two versions of the weights. Use wait or abort."
            )
        for llm in self._chosen(request.model):
            llm.pause(abort=mode == "abort")
            if request.clear_cache:
                llm.reset_prefix_cache()
        return {"status": "paused", "message": "New requests wait until generation is resumed."}

    def resume(self, fields: dict[str, Any]) -> PauseStatus:
        """Lets the queued requests run."""
        for llm in self._chosen(_QueryOrBody.read(fields).model):
            llm.resume()
        return {"status": "resumed", "message": "Requests are running."}

    def pause_generation(self, fields: dict[str, Any]) -> PauseStatus:
        """SGLang's /pause, which keeps the prefix cache."""
        return {**self.pause({"clear_cache": False, **fields}), "status": "ok"}

    def continue_generation(self, fields: dict[str, Any]) -> PauseStatus:
        """SGLang's /resume."""
        return {**self.resume(fields), "status": "ok"}

    def is_paused(self, fields: dict[str, Any]) -> IsPaused:
        """Says whether any model is paused."""
        return {"is_paused": any(llm.is_paused for llm in self._chosen(_QueryOrBody.read(fields).model))}

    def reset_prefix_cache(self, fields: dict[str, Any]) -> ResetResult:
        """Empties the prefix cache in memory."""
        request = ResetRequest.read(fields)
        if request.reset_external:
            raise unsupported("reset_external", True, "To empty --kv-cache-dir, delete that folder.")
        for llm in self._chosen(request.model):
            llm.reset_prefix_cache()
        return {"success": True}

    def _update(self, request: UpdateWeightsRequest) -> LLM:
        llm, *others = self._chosen(request.model)
        if others:
            raise APIError(400, "This server has several models. Say which to update.", param="model")
        pauses = request.keep_pause and not llm.is_paused
        if pauses:
            llm.pause(abort=request.abort_all_requests)
        try:
            llm.update_weights(request.model_path, abort=request.abort_all_requests)
        except Exception:
            if pauses:
                llm.resume()
            raise
        return llm

    def _chosen(self, name: str | None) -> tuple[LLM, ...]:
        llms = self._service.models.llms
        found = None if name is None else self._service.models.find(name)
        # A name that falls back to the default model, or is an adapter's, must not change that model.
        if found and (found not in llms or (len(llms) > 1 and found.name != name)):
            message = f"Name one of these models: {', '.join(llm.name for llm in llms)}."
            raise APIError(404, message, code="model_not_found", param="model")
        return tuple(llm for llm in llms if found in (None, llm))


async def _in_own_thread(work: Callable[[], object]) -> object:
    """A pause can wait for long, and a full pool must not keep out the request that would end it."""
    pool = ThreadPoolExecutor(1, "spurdog-trainer")
    done = pool.submit(work)
    pool.shutdown(wait=False)
    return await asyncio.wrap_future(done)
