import os

import pytest

from spurdog import ConfigError
from spurdog.compiler.targets import gpu_target
from spurdog.runtime.discovery import find_gpus, open_driver


@pytest.fixture(scope="session")
def vulkan():
    """The target, if a driver is installed. With REQUIRE_VULKAN set, a missing one is a failure."""
    try:
        find_gpus("vulkan", open_driver("vulkan"))
    except ConfigError as error:
        (pytest.fail if os.environ.get("REQUIRE_VULKAN") else pytest.skip)(f"{error} See docs/hardware.md.")
    return gpu_target("vulkan", None, None)
