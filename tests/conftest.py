import os

import pytest
from checkpoints import write_checkpoint

from spurdog import ConfigError
from spurdog.compiler.targets import gpu_target
from spurdog.engine import grammar_masks
from spurdog.runtime import bundles
from spurdog.runtime.cost_model import CostModel
from spurdog.runtime.devices.discovery import find_gpus, open_driver


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        # Parallel workers share one, so that each program is compiled once.
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
        patch.setenv("SPURDOG_CACHE", str(folder))
        yield folder


class FixedCostModel(CostModel):
    def observe(self, batch, seconds):
        pass


@pytest.fixture(scope="session", autouse=True)
def fixed_costs():
    """Steps are sized by the first estimate and wait for masks, so that no count of them needs a clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundles, "CostModel", FixedCostModel)
        patch.setattr(grammar_masks, "GRACE_SECONDS", 300)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def vulkan():
    """The target, if a driver is installed. With REQUIRE_VULKAN set, a missing one is a failure."""
    try:
        find_gpus("vulkan", open_driver("vulkan"))
    except ConfigError as error:
        (pytest.fail if os.environ.get("REQUIRE_VULKAN") else pytest.skip)(f"{error} See docs/hardware.md.")
    return gpu_target("vulkan", None, None)
