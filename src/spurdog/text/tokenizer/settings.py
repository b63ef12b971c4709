"""Reads special tokens, chat templates, EOS ids and sampling defaults from a checkpoint's config files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from spurdog.core.errors import ModelError
from spurdog.text.parsing.reasoning import reasoning_tags_in
from spurdog.text.parsing.tool_calls import harmony
from spurdog.text.tokenizer.generation import older_sampling_defaults, sampling_defaults

_Templates = dict[str, tuple[str, Path]]
_TEMPLATE_NAMES = ("default", "tool_use")


@dataclass(frozen=True, slots=True)
class TextSettings:
    special_tokens: dict[str, str]
    """By the name that a template uses, such as `bos_token`."""
    extra_special_tokens: list[str]
    templates: dict[str, tuple[str, Path]]
    """The "default" chat template and any for "tool_use": its source, and the file that holds it."""
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]

    @property
    def reasons(self) -> bool:
        source = self.templates["default"][0] if "default" in self.templates else ""
        return bool(reasoning_tags_in(source) or harmony.detect(source))


def read_settings(
    folder: Path, tokenizer_config: Path | None = None, chat_template: Path | None = None
) -> TextSettings:
    tokenizer_path = tokenizer_config or folder / "tokenizer_config.json"
    generation_path, config_path = folder / "generation_config.json", folder / "config.json"
    tokenizer, generation = _read_json(tokenizer_path), _read_json(generation_path)
    older, config = _read_json(folder / "special_tokens_map.json"), _read_json(config_path)
    if "added_tokens_decoder" in tokenizer:
        # transformers then leaves the older file unread. Only its EOS is kept, so that replies still end.
        named = {**tokenizer, "eos_token": tokenizer.get("eos_token") or older.get("eos_token")}
    else:
        named = {**tokenizer, **older}
    lists = [named.get(f"{name}_special_tokens") for name in ("extra", "additional")]
    if isinstance(lists[0], dict):  # Special tokens with names of their own, such as image_token.
        named |= lists[0]
    extra = next((each for each in lists if each and isinstance(each, list)), [])
    text_config = config.get("text_config")
    if isinstance(text_config, dict) and config.get("eos_token_id") is None:
        config |= {"eos_token_id": text_config.get("eos_token_id")}
    return TextSettings(
        special_tokens={
            key: text for key, value in named.items() if key.endswith("_token") and (text := _content(value))
        },
        extra_special_tokens=[text for value in extra if (text := _content(value))],
        templates=_given_template(chat_template)
        if chat_template
        else _templates(folder, tokenizer, tokenizer_path),
        eos_ids=frozenset([*_eos_ids(generation, generation_path), *_eos_ids(config, config_path)]),
        sampling_defaults=sampling_defaults(generation, generation_path)
        if generation_path.exists()
        else older_sampling_defaults(config, config_path),
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}. Fetch the model again.") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Fetch it again.") from None


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Fetch it again.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} should hold a JSON object. Fetch it again.")
    return value


def _content(token: object) -> str | None:
    """A special token is written either as its text or as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _given_template(path: Path) -> _Templates:
    if _is_blank(source := read_text(path)):
        raise ModelError(
            f"The chat template in {path} is empty. Give a Jinja template, or leave out chat_template "
            "(--chat-template) to use the model's own."
        )
    return {"default": (source, path)}


def _templates(folder: Path, config: dict[str, Any], config_path: Path) -> _Templates:
    """As in transformers, files of their own win over the tokenizer's config."""
    files = [("default", folder / "chat_template.jinja")]
    files += [(name, folder / "additional_chat_templates" / f"{name}.jinja") for name in _TEMPLATE_NAMES]
    found = {name: (read_text(path), path) for name, path in files if path.is_file()}
    if "default" not in found:
        processor_path = folder / "chat_template.json"  # Where multimodal checkpoints used to keep it.
        inline = _inline_templates(config, config_path)
        found = (inline or _inline_templates(_read_json(processor_path), processor_path)) | found
    return {name: template for name, template in found.items() if not _is_blank(template[0])}


def _is_blank(source: str) -> bool:
    """Whether a template has only comments and whitespace."""
    first, *rest = source.split("{#")
    return not (first + "".join(part.partition("#}")[2] for part in rest)).strip()


def _inline_templates(config: dict[str, Any], config_path: Path) -> _Templates:
    named = config.get("chat_template")
    if isinstance(named, list) and all(isinstance(entry, dict) for entry in named):
        named = {str(entry.get("name")): entry.get("template") for entry in named}
    elif not isinstance(named, dict):
        named = {"default": named}
    sources = {name: named[name] for name in _TEMPLATE_NAMES if named.get(name) is not None}
    if not all(isinstance(source, str) for source in sources.values()):
        raise ModelError(f"chat_template in {config_path} should be text or a list of named templates.")
    return {name: (source, config_path) for name, source in sources.items() if source}


def _eos_ids(config: dict[str, Any], path: Path) -> Iterator[int]:
    value = config.get("eos_token_id")
    for token in value if isinstance(value, list) else [value]:
        if type(token) is int:
            yield token
        elif token is not None:
            raise ModelError(f"eos_token_id in {path} should be an id or a list of ids, not {brief(value)}.")
