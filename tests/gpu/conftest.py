import pytest
from fake_cuda import build_driver
from gpus import CHOSEN, IS_INTERPRETED

collect_ignore_glob = [] if CHOSEN else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def interpreter(tmp_path_factory, cache):
    """Its state, or None on a card."""
    if not IS_INTERPRETED:
        yield None
        return
    import interpreted_gpu

    interpreted_gpu.install(build_driver(tmp_path_factory.mktemp("cuda")))
    with pytest.MonkeyPatch.context() as patch:  # Its programs mean nothing to another process.
        patch.setenv("SPURDOG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield interpreted_gpu.state


@pytest.fixture(autouse=True)
def no_kernel_faults(interpreter):
    yield
    if interpreter and interpreter.faults:
        first, interpreter.faults = interpreter.faults[0], []
        pytest.fail(first)
