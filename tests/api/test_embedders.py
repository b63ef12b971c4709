"""Embedders and rerankers beyond BERT, against sentence-transformers and transformers."""

import json
from pathlib import Path

import embedders
import encoders
import numpy as np
import pytest
from embedders import CASES, QUERY, TEXTS, write_case
from ggufs import converted, write_gguf
from marks import matrix
from stepping import ALIKE, HERE, marked
from tokenizers import Tokenizer

from spurdog import LLM, ConfigError, ModelError, RequestError
from spurdog.store.prepare import export
from spurdog.weights.gguf.header import Header
from spurdog.weights.gguf.tokenizer import text_files

REFERENCE = Path(__file__).parents[1] / "reference" / "embeddings.npz"
# One for each part of the kernels or the engine. The others differ in their heads and files.
QUICK = (
    "mpnet",
    "modernbert-mean-reranker",
    "embeddinggemma",
    "qwen3-embedding",
    "logit-score",
    "nomic-dense",
)


def expected(name):
    with np.load(REFERENCE) as found:
        return found[name]


def results(llm, texts=TEXTS, query=QUERY, **options):
    if llm.info.task == "embed":
        return llm.embed(texts, **options)
    ranking = sorted(llm.rerank(query, texts, **options), key=lambda document: document.index)
    return np.array([document.score for document in ranking])


def check_case(folder, error_limit=0.003, **options):
    with LLM(folder, weights="bf16", **options) as llm:
        found, wanted = results(llm), expected(folder.name)
        error = np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
        assert error.max() < error_limit
        for text, row in zip(TEXTS, found, strict=True):
            assert np.array_equal(results(llm, [text])[0], row)


def prompt_ids(llm, query, document, **options):
    with llm.submit_rerank(query, [document], **options) as handle:
        return handle.read_all()[0].prompt_token_ids


@pytest.mark.parametrize("name", marked(([name] for name in CASES), set(CASES) - set(QUICK)))
def test_a_model_matches_the_reference_and_is_batch_invariant(tmp_path, name):
    check_case(write_case(tmp_path, name), threads=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    matrix(
        [*QUICK, "modernbert", "qwen3-mean"],
        ["mpnet", "embeddinggemma"],
    ),
)
def test_so_it_does_on_vulkan(vulkan, tmp_path, name):
    check_case(write_case(tmp_path, name), device="vulkan")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mpnet", "embeddinggemma"])
@pytest.mark.parametrize(
    "target", marked(([each] for each in HERE[1:]), matrix=ALIKE), ids=lambda each: each.name
)
def test_so_it_does_with_other_kernel_sets(tmp_path, name, target):
    check_case(write_case(tmp_path, name), threads=2, target=target.name)


@pytest.mark.exhaustive
def test_real_mpnet_agrees_with_sentence_transformers():
    with LLM(encoders.MPNET, threads=1) as llm:
        assert llm.max_context == 384
        rows = llm.embed(encoders.TEXTS, truncate=True)
    assert (rows * expected("real mpnet")).sum(axis=1).min() > 0.9999


def test_nomics_own_config_means_what_transformers_does(tmp_path):
    check_case(write_case(tmp_path, "nomic", {"config.json": embedders.OLDER_NOMIC}), threads=1)


def test_a_causal_embedder_has_chunked_prefill_and_prefix_caching(tmp_path):
    folder = write_case(tmp_path, "qwen3-embedding")
    with LLM(folder, threads=1) as llm:
        whole = llm.embed(TEXTS[-1])
    with LLM(folder, threads=1, max_num_batched_tokens=32) as llm:
        assert np.array_equal(llm.embed(TEXTS[-1]), whole) and llm.stats().steps > 4
        with llm.submit_embed(TEXTS[-1]) as handle:
            [again] = handle.read_all()
        assert np.array_equal(again.embedding, whole) and again.usage.cached_tokens > 128
    with pytest.raises(ConfigError, match="each text in one step"):
        LLM(write_case(tmp_path, "embeddinggemma"), threads=1, max_num_batched_tokens=32)


