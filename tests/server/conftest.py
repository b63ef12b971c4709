import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from fastapi import FastAPI
from server.harness import Gate, serving

import spurdog
from spurdog.server.runner import Runner


@contextmanager
def _start(model, mount=None, drain_seconds=0, **options):
    with spurdog.LLM(model, threads=1, **options) as llm:
        app, notes = spurdog.create_app(llm), []
        if mount is None:
            server = Runner(app, drain_seconds, notes.append)
        else:
            outer = FastAPI()
            outer.mount("/llm", app)
            if mount == "middleware":
                outer.middleware("http")(lambda request, call_next: call_next(request))
            server = uvicorn.Server(uvicorn.Config(outer, log_config=None, ws="none"))
        with serving(llm, Gate(llm), server, "/llm" if mount else "") as served:
            served.app, served.notes = app, notes
            yield served


@pytest.fixture
def start(tiny_model):
    """Starts a server for this test alone. It takes `LLM`'s options."""
    with ExitStack() as stack:
        yield lambda model=tiny_model, **options: stack.enter_context(_start(model, **options))


@pytest.fixture(scope="session")
def _servers(tiny_model):
    with ExitStack() as stack:
        yield {
            mount: stack.enter_context(_start(tiny_model, mount)) for mount in (None, "mounted", "middleware")
        }


@pytest.fixture
def served(request, _servers, caplog):
    """A shared server of the tiny model. Indirectly parametrized, it is "mounted" or behind "middleware"."""
    served = _servers[getattr(request, "param", None)]
    yield served
    served.gate.say([])
    served.gate.open()
    served.wait_for_prompts(0)
    assert served.llm.stats().kv_pages_used == 0
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def later():
    """Calls a function on another thread, and gives its future."""
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False)
