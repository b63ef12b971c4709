"""After an update, a model must be what a fresh load of the new weights is."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from adapters import write_adapter
from checkpoints import TINY, VARIANTS, random_tensors, write_checkpoint
from encoders import write_encoder
from gguf import GGMLQuantizationType as Kind
from ggufs import BLOCKY, write_gguf
from marks import MATRIX
from modern_families import write_periodic
from mtp_layers import write_with_mtp
from safetensors.numpy import load_file, save_file
from server.harness import wait_until
from vision_models import conversation, write_vision_model

from spurdog import LLM, ClosedError, GenerationStatus, ModelError
from spurdog.store.prepare import export

PROMPT = "A prompt that fills more than two pages."
SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True, "top_logprobs": 2}
Q, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"


def trained(tensors):
    rng = np.random.default_rng(1)
    return {
        name: (each * rng.uniform(0.5, 1.5, each.shape)).astype(each.dtype) for name, each in tensors.items()
    }


OLD = random_tensors(TINY)
NEW = trained(OLD)


def bits(result):
    return result.token_ids, result.logprobs, result.top_logprobs, result.system_fingerprint


def run(llm):
    return bits(llm.generate(PROMPT, **SEEDED))


def fresh(folder, ask=run, **options):
    with LLM(folder, threads=1, **options) as llm:
        return ask(llm)


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("new"), tensors=NEW, shards=2)


@pytest.fixture(scope="module")
def new_bits(new_model):
    return fresh(new_model)


class Foreign:
    """Another library's tensor. numpy can't export bfloat16, so this labels 16-bit integers as that."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        if self._array.dtype != ml_dtypes.bfloat16:
            return self._array.__dlpack__(**options)
        capsule = self._array.view(np.uint16).__dlpack__()
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        assert ctypes.string_at(address + 20, 4) == bytes([1, 16, 1, 0])  # Unsigned, 16 bits, one lane.
        ctypes.memset(address + 20, 4, 1)
        return capsule


@pytest.mark.parametrize("source", ["folder", "bundle", "numpy", "bf16 by DLPack", "strided f32 by DLPack"])
def test_an_update_gives_a_fresh_loads_bits_and_leaves_nothing_in_the_cache(
    llm, new_model, new_bits, source, tmp_path, monkeypatch, capfd
):
    weights = {
        "folder": lambda: new_model,
        "bundle": lambda: str(export(new_model, tmp_path / "bundle").text),
        "numpy": lambda: NEW,
        "bf16 by DLPack": lambda: ((name, Foreign(each)) for name, each in NEW.items()),
        "strided f32 by DLPack": lambda: {
            name: Foreign(each.astype("f4", "F")) for name, each in NEW.items()
        },
    }[source]()
    before, alias = run(llm), llm.named("alias")
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path / "cache"))
    capfd.readouterr()
    llm.update_weights(weights)
    result = alias.generate(PROMPT, **SEEDED)
    assert bits(result) == new_bits and result.usage.cached_tokens == 0 and before[1] != new_bits[1]
    assert alias.details.digest == alias.fingerprint.weights and alias.fingerprint.id == new_bits[-1]
    assert not (tmp_path / "cache").exists() and not capfd.readouterr().err
    llm.update_weights(OLD)
    assert run(llm) == before


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("odd", {"weights": "bf16"}),
        ("tied", {}),
        pytest.param("biased", {"weights": "int4"}, marks=MATRIX),
        pytest.param("odd", {"device": "vulkan"}, marks=pytest.mark.exhaustive),
    ],
)
def test_other_formats_and_devices_update_too(tmp_path, request, variant, options):
    options = (
        options if "device" in options and request.getfixturevalue("vulkan") else options | {"threads": 1}
    )
    config = VARIANTS[variant]
    tensors = trained(random_tensors(config))
    with LLM(write_checkpoint(tmp_path / "new", config, tensors=tensors), **options) as llm:
        expected = run(llm)
    with LLM(write_checkpoint(tmp_path / "old", config), **options) as llm:
        # A state dict names a tied head too.
        llm.update_weights({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors)
        assert run(llm) == expected
        if variant == "tied":
            with pytest.raises(ModelError, match="ties the two"):
                llm.update_weights({"lm_head.weight": -tensors["model.embed_tokens.weight"]} | tensors)


def chat_about_images(llm):
    return bits(llm.chat(conversation(), **SEEDED))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("write", "ask", "options"),
    [
        (lambda folder: write_with_mtp(folder, "glm4_moe"), run, {"weights": "bf16"}),
        pytest.param(lambda folder: write_periodic(folder, "qwen3_next"), run, {}, marks=MATRIX),
        (lambda folder: write_vision_model(folder, "idefics3"), chat_about_images, {"weights": "bf16"}),
        (write_encoder, lambda llm: (llm.embed(PROMPT).tolist(), llm.fingerprint), {}),
    ],
    ids=["experts and mtp", "hybrid", "vision", "encoder"],
)
def test_every_kind_of_model_updates_from_a_folder_and_from_arrays(tmp_path, write, ask, options):
    old, new = write(tmp_path / "old"), write(tmp_path / "new")
    tensors = trained(load_file(new / "model.safetensors"))
    save_file(tensors, new / "model.safetensors")
    with LLM(old, threads=1, **options) as llm:
        before = ask(llm)
        llm.update_weights(tensors)
        assert ask(llm) == fresh(new, ask, **options) != before
        llm.update_weights(old)
        assert ask(llm) == before


