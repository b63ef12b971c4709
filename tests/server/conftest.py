import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from checkpoints import TINY, write_checkpoint
from fastapi import FastAPI
from server.harness import Gate, serving

import spurdog
from spurdog.server.http.runner import Runner

pytest.register_assert_rewrite("server.tools")

AGENT = (
    "{% if tools %}<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>{% endif %}"
    "{% for m in messages %}"
    "{% if m.content == 'raise' %}{{ raise_exception('No raising here.') }}{% endif %}"
    "<|im_start|>{{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{{ mood }}{{ reasoning_effort }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@contextmanager
def _start(model, mount=None, drain_seconds=0, app=None, **options):
    # The tests count a token to a step, and script them.
    with spurdog.LLM(model, threads=1, speculate="off", **options) as llm:
        app, notes = spurdog.create_app(llm, **app or {}), []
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
    yield from _lend(_servers[getattr(request, "param", None)], caplog)


@pytest.fixture(scope="session")
def _agent(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("agent"), TINY | {"max_position_embeddings": 2048})
    (model / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": AGENT})
    )
    with _start(model) as served:
        engine, submit = served.llm._engine, served.llm._engine.submit

        def noting(prompts, *arguments, **options):
            served.prompt_ids = prompts[0]
            served.prompt = b"".join(map(served.llm.token_bytes, prompts[0])).decode()
            return submit(prompts, *arguments, **options)

        engine.submit = noting
        yield served


@pytest.fixture
def agent(_agent, caplog):
    """A shared server whose template has tools and thinking. `prompt` is the latest that its engine got."""
    yield from _lend(_agent, caplog)


@pytest.fixture(scope="session")
def real(real_model):
    with _start(real_model) as served:
        yield served


def _lend(served, caplog):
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
