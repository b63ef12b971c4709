"""Shortfin's route."""

from fastapi import FastAPI, Response

from spurdog import ConfigError, RequestError
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.protocols.shortfin.generate import GenerateAdapter
from spurdog.server.protocols.shortfin.replies import GenerateError, GenerateResponse
from spurdog.server.protocols.shortfin.requests import GenerateRequest


def add_routes(
    app: FastAPI, schema: OpenAPISchema, service: Service, generate_format: str, num_beams: int | None
) -> None:
    if generate_format not in ("3.9", "3.2"):
        raise ConfigError(f'generate_format must be "3.9" or "3.2", not {generate_format!r}.')
    if num_beams is not None:
        try:  # Check now, or a beam width that this model can't run would fail every request.
            for llm in service.models.llms:
                if llm.info.task == "generate":
                    llm.submit([0], num_beams=num_beams, max_tokens=1).drop()
        except RequestError as error:
            raise ConfigError(str(error)) from None

    class ConfiguredAdapter(GenerateAdapter):
        text_format = generate_format
        default_beams = num_beams or 1

    documentation = schema.of(GenerateResponse, request=GenerateRequest, error=GenerateError)

    @app.put("/generate", name="put_generate", **documentation)
    @app.post("/generate", **documentation)
    async def generate() -> Response:
        """Continues text or token ids, or each of a list of either, in Shortfin's protocol."""
        return service.handle_generation(ConfiguredAdapter)
