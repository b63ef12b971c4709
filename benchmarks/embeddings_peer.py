"""A peer for embeddings.py, for a model with mean pooling. Run it in a venv of its own.

The engines are sentence-transformers, onnxruntime, openvino, and openvino-int8, which compresses the weights
with nncf. All but the first take an ONNX file.
"""

import json
import sys
import time
from contextlib import redirect_stdout

import numpy as np

BATCH, MAX_TOKENS = 8, 256


def load(engine, path, threads):
    """Gives a function from a batch's inputs to its hidden states."""
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda inputs: session.run(None, inputs)[0]
    import openvino

    model = openvino.Core().read_model(path)
    if engine == "openvino-int8":
        import nncf

        model = nncf.compress_weights(model)
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return lambda inputs: compiled(inputs)[0]


def embedder(engine, path, tokenizer_name, threads):
    if engine == "sentence-transformers":
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(threads)
        model = SentenceTransformer(path, device="cpu")
        return lambda texts: model.encode(texts, show_progress_bar=False)
    from tokenizers import Tokenizer

    run, tokenizer = load(engine, path, threads), Tokenizer.from_pretrained(tokenizer_name)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    def embed(texts):
        # Small batches of similar lengths waste the least on padding.
        order, rows = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            encoded = tokenizer.encode_batch([texts[n] for n in order[start : start + BATCH]])
            ids, mask = (
                np.array([getattr(each, name) for each in encoded]) for name in ("ids", "attention_mask")
            )
            states = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            rows += list(np.einsum("btd,bt->bd", states, mask.astype(np.float32)))
        return np.array(rows)[np.argsort(order)]

    return embed


def main(engine, path, tokenizer_name, threads):
    with redirect_stdout(sys.stderr):
        embed = embedder(engine, path, tokenizer_name, int(threads))
    for line in sys.stdin:
        calls, start = json.loads(line), time.perf_counter()
        rows = [embed(texts) for texts in calls]
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, np.vstack(rows).tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
