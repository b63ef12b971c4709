"""Writes reference.json: transformers' ids for the chats in toys.py. It needs transformers."""

import json
import tempfile
from pathlib import Path

import toys
from transformers import AutoTokenizer, PreTrainedTokenizerFast

with tempfile.TemporaryDirectory() as scratch:
    tokenizers = {
        kind: PreTrainedTokenizerFast.from_pretrained(toys.write(Path(scratch, kind), kind))
        for kind in ("llama2", "mistral")
    }
tokenizers["smollm2"] = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
ids = {
    kind: tokenizer.apply_chat_template(toys.CHATS, add_generation_prompt=True, return_dict=False)
    for kind, tokenizer in tokenizers.items()
}
Path(__file__).with_name("reference.json").write_text(json.dumps(ids, separators=(",", ":")) + "\n")
