"""A request's options: as callers write them, and as the engine reads them once they are checked."""

import difflib
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any, Literal, TypedDict, get_args

from spurdog.core.errors import RequestError, UnknownOptionError

MAX_STOPS = 256
MAX_STOP_CHARS = 4096
MAX_TOP_LOGPROBS = 100
MAX_CHOICES = 128
MAX_BEAMS = 64
MAX_LISTED_TOKENS = 4096
MAX_ALLOWED_TOKENS = 2**19
MAX_BAD_WORDS, MAX_BAD_WORD_CHARS = 4096, 128
MAX_SALT_CHARS = 1024
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
LOGPROBS_MODES = get_args(LogprobsMode)
# Beam search ranks the model's own logprobs and samples nothing, so only neutral values are accepted.
_NEUTRAL_FOR_BEAMS = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "stop": ((),),
    "n": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ((),),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "allowed_token_ids": (),
    "bad_words": ((),),
    "logprobs_mode": ("raw_logprobs", "processed_logprobs"),
}
_DEFAULTS_FOR_BEAMS = ("max_tokens", "include_eos", "logprobs_mode")


class Options(TypedDict, total=False):
    """The keyword options of every generating call. `None` is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    top_logprobs: int | None
    n: int | None
    num_beams: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    prompt_logprobs: int | None
    response_format: Mapping[str, Any] | type | None
    structured_outputs: Mapping[str, Any] | None
    cache_salt: str | None
    lora: str | None
    repeat_last_n: int | None
    skip_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    suffix: str | None
    include_eos: bool | None
    include_stop_str_in_output: bool | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    logprobs_mode: LogprobsMode | None


class TemplateOptions(TypedDict, total=False):
    """The options that decide a conversation's prompt."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    allow_control_tokens: bool | None
    reasoning_effort: str | None
    images: Sequence[Any] | None


class ChatOptions(Options, TemplateOptions, total=False):
    """The keyword options of the chat calls."""


