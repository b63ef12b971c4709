"""Models that are loaded at their first request, on a real server."""

import shutil
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import ollama
import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from server.harness import CHAT, COMPLETIONS, PATIENCE, Gate, body_for, error_of, outcome, serving, wait_until

import spurdog
from spurdog.api.on_demand import OnDemandModels
from spurdog.server.http.registry import ModelRegistry
from spurdog.server.http.runner import Runner
from spurdog.store import importing
from spurdog.store.entries import Source

ARGUMENTS = {"speculate": "off", "kv_cache_tokens": 512}
A, B, C = NAMES = ["acme/a", "acme/b:Q8_0", "acme/c"]


@pytest.fixture
def serve(tiny_model, cache, tmp_path, monkeypatch):
    """Its cache has three models from the Hub. `models` is how many fit in its memory."""
    with spurdog.LLM(tiny_model, **ARGUMENTS) as llm:
        size, spec = llm.details.weight_bytes + llm.info.kv_cache_bytes, llm._bundle.model.spec
    monkeypatch.setenv("SPURDOG_CACHE", str(tmp_path))
    (tmp_path / "programs").symlink_to(cache / "programs")
    for name in NAMES:
        importing._pack_checkpoint(tiny_model, spec, Source(name, 1), importing.LoadOptions(None, None, None))
    monkeypatch.setattr(importing, "from_hub", lambda *_: pytest.fail("A request started a download."))

    def serve(models=3, unload_after=None, **arguments):
        manager = stack.enter_context(spurdog.SystemManager("cpu", threads=1))
        loader = OnDemandModels(manager, ARGUMENTS | arguments, int(size * (models + 0.05)), unload_after)
        app = spurdog.create_app(ModelRegistry({}, None, stack.enter_context(closing(loader))))
        served = stack.enter_context(serving(None, SimpleNamespace(open=lambda: None), Runner(app, 0, print)))
        served.loader, served.ollama = loader, ollama.Client(served.url, trust_env=False)
        return served

    with ExitStack() as stack:
        yield serve


def loaded(served):
    return sorted(each.model for each in served.ollama.ps().models)


def ask(served, name, text="Hello"):
    return served.post(COMPLETIONS, body_for(COMPLETIONS, text, model=name))


def test_every_cached_model_is_listed_and_none_loaded_until_it_is_asked_for(serve):
    served = serve(max_context=9999)
    assert (
        [each.id for each in served.openai.models.list()]
        == [each.model for each in served.ollama.list().models]
        == NAMES
    )
    assert served.ollama.show(A).modelinfo["llama.context_length"] == 512 and loaded(served) == []
    for spelling in ("hf.co/acme/b:Q8_0", "hf.co/Acme/B:q8_0", "acme/b:latest"):
        assert ask(served, spelling).json()["model"] == B
    assert loaded(served) == [B] and f'model="{B}"' in served.http.get("/metrics").text
    assert served.post("/tokenize", {"model": C, "prompt": "a"}).json()["tokens"] == [97]
    for absent in ("acme/absent", "hf.co/acme/b:Q4_0", __file__):
        assert "spurdog pull" in error_of(ask(served, absent), 404)["message"]
    assert served.post("/api/pull", {"model": "acme/absent"}).status_code == 404
    assert A in error_of(ask(served, None), 400)["message"]


def test_the_model_used_least_recently_is_unloaded_and_its_pages_come_back(serve, tmp_path):
    served, text = serve(models=2, kv_cache_dir=tmp_path / "kv"), "x" * 100
    first = ask(served, B, text)
    for name in (A, B, A, C):
        ask(served, name)
    assert loaded(served) == [A, C]
    again = ask(served, B, text)
    assert outcome(again) == outcome(first) and loaded(served) == [B, C]
    assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


def test_a_busy_model_finishes_its_requests_before_it_gives_way(serve, later):
    served = serve(models=1)
    expected = outcome(ask(served, A))
    [(llm, _)] = served.loader.loaded()
    (gate := Gate(llm)).shut()
    running = later(ask, served, A)
    wait_until(lambda: llm.stats().running)
    waiting = later(ask, served, B)
    wait_until(lambda: not loaded(served))
    gate.open()
    assert outcome(running.result()) == outcome(waiting.result()) == expected and loaded(served) == [B]


def test_a_load_holds_up_no_loaded_model_and_is_skipped_if_its_client_leaves(serve, later, monkeypatch):
    served, opened, may_go_on = serve(), [], threading.Event()
    ask(served, A)
    real = served.loader._open
    monkeypatch.setattr(
        served.loader, "_open", lambda slot: opened.append(slot) or (may_go_on.wait(PATIENCE) and real(slot))
    )
    waiting = [later(ask, served, B) for _ in range(3)]
    wait_until(lambda: opened)
    with served.send(CHAT, body_for(CHAT, model=C)):
        wait_until(lambda: C in served.loader._slots)
    wait_until(lambda: not served.loader._slots[C].users)
    assert ask(served, A).status_code == served.http.get("/v1/models").status_code == 200
    may_go_on.set()
    assert [each.result().status_code for each in waiting] == [200] * 3
    wait_until(lambda: C not in served.loader._slots)
    assert len(opened) == 1


def test_keep_alive_says_how_long_a_model_stays(serve):
    served = serve(unload_after=1e-3)
    for name, keep_alive in zip(NAMES, ("1h30m", -1, None), strict=True):
        served.ollama.generate(name, keep_alive=keep_alive)
    wait_until(lambda: loaded(served) == [A, B])
    soon, never = sorted(each.expires_at for each in served.ollama.ps().models)
    assert 5000 < (soon - soon.now(soon.tzinfo)).total_seconds() <= 5400 and never.year > 2100
    served.ollama.chat(A, keep_alive=0)
    wait_until(lambda: loaded(served) == [B])


def test_a_model_that_is_too_large_or_has_failed_leaves_the_server_well(serve):
    assert "--on-demand-memory" in error_of(ask(serve(models=0.1), A), 500)["message"]
    served = serve()
    ask(served, A)
    Gate(served.loader.loaded()[0][0]).error = RuntimeError("broken")
    assert [ask(served, A).status_code for _ in range(2)] == [500, 200]


def test_a_local_model_follows_its_files_and_outlives_them(serve, tmp_path):
    folder, tensors = write_checkpoint(tmp_path / "own"), random_tensors(TINY)
    spurdog.LLM(folder).close()
    tensors["lm_head.weight"] *= -1
    write_checkpoint(folder, tensors=tensors)
    served = serve()
    changed = outcome(ask(served, str(folder)))
    assert changed != outcome(ask(served, A))
    shutil.rmtree(folder)
    assert outcome(ask(serve(), str(folder))) == changed
