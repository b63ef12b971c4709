"""What is known of a model without loading it."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spurdog.core.bundle import MANIFEST, VISION, WEIGHTS, Bundle
from spurdog.core.files import read_object, read_optional_object
from spurdog.core.layouts import PackedModel
from spurdog.core.outputs import ModelDetails, Task
from spurdog.core.pooling import read_pooling_config
from spurdog.core.spec import ModelSpec
from spurdog.store import checksums
from spurdog.store.manifest import read_whole
from spurdog.text.fim import has_fim_tokens
from spurdog.text.processor import TextProcessor
from spurdog.text.tokenizer.settings import read_settings


def task_of(spec: ModelSpec) -> Task:
    return "rerank" if spec.is_reranker else "embed" if spec.is_encoder else "generate"


def read_details(name: str, folder: Path) -> ModelDetails:
    """Of a bundle or an entry of the cache. It builds no tokenizer, so it is quick."""
    model, settings = read_whole(folder).model, read_settings(folder)
    tokenizer = (folder / "tokenizer.json").read_bytes()

    def has(token: str) -> bool:
        return any(json.dumps(token, ensure_ascii=each).encode() in tokenizer for each in (False, True))

    return replace(
        _of_weights(name, folder, model),
        has_chat_template="default" in settings.templates,
        reasons=settings.reasons,
        infills=not model.spec.is_encoder and has_fim_tokens(has),
    )


def bundle_details(name: str, bundle: Bundle, processor: TextProcessor) -> ModelDetails:
    details = _of_weights(name, bundle.text, bundle.model)
    return _with_text(replace(details, takes_images=bool(bundle.vision)), processor)


def export_details(name: str, files: Sequence[Path], size: int, processor: TextProcessor) -> ModelDetails:
    """An export doesn't record its sizes, so they are 0."""
    modified = max(path.stat().st_mtime for path in files)
    details = ModelDetails(name, "generate", 0, "exported", size, "sharktank", 0, 0, _stamp(files), modified)
    return _with_text(details, processor)


def _with_text(details: ModelDetails, processor: TextProcessor) -> ModelDetails:
    return replace(
        details,
        has_chat_template=processor.has_chat_template,
        reasons=processor.reasons,
        infills=processor.fim is not None,
    )


def _of_weights(name: str, folder: Path, model: PackedModel) -> ModelDetails:
    spec = model.spec
    files = [path.stat() for path in (folder / WEIGHTS, folder / VISION / WEIGHTS) if path.exists()]
    return ModelDetails(
        name=name,
        task=task_of(spec),
        max_context=read_pooling_config(folder, spec).max_tokens if spec.is_encoder else spec.max_context,
        weights=model.weight_format,
        weight_bytes=sum(file.st_size for file in files),
        family=str(read_optional_object(folder / "config.json").get("model_type", "unknown")),
        parameters=sum(math.prod(tensor.shape) for tensor in spec.tensors),
        hidden_size=spec.hidden_size,
        digest=weights_digest(folder),
        modified=files[0].st_mtime,
        takes_images=len(files) > 1,
    )


def weights_digest(folder: Path) -> str:
    return str(checksums.recorded(read_object(folder / MANIFEST)).get(WEIGHTS) or _stamp([folder / WEIGHTS]))


def _stamp(paths: Sequence[Path]) -> str:
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
