"""POST /v1/embeddings, in OpenAI's format, and /v1/rerank, in the one that Cohere, Jina and vLLM share."""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NotRequired

import pydantic_core
from fastapi import FastAPI, Response
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from spurdog import LLM, GenerationHandle, GenerationOutput
from spurdog.server.http.adapter import ProtocolAdapter
from spurdog.server.http.errors import APIError, rename_params
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.wire import check_prompt_count
from spurdog.server.http.writing import Encoded, LargeJsonResponse
from spurdog.server.protocols.bodies import NeutralValues, RequestBody
from spurdog.server.protocols.openai.replies import error_response


class _PoolingRequest(RequestBody):
    neutral_values: ClassVar[NeutralValues] = {
        **dict.fromkeys(["stream", "late_chunking"], (False,)),
        **dict.fromkeys(["normalize", "normalized", "use_activation", "activation", "raw_scores"], ()),
        **dict.fromkeys(["max_tokens_per_doc", "max_chunks_per_doc", "rank_fields", "messages"], ()),
        **dict.fromkeys(["input_type", "task", "instruction", "top_k"], ()),
        **dict.fromkeys(["truncation_side", "truncation_direction"], ("right", "Right")),
        "add_special_tokens": (True,),
        "priority": (0,),
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
    }
    hints: ClassVar[Mapping[str, str]] = {"top_k": "To rerank, use top_n."}

    truncate: bool = Field(False, description="Cuts what is too long for the model, in place of refusing it.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cuts to that many. -1 is `truncate`."
    )

    def truncation(self, by_default: bool) -> bool | int:
        if (tokens := self.truncate_prompt_tokens) is not None:
            return True if tokens == -1 else tokens
        return self.truncate if "truncate" in self.model_fields_set else by_default


class EmbeddingRequest(_PoolingRequest):
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(examples=["A small shark"])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Truncates each vector to this length.")
    prompt_name: str | None = Field(None, description="One of the checkpoint's prompts.")


class RerankRequest(_PoolingRequest):
    query: str = Field(examples=["What is a spurdog?"])
    documents: list[SkipValidation[str | dict[str, str]]] = Field(examples=[["A fish.", "A small shark."]])
    top_n: int = Field(0, ge=0, description="0 means all.")
    return_documents: bool = True


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage
    system_fingerprint: str


class Document(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: InputUsage
    system_fingerprint: str


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service, auto_truncate: bool) -> None:
    class Embeddings(EmbeddingsAdapter):
        truncates = auto_truncate

    class Rerank(RerankAdapter):
        truncates = auto_truncate

    @app.post("/v1/embeddings", **schema.of(EmbeddingList, request=EmbeddingRequest))
    async def create_embeddings() -> Response:
        """Gives a vector for text or token ids, or for each of a list of either."""
        return service.handle_generation(Embeddings)

    ranking = schema.of(Ranking, request=RerankRequest)

    @app.post("/rerank", name="unversioned_rerank", **ranking)
    @app.post("/v2/rerank", name="rerank_v2", **ranking)
    @app.post("/v1/rerank", **ranking)
    async def rerank() -> Response:
        """Orders documents by how well they answer a query."""
        return service.handle_generation(Rerank)


class PoolingAdapter(ProtocolAdapter):
    stream = False
    truncates: ClassVar[bool]
    """Whether to cut a long input if the request doesn't say."""
    render_error = staticmethod(error_response)

    @abstractmethod
    def reply(self, outputs: Sequence[GenerationOutput], usage: InputUsage) -> dict[str, object]: ...

    def render_response(self, outputs: Sequence[GenerationOutput]) -> Response:
        if undone := sum(output.stop_reason == "cancelled" for output in outputs):
            message = (
                f"The request was stopped with {undone:,} of {len(outputs):,} texts left. Send it again."
            )
            raise APIError(409, message, code="request_cancelled")
        tokens = sum(output.usage.prompt_tokens for output in outputs)
        reply = self.reply(outputs, {"prompt_tokens": tokens, "total_tokens": tokens})
        if outputs:  # Ollama's clients send no input to load a model.
            reply["system_fingerprint"] = outputs[0].system_fingerprint
        return LargeJsonResponse(reply)

    def render_events(self, outputs: Mapping[int, GenerationOutput]) -> Iterable[str]:
        return ()

    def render_final_events(self, failure: APIError | None) -> str:
        return ""


