"""Images against transformers, and against their own solo runs."""

import base64
import shutil
import tarfile

import numpy as np
import pytest
from checkpoints import TINY, random_tensors
from ggufs import BYTE_TOKENS, converted, write_gguf
from marks import matrix
from safetensors.numpy import load_file, save_file
from stepping import marked
from vision_models import (
    CASES,
    REFERENCES,
    SMOLVLM,
    TOKENS,
    conversation,
    encoded,
    picture,
    template,
    word_picture,
    write_vision_model,
)

from spurdog import LLM, ConfigError, ModelError, RequestError
from spurdog.runtime.vision import tower
from spurdog.runtime.vision.stages import Stages
from spurdog.store.inventory import verify
from spurdog.store.prepare import export

REFERENCE = np.load(REFERENCES / "vision.npz")
GREEDY = {"temperature": 0, "ignore_eos": True, "top_logprobs": 8, "max_tokens": 3}


def check_against_transformers(folder, case, limit, **options):
    """The prompt's ids, the images' embeddings, and three tokens' logprobs as a share of their spread."""
    expected = REFERENCE[f"{case} tokens"].tolist()
    with LLM(write_vision_model(folder, case), **options) as llm:
        assert llm.tokenize_chat(conversation()) == expected[:-3]
        result = llm.chat(conversation(), **GREEDY, logit_bias=dict.fromkeys(range(256, 300), -100))
        embeddings = np.concatenate(list(llm._engine._images._cache.values()))[::7, : TINY["hidden_size"]]
    wanted = REFERENCE[f"{case} embeddings"]
    assert abs(embeddings - wanted).mean() / abs(wanted).mean() < 10 * limit
    assert limit > 0.001 or result.token_ids == expected[-3:]
    for top, row, token, wanted in zip(
        result.top_logprobs, REFERENCE[case], result.token_ids, expected[-3:], strict=True
    ):
        tokens, logprobs = zip(*top, strict=True)
        assert np.abs(row[list(tokens)] - logprobs).max() / np.ptp(row) < limit
        if token != wanted:
            break


def check_solo_bits(folder, case, monkeypatch, **options):
    """Whatever the tower's chunks, the steps' sizes and the neighbours."""
    chats = [
        conversation(),
        conversation(picture(40, 40, 2)),
        "Hello",
        conversation(picture(seed=3), picture()),
    ]
    with LLM(write_vision_model(folder, case), prefix_caching=False, **options) as llm:
        solo = [llm.chat(each, **GREEDY).top_logprobs for each in chats]
    monkeypatch.setattr(tower, "_PIECE_SECONDS", 0)
    monkeypatch.setattr(tower, "_MIN_CHUNK_ROWS", 100 if options.get("device") else 20)
    with LLM(folder, max_num_batched_tokens=73, **options) as llm:
        for _ in range(2):
            handles = [llm.submit_chat(each, **GREEDY) for each in chats]
            assert [handle.read_all()[0].top_logprobs for handle in handles] == solo


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture
def llm(folder):
    with LLM(folder, speculate="off") as llm:
        yield llm