def test_tensors_that_are_left_out_keep_their_values(llm, tmp_path):
    layer = {name: each for name, each in NEW.items() if ".layers.1." in name}
    llm.update_weights(layer)
    llm.update_weights([(NORM, NEW[NORM])])
    assert run(llm) == fresh(write_checkpoint(tmp_path, tensors=OLD | layer | {NORM: NEW[NORM]}))


def test_an_adapter_applies_to_the_new_weights_and_has_its_own_fingerprint(tiny_model, new_model, tmp_path):
    loras = {"a": write_adapter(tmp_path, tiny_model)}
    with LLM(tiny_model, threads=1, loras=loras) as llm:
        run(adapted := llm.with_lora("a"))
        llm.update_weights(new_model)
        assert run(adapted) == fresh(new_model, lambda llm: run(llm.with_lora("a")), loras=loras)
        assert run(adapted)[-1] == adapted.fingerprint.id != llm.fingerprint.id


def test_no_page_of_the_old_weights_comes_back_from_the_disk(tiny_model, new_model, new_bits, tmp_path):
    fresh(tiny_model, kv_cache_dir=tmp_path)
    with LLM(tiny_model, threads=1, kv_cache_dir=tmp_path) as llm:
        llm.update_weights(new_model)
        assert run(llm) == new_bits
    assert (
        fresh(
            new_model, lambda llm: llm.generate(PROMPT, **SEEDED).usage.cached_tokens, kv_cache_dir=tmp_path
        )
        == 32
    )


def test_scores_are_those_of_the_new_weights(llm, new_model):
    def score(llm):
        return llm.generate(PROMPT, max_tokens=0, prompt_logprobs=1).prompt_logprobs

    score(llm)
    llm.update_weights(NEW)
    assert score(llm) == fresh(new_model, score)


def test_a_bad_update_says_why_and_leaves_the_old_weights_serving(llm, tiny_model, new_model, tmp_path):
    cut = write_checkpoint(tmp_path / "cut", tensors=NEW)
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    damaged = export(new_model, tmp_path / "damaged").weights
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"abcd")
    lacking = {name: each for name, each in NEW.items() if name != NORM}
    before = run(llm)
    for weights, says in [
        (NEW | {"lm_head.weight": NEW["lm_head.weight"] * np.nan}, "lm_head.weight holds NaN"),
        (NEW | {Q: NEW[Q][1:]}, r"q_proj.weight is \[143, 72\], but this model's is \[144, 72\]"),
        (NEW | {Q: NEW[Q].astype(np.int8)}, "is int8"),
        (NEW | {NORM: NEW[NORM].tolist()}, "is a list"),
        ({"model.norm.wieght": NEW[NORM]}, "no tensor named 'model.norm.wieght'.*'norm.weight'"),
        ({Q: NEW[Q]}, "q_proj.weight is packed together with .*k_proj"),
        ([(NORM, NEW[NORM])] * 2, "given twice"),
        (NEW.values(), "a name and an array"),
        ({}, "none of this model's weights"),
        (None, "a folder or named arrays"),
        (tmp_path / "absent", "no folder"),
        (tmp_path, "no config.json"),
        (cut, "truncated"),
        (damaged.parent, "fails its checksum"),
        (export(new_model, tmp_path / "bf16", "bf16").text, "other layouts"),
        (write_checkpoint(tmp_path / "lacking", tensors=lacking), "has the tensor norm.weight"),
        (
            write_checkpoint(tmp_path / "other", TINY | {"rope_theta": 5.0}),
            "differs from this one in its layers",
        ),
        (write_adapter(tmp_path / "adapter", tiny_model), "LoRA adapter"),
    ]:
        with pytest.raises(ModelError, match=says):
            llm.update_weights(weights)
    assert run(llm) == before


