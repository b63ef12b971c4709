"""Request fields that the OpenAI, Anthropic and vLLM routes share. The Python API validates their values."""

from collections.abc import Callable, Mapping
from reprlib import repr as brief
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation
from typing_extensions import TypedDict

from spurdog import LLM, GenerationHandle, GenerationOutput, RequestError
from spurdog.server.http.errors import APIError
from spurdog.server.http.wire import validate

MAX_MESSAGES = 16384

NeutralValues = Mapping[str, tuple[object, ...]]
"""For each option, the values that have no effect. These are accepted even where it is unsupported."""

# Options of OpenAI, vLLM and llama.cpp that would change a reply. A route refuses those that it lacks.
KNOWN_OPTIONS: NeutralValues = {
    **dict.fromkeys(["n", "best_of", "num_beams", "repeat_penalty", "length_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["mirostat", "priority", "top_logprobs"], (0,)),
    **dict.fromkeys(["tools", "functions", "documents", "bad_words", "stop", "stop_sequences"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["echo", "logprobs", "store", "use_beam_search", "return_token_ids"], (False,)),
    **dict.fromkeys(["continue_final_message", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["return_tokens_as_token_ids", "add_special_tokens"], (False,)),
    **dict.fromkeys(["add_generation_prompt", "skip_special_tokens"], (True,)),
    **dict.fromkeys(["suffix", "grammar"], ("",)),
    "chat_template_kwargs": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "n_predict": (-1,),
    "repeat_last_n": (),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], ()),
    **dict.fromkeys(["audio", "web_search_options", "chat_template", "json_schema"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids", "moderation"], ()),
    **dict.fromkeys(["include_eos", "logprobs_mode"], ()),
}


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)


def _describe_unsupported(schema: dict[str, Any], body: type["RequestBody"]) -> None:
    for name, neutral in body.neutral_values.items():
        described = {"enum": [*neutral, None], "description": "No other value is supported."}
        schema["properties"].setdefault(name, described)


class RequestBody(StrictModel):
    model_config = ConfigDict(json_schema_extra=_describe_unsupported)

    neutral_values: ClassVar[NeutralValues] = KNOWN_OPTIONS
    hints: ClassVar[Mapping[str, str]] = {}
    """For an unsupported option, the advice in its error message."""

    model: str | None = Field(None, description="The first by default. A lone model takes any name.")

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        for name, value in fields.items():
            if (
                name in cls.neutral_values
                and name not in cls.model_fields
                and value not in cls.neutral_values[name]
            ):
                raise unsupported(name, value, cls.hints.get(name, f"Leave {name} out."))
        return validate(cls, fields)


class SamplingFields(RequestBody):
    """Each field but `stream` and `repeat_penalty` is the Python API's option of that name."""

    stream: bool = False
    temperature: float | None = Field(None, ge=0, description="0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 mean no limit.")
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, description="-1 is random, like leaving it out.")
    ignore_eos: bool | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    repeat_penalty: float | None = Field(None, gt=0, description="llama.cpp's `repetition_penalty`.")
    repeat_last_n: int | None = Field(None, ge=-1, description="How far back that looks. -1 is everything.")
    min_tokens: int | None = Field(None, ge=0)
    skip_special_tokens: bool | None = Field(None, description="With false, the text has control tokens too.")
    truncate_prompt_tokens: int | None = Field(
        None, description="Keeps the prompt's end. -1 keeps what fits."
    )
    logit_bias: SkipValidation[dict[str, float] | None] = Field(None, description="By token id.")
    stop_token_ids: SkipValidation[list[int] | None] = None
    allowed_token_ids: SkipValidation[list[int] | None] = Field(None, description="No others are sampled.")
    bad_words: SkipValidation[list[str] | None] = Field(None, description="The reply has none of these.")
    include_stop_str_in_output: bool | None = None
    include_eos: bool | None = Field(None, description="Keeps the token that ends a reply, with its logprob.")
    structured_outputs: dict[str, Any] | None = Field(None, examples=[{"choice": ["yes", "no"]}])
    # The Python API validates it. Pydantic's error would quote the value, which is a secret.
    cache_salt: SkipValidation[str | None] = Field(
        None,
        description="1 to 1,024 characters. Only prompts with the same salt share the prefix cache. "
        "It may also be sent as `metadata.cache_salt`.",
    )

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        # sglang-router drops cache_salt from chat and Responses requests, but it forwards metadata.
        metadata = fields.get("metadata")
        if isinstance(metadata, dict) and (salt := metadata.get("cache_salt")) is not None:
            if fields.get("cache_salt", salt) != salt:
                message = "cache_salt and metadata.cache_salt differ. Send only one of them."
                raise APIError(400, message, param="cache_salt")
            fields = {**fields, "cache_salt": salt}
        return super().read(fields)

    def sampling_options(self) -> dict[str, Any]:
        names = SamplingFields.model_fields.keys() - {"model", "stream"}
        options = {name: getattr(self, name) for name in names}
        if (penalty := options.pop("repeat_penalty")) is not None and self.repetition_penalty is None:
            options["repetition_penalty"] = penalty
        elif penalty not in (None, 1, self.repetition_penalty):
            message = "repeat_penalty and repetition_penalty differ. Send only one of them."
            raise APIError(400, message, param="repeat_penalty")
        return options | {"structured_outputs": self.structured_outputs or None, "seed": read_seed(self.seed)}


class TemplateFields(RequestBody):
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Variables for the template.")
    allow_control_tokens: bool | None = Field(None, description="Reads their text in messages as tokens.")

    def template_options(self, **variables: object) -> dict[str, Any]:
        """`variables` are template variables set by the protocol's own fields. The caller's kwargs win."""
        given = {name: value for name, value in variables.items() if value is not None}
        return {
            "chat_template_kwargs": given | (self.chat_template_kwargs or {}) or None,
            "allow_control_tokens": self.allow_control_tokens,
        }


class Provenance(TypedDict, total=False):
    """What it takes to get a reply again."""

    seed: int
    system_fingerprint: str


def provenance_of(output: GenerationOutput) -> Provenance:
    return {"seed": output.seed, "system_fingerprint": output.system_fingerprint}


def read_seed(seed: int | None) -> int | None:
    """Clients of vLLM and llama.cpp send -1 for a random one."""
    return None if seed == -1 else seed


def read_limit(max_tokens: int | None) -> int | None:
    """Clients of llama.cpp and Ollama send -1 to set no limit of their own."""
    return None if max_tokens == -1 else max_tokens


def reasoning_variables(effort: str | None) -> dict[str, object]:
    """The template variables for OpenAI's reasoning effort."""
    return {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}


def submit_within_cache(
    submit: Callable[..., GenerationHandle], options: Mapping[str, Any]
) -> GenerationHandle:
    """For protocols whose clients always send a large limit. The reply ends where a smaller KV cache does."""
    try:
        return submit(**options)
    except RequestError as error:
        if (error.param, error.code) != ("max_tokens", "context_length_exceeded"):
            raise
    return submit(**{**options, "max_tokens": None})


def with_defaults(llm: LLM, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A protocol's `defaults` count only where neither the request, the server nor the model has a value."""
    own = {name: value for name, value in defaults.items() if name not in llm.sampling_defaults}
    return own | {name: value for name, value in options.items() if value is not None}


def unsupported(name: str, value: object, hint: str) -> APIError:
    message = f"This route doesn't support {name}={brief(value)}. {hint}"
    return APIError(400, message, code="unsupported_parameter", param=name)


_Model = TypeVar("_Model", bound=StrictModel)
FieldPath = tuple[str | int, ...]


def parse_by_type(
    models: Mapping[str, type[_Model]], item: object, where: FieldPath, default: str = ""
) -> _Model:
    """Validates an object against the model that its `type` field selects."""
    name = ".".join(map(str, where))
    if not isinstance(item, dict):
        raise APIError(400, f"{name} must be an object, not {brief(item)}.", param=name)
    kind = item.get("type") or default
    if not isinstance(kind, str) or kind not in models:
        raise unsupported(f"{name}.type", item.get("type"), f"Use one of: {', '.join(models)}.")
    return validate(models[kind], {key: value for key, value in item.items() if value is not None}, where)


def parse_parts(
    models: Mapping[str, type[_Model]], content: object, where: FieldPath, text: str
) -> list[tuple[_Model, FieldPath]]:
    """Validates content parts, and returns each with its path. A string is one part of the type `text`."""
    if isinstance(content, str):
        content = [{"type": text, "text": content}]
    if not isinstance(content, list):
        name = ".".join(map(str, where))
        raise APIError(400, f"{name} must be a string or a list, not {brief(content)}.", param=name)
    return [(parse_by_type(models, part, (*where, n)), (*where, n)) for n, part in enumerate(content)]