@pytest.fixture
def pieces(monkeypatch):
    """The stage of each that has run."""
    stages, run = [], Stages.run
    monkeypatch.setattr(Stages, "run", lambda self, *given: (stages.append(given[0]), run(self, *given)))
    return stages


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "qwen3_vl")) for name in CASES]
)
def test_bf16_matches_transformers(tmp_path, case):
    check_against_transformers(tmp_path, case, 0.0005, weights="bf16")


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", matrix(["idefics3", "gemma3", "gemma4"], ["gemma3"]))
def test_int8_is_close(tmp_path, case):
    check_against_transformers(tmp_path, case, 0.06 if case == "gemma4" else 0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", matrix(["gemma3", "gemma4_unified", "qwen3_vl"], ["qwen3_vl"]))
def test_the_portable_gpu_kernels_match_transformers(tmp_path, vulkan, case):
    check_against_transformers(tmp_path, case, 0.001, weights="bf16", device="vulkan")


@pytest.mark.parametrize(
    ("case", "weights"),
    marked([("gemma3", "int8"), ("qwen3_vl", "bf16"), ("qwen3_5", "bf16")], ["gemma3", "qwen3_5"]),
)
def test_requests_keep_their_solo_bits(tmp_path, monkeypatch, case, weights):
    check_solo_bits(tmp_path, case, monkeypatch, weights=weights)


@pytest.mark.exhaustive
def test_smolvlm_reads_a_word_and_follows_transformers():
    messages, expected = (
        [{"role": "user", "content": "What word is written here?"}],
        REFERENCE["real tokens"].tolist(),
    )
    with LLM(SMOLVLM) as llm:
        assert llm.tokenize_chat(messages, images=[word_picture()]) == expected[:-10]
        result = llm.chat(
            messages, images=[word_picture()], **GREEDY | {"max_tokens": 10, "top_logprobs": 20}
        )
    assert "SHARK" in result.text.upper() and result.token_ids[:5] == expected[-10:-5]
    for top, tokens, logprobs in zip(
        result.top_logprobs[:5], REFERENCE["real top"], REFERENCE["real logprobs"], strict=False
    ):
        errors = abs(np.array([dict(top)[token] for token in tokens[:3]]) - logprobs[:3])
        assert (np.exp(logprobs[:3]) * errors).sum() < 0.1


def test_a_second_question_skips_the_tower_and_another_image_shares_no_page(llm, pieces):
    def ask(question, image, **options):
        before, result = len(pieces), llm.chat(question, images=[image], **GREEDY, **options)
        return len(pieces) > before, result.usage.cached_tokens

    assert ask("What is it?", picture()) == (True, 0)
    assert ask("Who drew it?", picture()) == (False, 144)
    assert ask("What is it?", picture(seed=1)) == (True, 16)
    assert ask("What is it?", picture(), cache_salt="other") == (True, 0)
    moved = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is it?"}]
    assert ask(moved, picture()) == (False, 0)


def test_choices_and_beams_run_the_tower_once(folder, pieces):
    with LLM(folder, prefix_caching=False) as llm:
        llm.chat(conversation(), max_tokens=2)
        once = len(pieces)
        llm.chat(conversation(), max_tokens=2, n=5)
        llm.chat(conversation(), max_tokens=4, num_beams=3)
    assert len(pieces) == 3 * once


def test_a_stream_flows_beside_the_tower_and_a_drop_stops_it(llm, gate, pieces, monkeypatch):
    monkeypatch.setattr("spurdog.engine.loop._PIECE_SECONDS", 0)
    stream, image = llm.submit("Hello", max_tokens=400, ignore_eos=True), llm.submit_chat(conversation())
    counts = [0]
    while counts[-1] < 4:
        gate.allow(1)
        gate.wait_until_held()
        counts.append(len(pieces))
    assert np.diff(counts).max() == 1 and llm.stats().waiting == 1
    image.drop()
    gate.drain(llm)
    assert len(pieces) <= counts[-1] + 1 and len(stream.read_all()[0].generated_ids) == 400


def test_a_path_bytes_a_pil_image_and_a_data_uri_give_the_same(llm, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(data := encoded(picture()))
    forms = [path, str(path), data, picture(), f"data:image/png;base64,{base64.b64encode(data).decode()}"]
    first, *rest = [llm.chat("What is it?", images=[each], **GREEDY).top_logprobs for each in forms]
    assert rest == [first] * len(rest)
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\] must be a data URI.*pathlib.Path"):
        llm.chat(conversation(str(path)))


def test_a_users_text_is_never_an_images_token(llm):
    ids = llm.tokenize_chat("<image><fake_token_around_image>", images=[picture()])
    assert bytes(each for each in ids if each < 256).count(b"<image><fake_token_around_image>") == 1
    with pytest.raises(RequestError, match="has 1 images, but its prompt has <image> 2 times"):
        llm.chat("<image>", images=[picture()], allow_control_tokens=True)


def test_a_template_that_takes_only_text_gets_its_images_inline(llm, folder, tmp_path):
    (path := tmp_path / "t.jinja").write_text(template("").replace("m.content is string", "true"))
    with LLM(folder, chat_template=path) as other:
        for messages in (conversation(), "Hello"):
            assert other.tokenize_chat(messages) == llm.tokenize_chat(messages)


def test_limits_and_settings(folder, tiny_model):
    with LLM(
        folder, max_images=1, max_context=100, mm_processor_kwargs={"size": {"longest_edge": 128}}
    ) as llm:
        with pytest.raises(RequestError, match="over 1 images"):
            llm.chat(conversation(b"never", b"read"))
        with pytest.raises(RequestError, match="take 208 tokens, but this model's context is 100"):
            llm.chat("Hi", images=[encoded(picture())[:100]])
        low = [{"type": "image_url", "image_url": {"url": picture(), "detail": "low"}}]
        assert llm.tokenize_chat([{"role": "user", "content": low}]).count(259) == 16
        with pytest.raises(RequestError, match="prompt_logprobs"):
            llm.chat([{"role": "user", "content": low}], prompt_logprobs=0)
    with pytest.raises(ConfigError, match=r"'max_pixels', which is not a setting.*size, do_image_splitting"):
        LLM(folder, mm_processor_kwargs={"max_pixels": 9})
    with pytest.raises(ConfigError, match="for a model that takes images"):
        LLM(tiny_model, mm_processor_kwargs={"max_pixels": 9})
    with LLM(folder, max_images=0) as llm, pytest.raises(RequestError, match="takes only text"):
        assert not llm.info.takes_images
        llm.chat(conversation())


def test_an_image_that_must_fit_a_step_says_so(tmp_path):
    with (
        LLM(write_vision_model(tmp_path, "gemma3"), max_num_batched_tokens=35) as llm,
        pytest.raises(RequestError, match="36 tokens in one step"),
    ):
        llm.chat(conversation())


def test_a_bundle_carries_its_tower(llm, folder, tmp_path, monkeypatch):
    export(folder, out := tmp_path / "bundle")
    monkeypatch.setattr("spurdog.store.programs.compile_program", None)
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "empty"))
    with LLM(out) as bundled:
        assert (
            bundled.chat(conversation(), **GREEDY).top_logprobs
            == llm.chat(conversation(), **GREEDY).top_logprobs
        )
    assert verify(out)
    (out / "vision" / "weights.irpa").write_bytes(b"cut")
    with pytest.raises(ModelError, match=r"vision/weights.irpa has 3 bytes"):
        LLM(out)


