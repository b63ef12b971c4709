"""The request bodies of /infill and /completion."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from spurdog import LLM
from spurdog.server.protocols.bodies import (
    KNOWN_OPTIONS,
    NeutralValues,
    SamplingFields,
    StrictModel,
    read_limit,
    with_defaults,
)

MAX_EXTRA_FILES = 1024
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_last_n": 64}
_WITHOUT_SAMPLER: Mapping[str, Mapping[str, float]] = {
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
}
_INFILL_MIN_P = 0.5
"""Stands for llama.cpp's infill sampler, which likewise keeps only the few likeliest tokens."""
_Sampler = Literal[
    "temperature", "top_k", "top_p", "min_p", "penalties", "infill", "dry", "xtc", "typ_p", "top_n_sigma"
]


class LlamaRequest(SamplingFields):
    neutral_values: ClassVar[NeutralValues] = {
        **KNOWN_OPTIONS,
        **dict.fromkeys(["n_probs", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
        **dict.fromkeys(["lora", "image_data"], ([],)),
        "top_n_sigma": (-1, 0),
        "return_tokens": (False,),
    }
    hints: ClassVar[Mapping[str, str]] = {
        "grammar": "Use json_schema, or a Lark grammar in structured_outputs."
    }

    n_predict: int | None = Field(None, ge=-1, description="By default or with -1, up to the context's end.")
    max_tokens: int | None = Field(None, ge=-1)
    n_cmpl: int = Field(1, ge=1, description="With more than one, the reply is a list.")
    stop: SkipValidation[list[str] | None] = None
    json_schema: dict[str, Any] | None = None
    samplers: list[_Sampler] | None = Field(
        None, fail_fast=True, description="Any that it leaves out is off."
    )
    n_indent: int = Field(0, ge=0, description="The reply ends before a line that is indented less.")
    t_max_predict_ms: float = Field(0, description="This long after its first token, it ends with its line.")
    response_fields: list[str] | None = Field(None, max_length=64, examples=[["content", "timings/prompt_n"]])

    def options(self, llm: LLM) -> dict[str, Any]:
        longest = read_limit(self.max_tokens if self.n_predict is None else self.n_predict)
        given = {**self.sampling_options(), "max_tokens": longest, "n": self.n_cmpl, "stop": self.stop}
        if self.json_schema is not None:
            given["response_format"] = {"type": "json_object", "schema": self.json_schema}
        options = with_defaults(llm, given, _DEFAULTS)
        for name, neutral in _WITHOUT_SAMPLER.items():
            options |= neutral if self.samplers is not None and name not in self.samplers else {}
        if "infill" in (self.samplers or ()):
            options["min_p"] = max(options.get("min_p", 0), _INFILL_MIN_P)
        return options


class LlamaCompletionRequest(LlamaRequest):
    prompt: SkipValidation[str | list[int]] = Field(examples=["Once upon a time"])


class ExtraFile(StrictModel):
    filename: str = "tmp"
    text: str


class InfillRequest(LlamaRequest):
    input_prefix: str = Field(examples=["def add(a, b):\n"])
    input_suffix: str = Field(examples=["\n    return total\n"])
    prompt: str = Field("", description="The start of the gap, which the reply continues.")
    input_extra: list[ExtraFile] = Field([], max_length=MAX_EXTRA_FILES, fail_fast=True)