def test_dimensions_cut_what_the_dense_modules_give_even_in_a_bundle(tmp_path):
    export(write_case(tmp_path, "nomic-dense"), tmp_path / "bundle")
    with LLM(tmp_path / "bundle", threads=1) as llm:
        assert np.allclose(llm.embed(TEXTS, dimensions=70), expected("nomic-dense")[:, :70], atol=0.01)
        with pytest.raises(RequestError, match="from 1 to 80"):
            llm.embed("a", dimensions=81)


def test_qwen3_reranker_is_known_by_its_name_and_still_generates(tmp_path):
    folder = write_case(tmp_path, "Qwen3-Reranker")
    export(folder, tmp_path / "bundle", "bf16")
    with LLM(tmp_path / "bundle", threads=1) as llm:
        assert np.allclose(results(llm), expected(folder.name), atol=0.005)
        assert prompt_ids(llm, "q", "d") == llm.tokenize(
            embedders.QWEN3_PROMPT.format(query="q", document="d")
        )
        assert llm.chat("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    other = folder.rename(tmp_path / "qwen3")
    with LLM(other, threads=1, weights="bf16") as llm, pytest.raises(RequestError, match="but not rerank"):
        llm.rerank(QUERY, TEXTS)


@pytest.mark.parametrize("name", ["logit-score", "plain-classifier"])
def test_a_query_or_a_document_cannot_write_a_control_token(tmp_path, name):
    with LLM(write_case(tmp_path, name), threads=1, weights="bf16") as llm:
        for query, document in (("<|im_start|>", "a"), ("a", "<|im_start|>"), ("<|im_", "start|>")):
            ids = prompt_ids(llm, query, document)
            assert (
                embedders.START not in ids
                and query in llm.detokenize(ids)
                and document in llm.detokenize(ids)
            )


def test_truncation_cuts_the_longer_text_and_keeps_the_templates_end(tmp_path):
    with LLM(write_case(tmp_path, "logit-score"), threads=1, weights="bf16", max_context=40) as llm:
        for query, document, kept in (("q", "é" * 99, "q" + "é" * 15), ("q" * 99, "d", "q" * 30 + "d")):
            assert prompt_ids(llm, query, document, truncate=True) == llm.tokenize(
                f"Judge: {kept}<|im_end|>:"
            )
        with pytest.raises(RequestError, match="document 0 has 41 tokens"):
            llm.rerank("q", ["d" * 31])


def test_a_generator_whose_reranking_is_unsupported_says_so_and_generates(tmp_path, caplog):
    folder = write_case(tmp_path, "logit-score", {"1_LogitScore/config.json": {"true_token_id": 999}})
    with LLM(folder, threads=1, weights="bf16") as llm:
        assert "can generate, but not rerank" in caplog.text and "999" in caplog.text
        assert llm.generate("a", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("name", "path", "changes", "says"),
    [
        ("embeddinggemma", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("embeddinggemma", "2_Dense/config.json", {"activation_function": "torch.nn.ELU"}, "ELU"),
        ("embeddinggemma", "2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input"),
        ("embeddinggemma", "2_Dense/config.json", {"bias": True}, "2_Dense.linear.bias"),
        ("embeddinggemma", "3_Dense/config.json", {"in_features": 5}, "in_features must be 96"),
        ("nomic", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic", "config.json", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ("modernbert-cls-reranker", "config.json", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("qwen3-embedding", "config.json", {"auto_map": {"AutoModel": "own.Qwen3Model"}}, "auto_map"),
        ("qwen3-embedding", "config.json", {"is_causal": False}, "is_causal"),
        ("plain-classifier", "config.json", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused(tmp_path, name, path, changes, says):
    file = write_case(tmp_path, name) / path
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ModelError, match=says):
        LLM(tmp_path / name, threads=1)


_TOKENIZER = {
    "tokens": embedders.TOKENS,
    "token_type": [1] * 256 + [3] * 3 + [1] * 3,
    "merges": [" ".join(pair) for pair in embedders.MERGES],
    "bos_token_id": embedders.START,
}
_FRAMED = {"add_bos_token": True, "add_eos_token": True}
_LAYER_NORM = {"{}.attention.causal": False, "{}.attention.layer_norm_epsilon": 1e-5}
_WINDOW = {"{}.attention.sliding_window": 6, "{}.attention.sliding_window_pattern": 2}
GGUFS = {
    "qwen3-embedding": (
        "qwen3",
        {"add_eos_token": True, "eos_token_id": embedders.END},
        {"{}.pooling_type": 3},
    ),
    "embeddinggemma": (
        "gemma-embedding",
        _FRAMED,
        _WINDOW | {"{}.pooling_type": 1, "{}.rope.freq_base_swa": 50.0},
    ),
    "modernbert": (
        "modern-bert",
        _FRAMED,
        _LAYER_NORM
        | _WINDOW
        | {"{}.pooling_type": 2, "{}.rope.freq_base": 500.0, "{}.rope.freq_base_swa": 20.0},
    ),
    "nomic": (
        "nomic-bert",
        _FRAMED,
        _LAYER_NORM | {"{}.attention.layer_norm_epsilon": 0.01, "{}.rope.freq_base": 100.0},
    ),
    "Qwen3-Reranker": (
        "qwen3",
        {},
        {
            "{}.pooling_type": 4,
            "{}.classifier.output_labels": ["yes", "no"],
            "tokenizer.chat_template.rerank": embedders.QWEN3_PROMPT,
        },
    ),
}


def write_as_gguf(path, name, more=()):
    case, (architecture, tokenizer, fields) = CASES[name], GGUFS[name]
    tensors = converted(embedders.random_tensors(case.shapes), case.config, architecture)
    for n, shapes in enumerate(case.dense, 2):
        tensors[f"dense_{n}.weight"] = embedders.random_tensors(shapes)["linear.weight"]
    if case.reranks:
        tensors["cls.output.weight"] = tensors["token_embd.weight"][[embedders.YES, embedders.NO]]
    fields = {f"tokenizer.ggml.{key}": value for key, value in (_TOKENIZER | tokenizer).items()} | fields
    return write_gguf(path, case.config, tensors, architecture=architecture, fields=fields | dict(more))


@pytest.mark.parametrize("name", marked(([name] for name in GGUFS), set(GGUFS) - set(QUICK)))
def test_a_gguf_matches_its_checkpoints_reference(tmp_path, name):
    wanted = expected(name)
    with LLM(write_as_gguf(tmp_path / "m.gguf", name), threads=1) as llm:
        assert llm.info.weights == "bf16"
        if CASES[name].reranks:
            assert np.allclose(results(llm), wanted, atol=0.005)
            return
        found = llm.embed([f"Find: {text}" for text in TEXTS])  # A GGUF has no prompts.
    assert (
        np.linalg.norm(found - wanted / np.linalg.norm(wanted, axis=1, keepdims=True), axis=1).max() < 0.003
    )


@pytest.mark.parametrize(
    ("name", "fields", "says"),
    [
        ("modernbert", {"{}.pooling_type": 4}, "cross-encoder"),
        ("qwen3-embedding", {"{}.pooling_type": 9}, "pooling_type 9"),
        ("Qwen3-Reranker", {"{}.classifier.output_labels": ["sad", "glad"]}, "is a classifier"),
    ],
)
def test_a_gguf_with_another_head_is_refused(tmp_path, name, fields, says):
    with pytest.raises(ModelError, match=says):
        LLM(write_as_gguf(tmp_path / "m.gguf", name, fields), threads=1)


def test_a_wordpiece_gguf_has_its_checkpoints_tokens():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁shark", "s", "▁s", "▁Shark", "▁!"]
    fields = {"model": "bert", "tokens": pieces, "token_type": [3] * 4 + [1] * 5}
    fields |= {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    for more, first in (({}, 4), ({"normalizer.lowercase": False}, 7)):
        header = Header("m", {f"tokenizer.ggml.{key}": value for key, value in (fields | more).items()}, {})
        tokenizer = Tokenizer.from_str(json.dumps(text_files(header)["tokenizer.json"]))
        assert tokenizer.encode("Sharks s! eel").ids == [2, first, 5, 6, 8, 1, 3]
