"""Turns what a caller passed as a prompt into lists of token ids, or says what is wrong with it."""

import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import numpy as np

from spurdog.core.errors import RequestError, naming_index
from spurdog.text.processor import TextProcessor

_URL = re.compile("data:|https?://|file://")
Prompt = str | Sequence[int]
Prompts = Sequence[str | Sequence[int]]
Messages = str | Sequence[Mapping[str, Any]]


def encode_prompts(encode: Callable[[object], list[int]], prompt: object) -> tuple[list[list[int]], bool]:
    """The ids of each prompt, and whether a list of prompts was given."""
    if isinstance(prompt, np.ndarray):
        prompt = prompt.tolist()
    if is_list(prompt) and isinstance(prompt, Sequence) and prompt and not isinstance(prompt[0], Integral):
        prompts = []
        for index, one in enumerate(prompt):
            with naming_index("Prompt", index):
                prompts.append(encode(one))
        return prompts, True
    return [encode(prompt)], False


def checked_messages(messages: Messages, images: object = None) -> Sequence[Mapping[str, Any]]:
    """`images` go at the start of the last user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not is_list(messages) or not all(isinstance(message, Mapping) for message in messages):
        raise RequestError(
            f"messages must be a string or a list of dicts with a role and content, not {brief(messages)}.",
            param="messages",
        )
    if not messages:
        raise RequestError("There are no messages. Send at least one.", param="messages")
    return messages if images is None else _with_images(list(messages), images)


def _with_images(messages: list[Mapping[str, Any]], images: object) -> list[Mapping[str, Any]]:
    if not isinstance(images, list | tuple):
        raise RequestError(
            f"images must be a list of paths, bytes or PIL images, not {brief(images)}.", param="images"
        )
    last = next((n for n in reversed(range(len(messages))) if messages[n].get("role") == "user"), None)
    if last is None:
        raise RequestError("images go in the last user message, and there is none. Add one.", param="images")
    # No JSON reaches this option, so here a string may name any file.
    sources = (Path(each) if isinstance(each, str) and not _URL.match(each) else each for each in images)
    content = messages[last].get("content")
    parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    messages[last] = {
        **messages[last],
        "content": [*({"type": "image", "image": each} for each in sources), *parts],
    }
    return messages


def checked_ids(ids: object, vocab_size: int, param: str) -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if not (is_list(ids) and isinstance(ids, Sequence)):
        raise RequestError(f"{param} must be a list of token ids, not {brief(ids)}.", param=param)
    for token in ids:
        # The exact type is tried first because an abstract base class is ten times slower to test for.
        integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not (integer and 0 <= token < vocab_size):
            raise RequestError(
                f"{brief(token)} is not a token id: this model's are integers from 0 to {vocab_size - 1:,}.",
                param=param,
            )
    return [int(token) for token in ids]  # One call of `list` would hold the GIL throughout.


def is_list(value: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes | bytearray)


def encode_fim(
    processor: TextProcessor, prefix: object, suffix: object, middle: object, files: Any
) -> list[int]:
    if not (isinstance(prefix, str) and isinstance(suffix, str) and isinstance(middle, str)):
        param = "middle" if isinstance(prefix, str) and isinstance(suffix, str) else "suffix"
        raise RequestError("To fill in the middle, the prompt, suffix and middle must be text.", param=param)
    if not is_list(files) or not all(is_list(each) and [*map(type, each)] == [str, str] for each in files):
        raise RequestError(f"files must be a list of (name, text) pairs, not {brief(files)}.", param="files")
    return processor.encode_fim(prefix, suffix, middle, files)


def encode_prompt(processor: TextProcessor, prompt: object, truncates: bool) -> list[int]:
    if isinstance(prompt, str):
        if truncates and processor.context:
            return processor.encode(processor.shortened(prompt, processor.context, keep_end=True))
        processor.check_length(prompt, "prompt")
        # Refused by the engine as empty, even where the tokenizer would make it a lone BOS.
        return processor.encode(prompt) if prompt else []
    if not is_list(prompt):
        raise RequestError(
            f"A prompt must be text, token ids or a list of either, not {brief(prompt)}.", param="prompt"
        )
    return checked_ids(prompt, processor.vocab_size, "prompt")
