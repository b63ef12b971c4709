"""Turns a call's arguments into what the engine takes. It may be slow, so it runs in the caller's thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from spurdog.api.prompts import Messages, checked_messages, encode_prompts
from spurdog.core.images import ImageTokens
from spurdog.core.options import ChatOptions, Options, SamplingParams, TemplateOptions, check_names
from spurdog.core.text import OutputFormat
from spurdog.text.grammar.constraints import read_constraint
from spurdog.text.processor import TextProcessor

if TYPE_CHECKING:
    from spurdog.images.prompt import ImageSupport


@dataclass(frozen=True, slots=True)
class Request:
    prompts: list[list[int]]
    params: SamplingParams
    output_format: OutputFormat
    param: str
    """The argument that holds the prompts, as errors name it."""
    parse: Callable[[str], object] | None
    many: bool = False
    lora: object = None
    images: Sequence[ImageTokens] = ()


def prompt_request(processor: TextProcessor, prompt: object, options: Mapping[str, Any]) -> Request:
    check_names(options, Options.__annotations__)
    params, constraint = _params(processor, options), read_constraint(options)
    prompts, many = encode_prompts(processor, prompt)
    return Request(
        prompts,
        params,
        _with_endings(processor, processor.output_format(constraint), params),
        "prompt",
        constraint.parse if constraint else None,
        many,
        options.get("lora"),
    )


def chat_request(
    processor: TextProcessor, support: "ImageSupport | None", messages: Messages, options: Mapping[str, Any]
) -> Request:
    check_names(options, ChatOptions.__annotations__)
    params, constraint = _params(processor, options), read_constraint(options)
    turns, slots = (
        checked_messages(messages, options.get("images")),
        support.for_prompt() if support else None,
    )
    prompt, output_format = processor.prepare_chat(turns, options, constraint, slots)
    prompt, images = slots.place(prompt) if slots else (prompt, [])
    output_format = _with_endings(processor, output_format, params)
    parse = constraint.parse if constraint else None
    return Request(
        [prompt], params, output_format, "messages", parse, lora=options.get("lora"), images=images
    )


def chat_ids(
    processor: TextProcessor, support: "ImageSupport | None", messages: Messages, options: Mapping[str, Any]
) -> list[int]:
    check_names(options, TemplateOptions.__annotations__)
    slots = support.for_prompt() if support else None
    ids = processor.encode_chat(checked_messages(messages, options.get("images")), slots, **options)
    return slots.place(ids)[0] if slots else ids


def _with_endings(
    processor: TextProcessor, output_format: OutputFormat, params: SamplingParams
) -> OutputFormat:
    return replace(output_format, endings=output_format.endings_for(params, processor.eos_ids))


def _params(processor: TextProcessor, options: Mapping[str, Any]) -> SamplingParams:
    given = {field.name: options.get(field.name) for field in fields(SamplingParams)}
    return SamplingParams.of(given, processor.sampling_defaults)
