"""/tokenize, /detokenize and /tokenizer_info, in vLLM's format."""

from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from spurdog import LLM, RequestError
from spurdog.server.http.errors import APIError
from spurdog.server.http.schema import OpenAPISchema
from spurdog.server.http.service import Service
from spurdog.server.http.writing import in_slices
from spurdog.server.protocols.bodies import MAX_MESSAGES, NeutralValues, RequestBody, unsupported
from spurdog.server.protocols.openai.adapter import token_name
from spurdog.server.protocols.openai.requests import ChatPromptFields, Message

_SLICE = 8192


class TokenizeRequest(ChatPromptFields):
    neutral_values: ClassVar[NeutralValues] = {"chat_template": (), "documents": ([],)}

    prompt: str | None = Field(None, examples=["Once upon a time"])
    messages: list[SkipValidation[Message]] | None = Field(None, max_length=MAX_MESSAGES, examples=[None])
    add_special_tokens: bool | None = Field(None, description="True by default for a `prompt`.")
    return_token_strs: bool = False


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(RequestBody):
    neutral_values: ClassVar[NeutralValues] = {}

    tokens: list[SkipValidation[int]]


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    """It also has the model's other special tokens."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


def add_routes(app: FastAPI, schema: OpenAPISchema, service: Service) -> None:
    @app.post("/tokenize", **schema.of(Tokenized, request=TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """Gives the ids that a prompt or a conversation is generated from."""
        return await service.handle_call(request, _tokenize)

    @app.post("/detokenize", **schema.of(Detokenized, request=DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """Gives the text of token ids, control tokens included."""
        return await service.handle_call(request, _detokenize)

    @app.get("/tokenizer_info", **schema.of(TokenizerInfo))
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        """Gives the special tokens and the chat template."""
        return await service.handle_call(request, lambda llm, _: dict(llm.tokenizer_info))


def _tokenize(llm: LLM, fields: dict[str, Any]) -> dict[str, object]:
    request = TokenizeRequest.read(fields)
    if request.prompt is not None and request.messages is None:
        tokens = llm.tokenize(request.prompt, add_special_tokens=request.add_special_tokens is not False)
    elif request.prompt is None and request.messages is not None:
        if request.add_special_tokens:
            raise unsupported("add_special_tokens", True, "With messages, the template writes them.")
        tokens = llm.tokenize_chat(request.messages, **request.prompt_options())
    else:
        raise APIError(400, "Send exactly one of prompt and messages.", param="prompt")
    names = (
        in_slices([token_name(each) for each in _bytes_of(llm, tokens)])
        if request.return_token_strs
        else None
    )
    return {
        "count": len(tokens),
        "max_model_len": llm.max_context,
        "tokens": in_slices(tokens),
        "token_strs": names,
    }


def _detokenize(llm: LLM, fields: dict[str, Any]) -> Detokenized:
    tokens = DetokenizeRequest.read(fields).tokens
    # In slices, since decoding holds the GIL.
    slices = [tokens[at : at + _SLICE] for at in range(0, len(tokens) or 1, _SLICE)]
    try:
        plain, *_ = [llm.detokenize(each) for each in slices]
    except RequestError as error:
        raise APIError(400, str(error).replace("token_ids", "tokens"), param="tokens") from None
    first, *rest = (b"".join(_bytes_of(llm, each)) for each in slices)
    # `plain` lacks the control tokens, but it shows whether the tokenizer drops a leading space.
    drops_space = first.decode(errors="replace") == " " + plain
    return {"prompt": b"".join([first[drops_space:], *rest]).decode(errors="replace")}


def _bytes_of(llm: LLM, tokens: list[int]) -> list[bytes]:
    spellings = {token: llm.token_bytes(token) for token in set(tokens)}
    return [spellings[token] for token in tokens]
