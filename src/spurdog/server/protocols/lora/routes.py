"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from spurdog import LLM, ConfigError, ModelError
from spurdog.server.http.errors import APIError
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.protocols.bodies import NeutralValues, RequestBody


class UnloadLoraRequest(RequestBody):
    neutral_values: ClassVar[NeutralValues] = {"lora_int_id": ()}

    lora_name: str = Field(min_length=1, examples=["sql"])


class LoadLoraRequest(UnloadLoraRequest):
    lora_path: str = Field(min_length=1, description="A PEFT folder, a GGUF or a Hub id.")
    load_inplace: bool = Field(False, description="Replaces an adapter of that name.")


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service, allowed: bool) -> None:
    if allowed and not any(llm.info.takes_loras for llm in service.models.llms):
        raise ConfigError("allow_lora_updates needs a model that was started with enable_lora=True.")

    def load(llm: LLM, fields: dict[str, Any]) -> Response:
        request = LoadLoraRequest.read(fields)
        name = request.lora_name
        if any(details.name == name for details, _ in service.models.listed()) and name not in llm.loras:
            raise APIError(
                400, f"Another model is named {name!r:.300}. Choose another name.", param="lora_name"
            )
        try:
            llm.load_lora(name, request.lora_path, replace=request.load_inplace)
        except (ConfigError, ModelError) as error:
            raise APIError(
                400, str(error), param="lora_path" if isinstance(error, ModelError) else None
            ) from None
        return _success(f"LoRA adapter '{name}' added")

    def unload(llm: LLM, fields: dict[str, Any]) -> Response:
        name = UnloadLoraRequest.read(fields).lora_name
        if not (owner := next((each for each in (llm, *service.models.llms) if name in each.loras), None)):
            message = f"There is no adapter named {name!r:.300}. /v1/models lists those that are loaded."
            raise APIError(404, message, code="model_not_found", param="lora_name")
        owner.unload_lora(name)
        return _success(f"LoRA adapter '{name}' removed")

    def check_allowed() -> None:
        if not allowed:
            message = "Clients may not change this server's adapters. Start it with --allow-lora-updates."
            raise APIError(403, message, code="lora_updates_not_allowed")

    @app.post("/v1/load_lora_adapter", include_in_schema=allowed, **schema.of(None, request=LoadLoraRequest))
    async def load_lora_adapter(request: Request) -> Response:
        """Loads an adapter, which requests can then name as their model."""
        check_allowed()
        return await service.handle_call(request, load)

    @app.post(
        "/v1/unload_lora_adapter", include_in_schema=allowed, **schema.of(None, request=UnloadLoraRequest)
    )
    async def unload_lora_adapter(request: Request) -> Response:
        """Unloads an adapter. Requests that have it already run to their end."""
        check_allowed()
        return await service.handle_call(request, unload)


def _success(what: str) -> Response:
    return PlainTextResponse(f"Success: {what} successfully.", headers={"X-Content-Type-Options": "nosniff"})