def check_names(options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name in known:
            continue
        if name in TemplateOptions.__annotations__:
            raise UnknownOptionError(f"{name} needs a conversation. Use a chat call.", param=name)
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
        raise UnknownOptionError(f"There is no option {brief(name)}. {hint}", param=name)


def flag(options: Mapping[str, object], name: str, default: bool) -> bool:
    return default if options.get(name) is None else _flag(name, options[name])


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Checked options. The defaults are OpenAI's."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    n: int = 1
    num_beams: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    repeat_last_n: int = -1
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    include_eos: bool = False
    include_stop_str_in_output: bool = False
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    logprobs_mode: LogprobsMode = "raw_logprobs"

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = (
                f"min_tokens is {self.min_tokens:,}, which is more than max_tokens, {self.max_tokens:,}."
            )
            raise RequestError(message, param="min_tokens")

    @property
    def num_replies(self) -> int:
        """For each prompt."""
        return max(self.n, self.num_beams)

    @classmethod
    def of(
        cls, options: Mapping[str, object], defaults: Mapping[str, object] | None = None
    ) -> "SamplingParams":
        """Checks `options`, and fills those that are absent from the model's `defaults`."""
        check_names(options, _CHECKS)
        given = _checked(options)
        if given.get("num_beams", 1) == 1:
            filled = _checked(defaults or {})
            if filled.get("max_tokens", math.inf) < given.get("min_tokens", 0):
                filled["max_tokens"] = given["min_tokens"]
            return cls(**filled | given)
        given = _checked({name: (defaults or {}).get(name) for name in _DEFAULTS_FOR_BEAMS}) | given
        for name, neutral in _NEUTRAL_FOR_BEAMS.items():
            if name in given and given[name] not in neutral:
                raise RequestError(f"Beam search can't honour {name}. Leave out one of the two.", param=name)
        given["temperature"] = 0.0
        return cls(**given)


def _checked(options: Mapping[str, object]) -> dict[str, Any]:
    return {name: _CHECKS[name](name, value) for name, value in options.items() if value is not None}


_Check = Callable[[str, Any], Any]


def _invalid(name: str, wanted: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {brief(value)}.", param=name)


def _integer(low: int, high: int, wanted: str) -> _Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
            raise _invalid(name, wanted, value)
        return int(value)

    return check


def _number(high: float, wanted: str, low: float = 0) -> _Check:
    def check(name: str, value: Any) -> float:
        # Written so that NaN fails the comparison.
        if isinstance(value, bool) or not isinstance(value, Real) or not (value <= high and not value < low):
            raise _invalid(name, wanted, value)
        return float(value)

    return check


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _invalid(name, "true or false", value)
    return value


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
        raise _invalid(name, "a non-empty string or a list of them", value)
    if len(stops) > MAX_STOPS:
        raise RequestError(f"There are {len(stops):,} stop strings; the limit is {MAX_STOPS}.", param=name)
    if (longest := max(map(len, stops), default=0)) > MAX_STOP_CHARS:
        raise RequestError(
            f"A stop string has {longest:,} characters; the limit is {MAX_STOP_CHARS:,}.", param=name
        )
    return tuple(stops)


def _bad_words(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str) or len(value) > MAX_BAD_WORDS:
        raise _invalid(name, f"a list of at most {MAX_BAD_WORDS:,} strings", value)
    for word in value:
        if not (isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_CHARS):
            raise _invalid(name, f"made of strings of 1 to {MAX_BAD_WORD_CHARS} characters", word)
    return tuple(value)


def _logprobs_mode(name: str, value: object) -> object:
    if not isinstance(value, str) or value not in LOGPROBS_MODES:
        raise _invalid(name, f"one of {', '.join(LOGPROBS_MODES)}", value)
    return value


def _salt(name: str, value: object) -> str:
    # The value is a secret, so the message leaves it out.
    if not isinstance(value, str) or not 0 < len(value) <= MAX_SALT_CHARS:
        raise RequestError(f"{name} must be a string of 1 to {MAX_SALT_CHARS:,} characters.", param=name)
    return value


_count = _integer(0, sys.maxsize, "an integer of at least 0")
_token = _integer(0, sys.maxsize, "made of token ids")
_bias = _number(100, "made of biases from -100 to 100", -100)
_penalty = _number(2, "a number from -2 to 2", -2)
_top_count = _integer(0, MAX_TOP_LOGPROBS, f"an integer from 0 to {MAX_TOP_LOGPROBS}")


def _length(name: str, value: object) -> int:
    if type(value) is not int or not (value == -1 or 0 < value <= sys.maxsize):
        raise _invalid(name, "a positive integer, or -1 for as many as fit", value)
    return value


def _tokens(least: int, most: int) -> _Check:
    def check(name: str, value: object) -> tuple[int, ...]:
        if (
            not isinstance(value, Sequence)
            or isinstance(value, str | bytes)
            or not least <= len(value) <= most
        ):
            raise _invalid(
                name, f"a list of {f'{least} to' if least else 'at most'} {most:,} token ids", value
            )
        return tuple(_token(name, token) for token in value)

    return check


def _biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping) or len(value) > MAX_LISTED_TOKENS:
        raise _invalid(name, f"a mapping from at most {MAX_LISTED_TOKENS:,} token ids to biases", value)

    def token(key: object) -> int:
        # JSON's keys are strings.
        numeral = isinstance(key, str) and key.isdecimal() and len(key) < 19
        return int(_token(name, int(str(key)) if numeral else key))

    return tuple((token(key), _bias(name, bias)) for key, bias in value.items())


_CHECKS: Mapping[str, _Check] = {
    "max_tokens": _count,
    "temperature": _number(sys.float_info.max, "a finite number of at least 0"),
    "top_p": _number(1, "a number from 0 to 1"),
    "top_k": _integer(-1, sys.maxsize, "a positive integer, or 0 or -1 for no limit"),
    "min_p": _number(1, "a number from 0 to 1"),
    "seed": _integer(-(2**63), 2**64 - 1, "an integer of at most 64 bits"),
    "stop": _stops,
    "ignore_eos": _flag,
    "top_logprobs": _top_count,
    "prompt_logprobs": _top_count,
    "presence_penalty": _penalty,
    "frequency_penalty": _penalty,
    "repetition_penalty": _number(sys.float_info.max, "a finite number above 0", math.ulp(0)),
    "logit_bias": _biases,
    "min_tokens": _count,
    "stop_token_ids": _tokens(0, MAX_LISTED_TOKENS),
    "allowed_token_ids": _tokens(1, MAX_ALLOWED_TOKENS),
    "bad_words": _bad_words,
    "include_eos": _flag,
    "include_stop_str_in_output": _flag,
    "logprobs_mode": _logprobs_mode,
    "cache_salt": _salt,
    "repeat_last_n": _integer(-1, sys.maxsize, "a number of tokens, or -1 for all"),
    "skip_special_tokens": _flag,
    "truncate_prompt_tokens": _length,
    "n": _integer(1, MAX_CHOICES, f"an integer from 1 to {MAX_CHOICES}"),
    "num_beams": _integer(1, MAX_BEAMS, f"an integer from 1 to {MAX_BEAMS}"),
}
