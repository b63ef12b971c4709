"""Turns a call's arguments into what the engine takes. It may be slow, so it runs in the caller's thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from spurdog.api.prompts import Messages, checked_messages, encode_fim, encode_prompt, encode_prompts, is_list
from spurdog.core.errors import RequestError, naming_index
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


def prompt_request(
    processor: TextProcessor,
    prompt: object,
    options: Mapping[str, Any],
    middle: object = "",
    files: object = (),
) -> Request:
    check_names(options, Options.__annotations__)
    params, constraint = _params(processor, options), read_constraint(options)
    suffix, output_format = options.get("suffix"), processor.output_format(constraint)
    if suffix is None:
        encode = partial(encode_prompt, processor, truncates=bool(params.truncate_prompt_tokens))
    elif params.truncate_prompt_tokens:
        message = "truncate_prompt_tokens would cut off the tokens that mark the prefix. Leave it out."
        raise RequestError(message, param="truncate_prompt_tokens")
    else:
        encode = partial(encode_fim, processor, suffix=suffix, middle=middle, files=files)
    prompts, many = encode_prompts(encode, prompt)
    ends = processor.fim.end_ids if processor.fim and suffix is not None else frozenset()
    return Request(
        [_truncated(processor, each, params) for each in prompts],
        params,
        _with_options(processor, output_format, params, ends),
        "prompt",
        constraint.parse if constraint else None,
        many,
        options.get("lora"),
    )


def chat_requests(
    processor: TextProcessor, support: "ImageSupport | None", messages: Any, options: Mapping[str, Any]
) -> list[Request]:
    """Of one conversation, or of each in a list. A list's are marked `many`."""
    if not (is_list(messages) and len(messages) and (is_list(messages[0]) or isinstance(messages[0], str))):
        return [chat_request(processor, support, messages, options)]
    check_names(options, ChatOptions.__annotations__)
    _params(processor, options)  # A wrong option is no one conversation's fault.
    if options.get("images") is not None:
        message = "images is for one conversation. In a list, put each image in its message's content."
        raise RequestError(message, param="images")
    requests = []
    for index, conversation in enumerate(messages):
        with naming_index("Conversation", index):
            requests.append(replace(chat_request(processor, support, conversation, options), many=True))
    return requests


def chat_request(
    processor: TextProcessor, support: "ImageSupport | None", messages: Messages, options: Mapping[str, Any]
) -> Request:
    check_names(options, ChatOptions.__annotations__)
    if options.get("suffix") is not None:
        raise RequestError("suffix needs a plain prompt. Use generate or /v1/completions.", param="suffix")
    params, constraint = _params(processor, options), read_constraint(options)
    turns, slots = (
        checked_messages(messages, options.get("images")),
        support.for_prompt() if support else None,
    )
    prompt, output_format = processor.prepare_chat(turns, options, constraint, slots)
    prompt, images = slots.place(prompt) if slots else (prompt, [])
    if len(kept := _truncated(processor, prompt, params)) < len(prompt) and images:
        message = "truncate_prompt_tokens can't cut a prompt that has images. Send fewer messages."
        raise RequestError(message, param="truncate_prompt_tokens")
    output_format = _with_options(processor, output_format, params)
    parse = constraint.parse if constraint else None
    return Request([kept], params, output_format, "messages", parse, lora=options.get("lora"), images=images)


def chat_ids(
    processor: TextProcessor, support: "ImageSupport | None", messages: Messages, options: Mapping[str, Any]
) -> list[int]:
    check_names(options, TemplateOptions.__annotations__)
    slots = support.for_prompt() if support else None
    ids = processor.encode_chat(checked_messages(messages, options.get("images")), slots, **options)
    return slots.place(ids)[0] if slots else ids


def _with_options(
    processor: TextProcessor,
    output_format: OutputFormat,
    params: SamplingParams,
    more_eos_ids: frozenset[int] = frozenset(),
) -> OutputFormat:
    # To a grammar, some of the others are ordinary text.
    ends = processor.eos_ids if output_format.matcher else processor.eos_ids | more_eos_ids
    # A word has other tokens after a space.
    spellings = {
        each for word in params.bad_words for each in (word.lstrip() or word, f" {word.lstrip() or word}")
    }
    bad_words = [tokens for each in spellings if (tokens := tuple(processor.encode(each, False)))]
    return replace(output_format, endings=output_format.endings_for(params, ends), bad_words=bad_words)


def _truncated(processor: TextProcessor, prompt: list[int], params: SamplingParams) -> list[int]:
    """Keeps the end, as vLLM does."""
    if (most := params.truncate_prompt_tokens) == -1 and processor.context:
        reply = 1 if params.max_tokens is None else params.max_tokens
        most = max(1, processor.context - reply)
    return prompt[-most:] if most else prompt


def _params(processor: TextProcessor, options: Mapping[str, Any]) -> SamplingParams:
    given = {field.name: options.get(field.name) for field in fields(SamplingParams)}
    return SamplingParams.of(given, processor.sampling_defaults)
