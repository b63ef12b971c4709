"""A model's vision tower, which is a bundle of its own in a folder of the model's."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from spurdog.core.bundle import IMAGE_PROCESSOR, VISION, WEIGHTS
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.core.layouts import PackedModel
from spurdog.core.spec import ModelSpec
from spurdog.store import cache
from spurdog.store.manifest import check_weights, read_manifest, weights_size, write_manifest

if TYPE_CHECKING:
    from spurdog.weights.tower import FoundTower

_log = logging.getLogger(__name__)


def import_tower(
    entry: Path, model: PackedModel, finders: "Iterable[Callable[[], FoundTower | None]]"
) -> None:
    """Packs the first that suits the model. Its text files must be in `entry` already."""
    from spurdog.weights.packing import write_weights

    folder = entry / VISION
    for find in () if model.spec.is_encoder else finders:
        try:
            if not (found := find()):
                continue
            tokens = {
                each["content"] for each in read_object(entry / "tokenizer.json").get("added_tokens") or []
            }
            if found.family.placeholder not in tokens:
                raise ModelError(f"The tokenizer lacks {found.family.placeholder}.")
            # Towers are small, and bound by arithmetic, so fewer bits would gain little.
            tower = PackedModel.preset(found.reader.spec, "bf16" if model.weight_format == "bf16" else "int8")
            folder.mkdir()
            cache.require_space(folder, weights_size(tower))
            write_weights(found.reader, tower, folder / WEIGHTS)
            (folder / IMAGE_PROCESSOR).write_text(json.dumps(found.processor | {"tower": found.family.name}))
            write_manifest(folder, tower)
            return
        except ModelError as error:  # The language model is whole without it.
            _log.warning("Leaving out the vision tower, so this model will take only text. %s", error)
            shutil.rmtree(folder, ignore_errors=True)


def read_tower(folder: Path, model: PackedModel) -> PackedModel | None:
    if not (folder / VISION).is_dir():
        return None
    tower, text = read_manifest(folder / VISION).model, model.spec
    check_weights(folder / VISION, tower)
    if not _suits(tower.spec, text):
        raise ModelError(
            f"{folder / VISION} is not this model's vision tower. Copy or compile the bundle again."
        )
    return tower


def _suits(tower: ModelSpec, text: ModelSpec) -> bool:
    """The kernels check no bounds."""
    if not (head := tower.projector) or not set(head.deepstack) <= set(range(len(tower.layers))):
        return False
    sees_whole_crops = all(each.image_blocks and not each.causal for _, each in tower.attentions)
    return (
        sees_whole_crops and head.output_size == text.hidden_size and head.inputs.pad_token < text.vocab_size
    )