def test_a_model_that_keeps_a_ggufs_layouts_refuses_floats(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", kind=lambda _: Kind.Q8_0)
    with LLM(path, threads=1) as llm, pytest.raises(ModelError, match="from its unquantized checkpoint"):
        llm.update_weights(random_tensors(BLOCKY))


@pytest.mark.parametrize("abort", [False, True])
def test_earlier_requests_end_on_the_old_weights_and_later_ones_wait_for_the_new(
    llm, gate, tiny_model, new_bits, abort
):
    gate.open()
    old_bits = run(llm)
    gate.shut()
    earlier = llm.submit(PROMPT, **SEEDED)
    gate.allow(2)
    gate.wait_until_held()
    with ThreadPoolExecutor() as pool:
        update = pool.submit(llm.update_weights, NEW, abort=abort)
        wait_until(lambda: llm._engine.is_held_by(llm._updater))
        later = llm.submit(PROMPT, **SEEDED)
        gate.open()
        update.result()
    [first], [second] = earlier.read_all(), later.read_all()
    assert first.generated_log_probs == old_bits[1][: 2 if abort else None]
    assert (first.stop_reason, first.system_fingerprint) == ("cancelled" if abort else None, old_bits[-1])
    assert (second.generated_log_probs, second.system_fingerprint) == (new_bits[1], new_bits[-1])


def test_under_load_every_reply_is_wholly_one_versions(tiny_model, new_bits):
    with LLM(tiny_model, threads=1) as llm, ThreadPoolExecutor(6) as pool:
        old_bits, updating = run(llm), True

        def client():
            seen = [run(llm)]
            while updating:
                seen.append(run(llm))
            return seen

        clients = [pool.submit(client) for _ in range(4)]
        try:
            list(pool.map(llm.update_weights, [NEW, OLD] * 4))
        finally:
            updating = False
        assert all(each in (old_bits, new_bits) for client in clients for each in client.result())


def test_a_pause_holds_new_requests_through_an_update_until_it_is_resumed(llm, new_bits):
    earlier = llm.submit(PROMPT, **SEEDED)
    llm.pause()
    assert llm.is_paused and earlier.get_status() is GenerationStatus.FINISHED
    held, dropped, stopped = (llm.submit(PROMPT, **SEEDED) for _ in range(3))
    dropped.drop()
    stopped.stop()
    wait_until(lambda: llm.stats().waiting == 1)
    llm.update_weights(NEW)
    assert held.get_status() is GenerationStatus.QUEUED
    llm.resume()
    assert held.read_all()[0].generated_log_probs == new_bits[1] and not llm.is_paused
    llm.pause()
    held = llm.submit(PROMPT)
    llm.close()
    for call in (held.read_all, llm.pause, llm.reset_prefix_cache, lambda: llm.update_weights(NEW)):
        with pytest.raises(ClosedError):
            call()


def test_resetting_the_prefix_cache_spares_a_running_request(llm, gate):
    handle = llm.submit(PROMPT, **SEEDED | {"max_tokens": 7})
    gate.allow(2)
    gate.wait_until_held()
    with ThreadPoolExecutor() as pool:
        reset = pool.submit(llm.reset_prefix_cache)
        gate.open()
        reset.result()
    first, second = (llm.generate(PROMPT, **SEEDED) for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 32)
    assert handle.read_all()[0].generated_log_probs[:6] == first.logprobs
    llm._engine.check_pool()


def test_at_most_two_versions_are_kept_and_closing_frees_them(llm, new_bits):
    gc.disable()  # Or a cycle could keep many until the next collection.
    try:
        versions = []
        for weights in (NEW, OLD, OLD, NEW):
            llm.update_weights(weights)
            versions.append(weakref.ref(llm._updater._bundle.updated))
        assert run(llm) == new_bits and len({id(each()) for each in versions if each() is not None}) <= 2
        llm.close()
        assert all(each() is None for each in versions)
    finally:
        gc.enable()
