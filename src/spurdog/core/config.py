"""`EngineConfig`: the settings that every kind of model takes.

`LLM` has an argument for each field, and a field with `help` is also a flag wherever a model is loaded.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from spurdog.core.errors import ConfigError, RequestError
from spurdog.core.options import SamplingParams, check_names

DEFAULT_MAX_QUEUE = 4096
DEFAULT_MAX_NUM_SEQS = 128
DEFAULT_MAX_NUM_BATCHED_TOKENS = 512
DEFAULT_KV_CACHE_DIR_GIB = 16
_SAMPLING_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "seed", "stop"),
    *("repetition_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= (most or value):
        wanted = f"from {least} to {most:,}" if most else f"of at least {least}"
        raise ConfigError(f"{name} must be an integer {wanted}, not {value!r}.")


def check_amount(name: str, value: object, unit: str) -> None:
    if value is not None and (not isinstance(value, int | float) or not 0 < value < math.inf):
        raise ConfigError(f"{name} must be a positive number of {unit}, not {value!r}.")


def _count(
    help: str | None = None, *, least: int = 1, most: int | None = None, alias: str | None = None
) -> Any:
    return field(default=None, metadata={"range": (least, most), "help": help, "alias": alias})


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """None leaves a setting to its default, which may depend on the model and the device."""

    default_tokens: ClassVar[int] = DEFAULT_MAX_NUM_BATCHED_TOKENS
    default_seqs: ClassVar[int] = DEFAULT_MAX_NUM_SEQS

    device: str | None = None
    threads: int | None = _count("The CPU's threads.  [default: one a core]")
    kv_cache_tokens: int | None = _count(
        "The KV cache's size.  [default: a full context and 16 chats, or with Triton most of the free memory]"
    )
    device_block_count: int | None = _count(
        "The KV cache's size in pages, in place of --kv-cache-tokens.", alias="--device_block_count"
    )
    max_context: int | None = _count(
        "The most tokens of prompt plus reply.  [default: the model's]", least=2, alias="--max-model-len"
    )
    max_num_batched_tokens: int | None = _count(
        "The tokens in a full step.  [default: about 0.1 s' worth, up to 512, or 2048 with Triton]",
        most=32_768,
    )
    max_num_seqs: int | None = _count(
        "The most sequences that run at once.  [default: 128, or 256 with Triton]", most=4096
    )
    prefix_caching: bool = field(default=True, metadata={"help": "Stops prompts from reusing cached pages."})
    max_queue: int | None = _count()
    step_timeout: float | None = None
    speculate: str | None = None
    kv_cache_dir: str | os.PathLike[str] | None = None
    kv_cache_dir_size: float | None = None
    """In GiB."""
    override_generation_config: Mapping[str, Any] | None = None
    include_eos: bool = False
    logprobs_mode: str | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            if "range" in each.metadata:
                check_count(each.name, getattr(self, each.name), *each.metadata["range"])
        if self.kv_cache_tokens and self.device_block_count:
            raise ConfigError("kv_cache_tokens and device_block_count both size the KV pool. Give one.")
        tokens, seqs = self.max_num_batched_tokens, self.max_num_seqs
        if tokens and seqs and seqs > tokens:
            raise ConfigError(
                f"max_num_seqs is {seqs:,}, but each sequence needs a token of the step and "
                f"max_num_batched_tokens is {tokens:,}. Lower the one or raise the other."
            )
        check_amount("step_timeout", self.step_timeout, "seconds")
        if not isinstance(self.prefix_caching, bool):
            raise ConfigError(f"prefix_caching must be True or False, not {self.prefix_caching!r}.")
        if self.speculate not in (None, "on", "off"):
            raise ConfigError(f"speculate must be 'on' or 'off', not {self.speculate!r}.")
        self._check_kv_cache_dir()
        _ = self.sampling_defaults

    def _check_kv_cache_dir(self) -> None:
        folder = self.kv_cache_dir
        check_amount("kv_cache_dir_size", self.kv_cache_dir_size, "GiB")
        if folder is None and self.kv_cache_dir_size is not None:
            raise ConfigError("kv_cache_dir_size needs a kv_cache_dir. Give one, or leave it out.")
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise ConfigError(f"kv_cache_dir must be a folder's path, not {folder!r}.")
        if folder is not None and not self.prefix_caching:
            raise ConfigError("kv_cache_dir keeps the prefix cache, which is off. Leave out one of the two.")

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        given = {} if self.override_generation_config is None else self.override_generation_config
        if not isinstance(given, Mapping):
            raise ConfigError(f"override_generation_config must be a mapping, not {given!r:.200}.")
        defaults = {
            "max_tokens" if k == "max_new_tokens" else k: v for k, v in given.items() if v is not None
        }
        try:
            check_names(map(str, defaults), _SAMPLING_DEFAULTS)
            SamplingParams.of(defaults)
        except RequestError as error:
            raise ConfigError(f"In override_generation_config: {error}") from None
        own = {"include_eos": self.include_eos, "logprobs_mode": self.logprobs_mode}
        try:
            SamplingParams.of(own)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        return defaults | {name: value for name, value in own.items() if value}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Takes its own fields from a function's arguments."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})

    @property
    def sizes_the_pool(self) -> bool:
        return bool(self.kv_cache_tokens or self.device_block_count)

    @property
    def seqs_per_step(self) -> int:
        return self.max_num_seqs or min(self.default_seqs, self.tokens_per_step)

    @property
    def tokens_per_step(self) -> int:
        return self.max_num_batched_tokens or max(self.default_tokens, self.max_num_seqs or 0)


class TensorCoreConfig(EngineConfig):
    """The same settings, with the larger steps that Triton's kernels need to fill a GPU."""

    __slots__ = ()
    default_tokens, default_seqs = 2048, 256
