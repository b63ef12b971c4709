"""One file for each family of vision towers."""

from spurdog.models.vision import gemma3, gemma4, gemma4_unified, idefics3, qwen3_vl

TOWERS = (idefics3.TOWER, gemma3.TOWER, gemma4.TOWER, gemma4_unified.TOWER, qwen3_vl.TOWER)