class EmbeddingsAdapter(PoolingAdapter):
    id_prefix, task = "embd-", "embed"

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._llm, self._request = llm, EmbeddingRequest.read(fields)
        texts = self._request.input
        if isinstance(texts, list) and texts and not isinstance(texts[0], int):
            check_prompt_count(len(texts), "input")
        if isinstance(texts, list) and texts:
            _check_special_tokens(llm, [texts] if isinstance(texts[0], int) else texts)

    def submit(self) -> Sequence[GenerationHandle]:
        request = self._request
        with rename_params({"texts": "input", "truncate": "truncate_prompt_tokens"}):
            handle = self._llm.submit_embed(
                request.input,
                prompt_name=request.prompt_name,
                dimensions=request.dimensions,
                truncate=request.truncation(self.truncates),
            )
        return [handle]

    def reply(self, outputs: Sequence[GenerationOutput], usage: InputUsage) -> dict[str, object]:
        items = (
            Embedding(object="embedding", index=index, embedding=self._encode_vector(output))
            for index, output in enumerate(outputs)
        )
        # This encoder writes floats ten times as fast as the standard library's.
        data = (Encoded(pydantic_core.to_json(item).decode()) for item in items)
        return {"object": "list", "model": self._llm.name, "data": data, "usage": usage}

    def _encode_vector(self, output: GenerationOutput) -> list[float] | str:
        assert output.embedding is not None
        if self._request.encoding_format == "base64":
            return base64.b64encode(output.embedding.astype("<f4").tobytes()).decode()
        return list(output.embedding.tolist())


def _check_special_tokens(llm: LLM, inputs: Iterable[object]) -> None:
    """Refuses ids from another tokenizer, which would give a wrong vector and no error."""
    around = llm.tokenize("")
    for number, ids in enumerate(inputs):
        if not (around and isinstance(ids, list) and ids):
            continue
        # A lone special token may belong at either end.
        if (ids[0] == around[0]) + (ids[-1] == around[-1]) < min(len(around), 2):
            raise APIError(
                400,
                f"Input {number} is token ids without this model's special tokens, {around}, so they seem to "
                "be another tokenizer's. Send text. With LangChain's OpenAIEmbeddings, set "
                "check_embedding_ctx_length=False.",
                param="input",
            )


class RerankAdapter(PoolingAdapter):
    id_prefix, task = "rerank-", "rerank"

    def __init__(self, llm: LLM, response_id: str, fields: dict[str, Any]) -> None:
        self._llm, self._id, self._request = llm, response_id, RerankRequest.read(fields)
        check_prompt_count(len(self._request.documents), "documents")
        self._texts: list[Any] = [
            each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each
            for each in self._request.documents
        ]

    def submit(self) -> Sequence[GenerationHandle]:
        truncate = self._request.truncation(self.truncates)
        with rename_params({"truncate": "truncate_prompt_tokens"}):
            return [self._llm.submit_rerank(self._request.query, self._texts, truncate=truncate)]

    def reply(self, outputs: Sequence[GenerationOutput], usage: InputUsage) -> dict[str, object]:
        results = [
            Ranked(index=index, relevance_score=output.score)
            for index, output in enumerate(outputs)
            if output.score is not None
        ]
        results = sorted(results, key=lambda each: -each["relevance_score"])[: self._request.top_n or None]
        for result in results if self._request.return_documents else ():
            result["document"] = {"text": self._texts[result["index"]]}
        return {"id": self._id, "model": self._llm.name, "results": results, "usage": usage}
