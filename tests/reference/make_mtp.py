"""Writes mtp.npz: the logits of transformers' layers for multi-token prediction, after texts of some lengths.

pip install torch transformers ml_dtypes && python tests/reference/make_mtp.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from mtp_layers import write_with_mtp  # noqa: E402

tokens, found = (
    torch.tensor(np.load(HERE / "logits.npz")["tokens"]).long()[None],
    {"lengths": [1, 16, 17, 60]},
)
for name in ("glm4_moe", "deepseek_v3"):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(write_with_mtp(Path(folder), name), dtype=torch.float32)
        # It looks for the layer at the real models' depths.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
        layer, rows = MtpModel.from_pretrained(model), []
        for count in found["lengths"]:
            hidden, positions = (
                model.model(tokens[:, :count]).last_hidden_state,
                torch.arange(1, count + 1)[None],
            )
            rows.append(
                layer(tokens[:, 1 : count + 1], hidden, torch.ones(1, count), positions, None)[1][0, 0]
            )
        found[name] = torch.stack(rows).numpy().astype(np.float16)
np.savez_compressed(HERE / "mtp.npz", **found)
