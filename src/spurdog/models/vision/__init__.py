"""One file for each family of vision towers."""

from spurdog.models.vision import gemma3, gemma4, gemma4_unified, idefics3, qwen3_vl
from spurdog.models.vision.tower import Tower

TOWERS = (idefics3.TOWER, gemma3.TOWER, gemma4.TOWER, gemma4_unified.TOWER, qwen3_vl.TOWER)


def tower_of(model_type: object) -> Tower | None:
    return next((each for each in TOWERS if model_type in each.model_types), None)
