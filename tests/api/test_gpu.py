"""Choosing a device, and serving on it."""

import json
from types import SimpleNamespace

import iree.runtime as rt
import numpy as np
import pytest
from beam_reference import search
from click.testing import CliRunner
from stepping import all_logits, running

from spurdog import LLM, ConfigError, PagedCache, SystemManager
from spurdog.cli import main
from spurdog.compiler.targets import gpu_target, host_target
from spurdog.runtime.devices.discovery import GPU_DRIVERS, choose_gpu
from spurdog.store.prepare import prepare


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def driver_reporting(*reports):
    return SimpleNamespace(
        query_available_devices=lambda: [{"device_id": n, "name": f"GPU {n}"} for n in range(len(reports))],
        dump_device_info=reports.__getitem__,
    )


@pytest.fixture
def no_drivers(monkeypatch):
    def create(name):
        raise RuntimeError("UNAVAILABLE")

    monkeypatch.setattr(rt._binding, "create_hal_driver", create)


def test_beams_equal_a_plain_search_over_the_gpus_logits(vulkan, tiny_model):
    prompt = list(range(40, 53))
    with running(prepare(tiny_model, target=vulkan)) as executor:
        expected = search(lambda tokens: all_logits(executor, tokens)[-1], prompt, 3, 8, {258}, 259)
    with LLM(tiny_model, device="vulkan") as llm:
        assert "on vulkan: vulkan kernels, int8 weights" in str(llm.info)
        result = llm.generate(prompt, num_beams=3, max_tokens=8)
    assert [beam.token_ids for beam in (result, *result.alternatives)] == expected


def test_a_bundle_compiled_for_a_gpu_runs_there_and_on_the_cpu(vulkan, tiny_model, tmp_path):
    assert command("compile", tiny_model, "-o", tmp_path, "--device", "vulkan")[0] == 0
    assert prepare(tmp_path, target=vulkan).vmfb.parent == tmp_path
    for device, kernels in (("vulkan:0", "vulkan"), ("cpu", host_target().name)):
        status, said = command("run", tmp_path, "Hi", "--max-tokens", 2, "--device", device)
        assert status == 0 and f"{kernels} kernels" in said


def test_what_a_buffer_cant_hold_is_refused_and_the_default_pool_fits(vulkan, tiny_model):
    with SystemManager("vulkan") as manager:
        gpu = manager.device
        gpu.max_buffer_bytes = 2**22
        with LLM(tiny_model, manager=manager) as llm:
            most = llm.info.kv_cache_tokens
            assert 2**21 < llm.info.kv_cache_bytes <= 2**22
        with pytest.raises(
            ConfigError, match=f"allows 4 MiB in one vulkan buffer. Ask for at most {most:,} "
        ):
            LLM(tiny_model, manager=manager, kv_cache_tokens=most + 1)
        gpu.max_buffer_bytes = 1000
        with pytest.raises(ConfigError, match="Use a smaller model"):
            LLM(tiny_model, manager=manager)
        for wrong in ({"threads": 2}, {"device": "cpu"}, {"device": "vulkan:99"}, {"target": "avx2"}):
            with pytest.raises(ConfigError, match="Leave it out"):
                LLM(tiny_model, manager=manager, **wrong)


def test_a_paged_cache_lives_on_the_gpu(vulkan):
    with SystemManager("vulkan", [0]) as manager:
        fiber = manager.create_fiber(manager.create_worker("cache"))
        assert fiber.device("gpu0").name == "vulkan"
        with PagedCache(fiber, pages=3, page_shape=(7,)) as cache:
            pages = cache.take(3)
            cache.write(pages[1], np.arange(7))
            assert [cache.read(page).tolist() for page in pages] == [[0] * 7, list(range(7)), [0] * 7]


@pytest.mark.parametrize("name", GPU_DRIVERS)
def test_a_missing_device_is_an_error_before_the_model_is_looked_for(no_drivers, name):
    with pytest.raises(ConfigError, match=f"There is no {name} device.*It needs"):
        LLM("./absent", device=name)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run ./absent Hi --device cuda --threads 2", "threads is for the CPU"),
        ("run ./absent Hi --device cuda:x", "not supported"),
        ("serve ./absent --port 0 --device cuda --device_ids 0 1", "one GPU"),
        ("compile ./absent -o out --device hip", "give --target"),
        ("compile ./absent -o out --device hip --target avx2", "such as gfx1100"),
        ("compile ./absent -o out --device vulkan --target sm_80", "takes no target"),
        ("compile ./absent -o out --device cuda --target sm_75", "don't exist"),
    ],
)
def test_an_option_that_cant_be_honoured_is_refused(no_drivers, arguments, words):
    status, said = command(*arguments.split())
    assert status and words in said


def test_a_card_is_preferred_and_a_number_overrides_that():
    driver = driver_reporting("type: cpu", "type: integrated_gpu", "type: discrete_gpu")
    assert [choose_gpu("vulkan", driver, number).name for number in (None, 0)] == ["GPU 2", "GPU 0"]
    with pytest.raises(ConfigError, match=r"no device vulkan:3.*vulkan:1 \(GPU 1\)"):
        choose_gpu("vulkan", driver, 3)
    with pytest.raises(ConfigError, match="finds no GPU"):
        choose_gpu("vulkan", driver_reporting(), None)


def test_hip_is_built_for_the_architecture_that_its_driver_reports():
    report = "\n- gpu-arch-name: gfx942:sramecc+:xnack-\n- memory-total-global-memory-size: 2048 MB"
    gpu = choose_gpu("hip", driver_reporting(report), None)
    assert (gpu_target("hip", "portable", gpu.architecture).name, gpu.memory) == ("hip-gfx942", 2**31)
    with pytest.raises(ConfigError, match="this GPU is gfx942"):
        gpu_target("hip", "gfx1100", gpu.architecture)


def test_target_chooses_the_cpus_kernel_set(tiny_model, tmp_path):
    assert command("compile", tiny_model, "-o", tmp_path, "--target", "portable")[0] == 0
    assert json.loads((tmp_path / "manifest.json").read_text())["program"]["target"] == "portable"
    status, said = command("run", tiny_model, "Hi", "--max-tokens", 1, "--target", "portable")
    assert status == 0 and "portable kernels" in said


def test_devices_shows_what_would_be_used(vulkan):
    status, said = command("devices")
    assert status == 0 and f"{host_target().name} kernels" in said and "used by --device vulkan" in said


def test_devices_says_why_a_driver_is_absent(no_drivers):
    status, said = command("devices")
    assert status == 0 and all(f"There is no {name} device" in said for name in GPU_DRIVERS)