def test_a_damaged_tower_leaves_a_text_model_and_a_warning(folder, tmp_path, caplog):
    tensors = load_file(path := shutil.copytree(folder, tmp_path / "m") / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "1.mlp.fc2" not in name}, path)
    with LLM(path.parent) as llm:
        assert not llm.info.takes_images
    assert "lacks the tensor vision_model.encoder.layers.1.mlp.fc2.weight" in caplog.text


@pytest.mark.exhaustive
def test_a_gguf_finds_its_mmproj_among_others(tmp_path):
    tokens = {
        "tokenizer.ggml.tokens": [*BYTE_TOKENS, *TOKENS],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * (3 + len(TOKENS)),
        "tokenizer.chat_template": template("<image>"),
    }
    folder = write_vision_model(tmp_path / "checkpoint", "idefics3", periodic=True)
    text = {
        name.replace("text_model.", ""): each
        for name, each in load_file(folder / "model.safetensors").items()
    }
    text = {name: text[name] for name in random_tensors(TINY)}
    path = write_gguf(tmp_path / "smol-Q8_0.gguf", TINY, converted(text, TINY, "llama"), fields=tokens)
    with LLM(path) as llm:
        assert not llm.info.takes_images
    with tarfile.open(REFERENCES / "mmproj.tar.xz") as archive:
        for name, file in (("idefics3", "mmproj-smol-f32.gguf"), ("gemma3", "mmproj-gemma-f16.gguf")):
            (tmp_path / file).write_bytes(archive.extractfile(f"{name}.gguf").read())
    with LLM(path) as llm, LLM(folder) as whole:
        ours, theirs = (each.chat(conversation(), **GREEDY).top_logprobs[0] for each in (llm, whole))
    np.testing.assert_allclose(ours[:2], theirs[:2], atol=0.1)
