"""Several models, access, deadlines, latency metrics and the log."""

import itertools
import logging
import re
from contextlib import ExitStack

import anthropic
import openai
import pytest
from checkpoints import TINY, write_checkpoint
from prometheus_client.parser import text_string_to_metric_families
from server.harness import (
    CHAT,
    COMPLETIONS,
    ROUTES,
    Gate,
    body_for,
    error_of,
    events_of,
    outcome,
    serving,
    wait_until,
)

import spurdog
from spurdog.runtime.devices import cpu as device
from spurdog.server.http.runner import Runner

KEY = "open-sesame"
OTHER = "https://other.example"


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    short = write_checkpoint(tmp_path_factory.mktemp("short"), TINY)
    with spurdog.SystemManager(threads=1) as manager:
        options = {"manager": manager, "speculate": "off"}
        llms = {"a": spurdog.LLM(tiny_model, **options), "b": spurdog.LLM(short, max_context=99, **options)}
        yield llms, Gate(llms["a"])


@pytest.fixture
def serve(pair):
    """Serves the pair with `create_app`'s options. The gate is the first's."""
    llms, gate = pair
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            serving(llms["a"], gate, Runner(spurdog.create_app(llms, **options), 0, print))
        )


def metrics_of(served, model):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.labels["model"] == model]
    return {each.name.removeprefix("spurdog_") + each.labels.get("le", ""): each.value for each in samples}


def test_a_request_goes_to_the_model_that_it_names(serve, pair):
    served, llms = serve(), pair[0]
    listed = [(each.id, each.max_model_len, each.task) for each in served.openai.models.list()]
    assert listed == [("a", llms["a"].max_context, "generate"), ("b", 99, "generate")]
    for route, (asked, name) in itertools.product([*ROUTES, "/generate"], [(None, "a"), ("b", "b")]):
        before = llms[name].stats().steps
        body = {"text": "Hi", "model": asked} if route == "/generate" else body_for(route, model=asked)
        assert served.post(route, body).json().get("model") == (None if route == "/generate" else name)
        assert llms[name].stats().steps > before
    for route in (*ROUTES, "/tokenize"):
        assert "has: a, b." in error_of(served.post(route, body_for(route, model="c")), 404)["message"]
        assert error_of(served.post(route, body_for(route, model=["a"])), 400)["param"] == "model"
    assert error_of(served.http.get("/v1/models/c"), 404)["code"] == "model_not_found"
    response = served.post("/generate", {"text": "Hi", "model": "c"})
    assert (response.status_code, response.json()["code"]) == (404, "MODEL_NOT_FOUND")


def test_health_covers_every_model(pair, tiny_model):
    llms, gate = pair
    with spurdog.LLM(tiny_model, threads=1) as last:
        app = spurdog.create_app([llms["b"], last])
        with serving(last, gate, Runner(app, 0, print)) as served:
            assert served.http.get("/health").status_code == 200
            last.close()
            assert served.http.get("/health").status_code == 503


def test_engines_on_one_manager_share_it_by_time(pair, monkeypatch):
    llms, gate = pair
    turns = llms["a"]._engine._host._slicer
    first = {name: llm.stats().steps for name, llm in llms.items()}
    seen = []

    def clock():
        seen.append([llm.stats().steps - first[name] for name, llm in llms.items()])
        return 10 * seen[-1][0] + seen[-1][1]

    monkeypatch.setattr(turns, "_clock", clock)
    gate.shut()
    handles = [llm.submit("Hi", max_tokens=60, ignore_eos=True) for llm in llms.values()]
    gate.open()
    for handle in handles:
        handle.read_all()
    assert min(slow for slow, fast in seen if fast == 60) in (6, 7)


def test_default_pools_fit_in_memory_together(tiny_model, pair, monkeypatch):
    memory = pair[0]["a"].info.kv_cache_bytes
    monkeypatch.setattr(device, "available_memory", lambda: memory)
    with spurdog.SystemManager(threads=1) as manager:
        llms = [spurdog.LLM(tiny_model, manager=manager) for _ in range(2)]
        sizes = [llm.info.kv_cache_bytes for llm in llms]
        assert sum(sizes) < memory and sizes[1] < sizes[0]
        for llm in llms:
            llm.close()
        assert spurdog.LLM(tiny_model, manager=manager).info.kv_cache_bytes == sizes[0]


def test_metrics_count_each_models_waits(serve):
    served = serve()
    before = {name: metrics_of(served, name) for name in "ab"}
    for _ in range(2):
        reply = served.post(COMPLETIONS, body_for(COMPLETIONS, "metrics " * 5, model="b")).json()
    assert metrics_of(served, "a") == before["a"]
    added = {name: value - before["b"][name] for name, value in metrics_of(served, "b").items()}
    assert added["prefix_hit_tokens_total"] == reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    for name, count in {"queue_time": 2, "time_to_first_token": 2, "token_gap": 14}.items():
        assert added[f"{name}_seconds_count"] == added[f"{name}_seconds_bucket300.0"] == count
    assert 0 < added["queue_time_seconds_sum"] < added["time_to_first_token_seconds_sum"]


def test_the_key_guards_every_route_but_health_and_the_page(serve):
    served = serve(api_key=KEY)
    paths = served.http.get("/openapi.json", headers={"x-api-key": KEY}).json()["paths"]
    routes = [(method, path) for path in paths.keys() - {"/health", "/"} for method in paths[path]]
    wrong = [{}, {"x-api-key": KEY[:-1]}, {"Authorization": f"Basic {KEY}"}, {"x-api-key": b"\xff"}]
    for (method, path), headers in itertools.product([*routes, ("get", "/openapi.json")], wrong):
        assert served.http.request(method, path, headers=headers).status_code == 401, path
    assert [served.http.get(path).status_code for path in ("/health", "/")] == [200, 200]
    ask = {"model": "a", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(openai.AuthenticationError, match="wrong"):
        served.openai.chat.completions.create(**ask)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        served.anthropic.messages.create(**ask)
    assert served.openai.with_options(api_key=KEY).chat.completions.create(**ask).model == "a"
    assert served.anthropic.with_options(api_key=KEY).messages.create(**ask).model == "a"


def test_only_our_own_page_and_programs_may_use_a_loopback_server(serve):
    served = serve()
    rebound = f"other.example:{served.port}"
    for headers, code in [
        ({}, None),
        ({"Host": "localhost:1"}, None),
        ({"Host": "[::1]:1"}, None),
        ({"Origin": served.url}, None),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Origin": OTHER, "Content-Type": "text/plain"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Sec-Fetch-Site": "cross-site"}, "origin_not_allowed"),
        ({"Host": rebound, "Origin": f"http://{rebound}"}, "host_not_allowed"),
        ({"Host": "localhost.other.example"}, "host_not_allowed"),
    ]:
        response = served.http.post(CHAT, json=body_for(CHAT), headers=headers)
        assert error_of(response, 403)["code"] == code if code else outcome(response), headers
        assert "access-control-allow-origin" not in response.headers


def test_origins_and_hosts_that_are_asked_for_are_let_in(serve):
    http = serve(api_key=KEY, cors_origins=[OTHER], allowed_hosts=["llm.example"]).http
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert http.options(CHAT, headers={"Origin": OTHER, **asking}).status_code == 200
    good = {"Origin": OTHER, "Host": "llm.example", "x-api-key": KEY}
    for change, status in [({}, 200), ({"x-api-key": "no"}, 401), ({"Host": "other.example"}, 403)]:
        response = http.get("/v1/models", headers=good | change)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, OTHER)
    assert http.get("/v1/models", headers=good | {"Origin": "https://third.example"}).status_code == 403


def test_the_deadline_ends_a_request_and_its_work(serve, later):
    served = serve(request_timeout=1)
    served.gate.shut()
    whole = [later(served.post, route, body_for(route)) for route in ROUTES]
    streams = [later(served.post, route, body_for(route, stream=True)) for route in ROUTES]
    shortfin = later(served.post, "/generate", {"text": "Hi"})
    for reply in whole:
        assert error_of(reply.result(), 504)["code"] == "deadline_exceeded"
    for reply in streams:
        errors = [event["error"]["code"] for event in events_of(reply.result().text) if "error" in event]
        assert errors == ["deadline_exceeded"]
    assert shortfin.result().json()["code"] == "DEADLINE_EXCEEDED"
    made = served.llm.stats().generated_tokens
    served.gate.open()
    served.wait_for_prompts(0)
    assert (served.llm.stats().generated_tokens, served.llm.stats().kv_pages_used) == (made, 0)


def test_a_request_has_one_log_line_with_its_id_and_none_of_its_text(serve, caplog):
    served = serve()
    caplog.set_level(logging.INFO, "spurdog.requests")
    served.http.get("/health")
    reply = served.post(CHAT + "?secret", body_for(CHAT, "secret", model="b")).json()
    served.http.get("/a%0Ab%1B", headers={"X-Request-Id": "x status=200"})
    wait_until(lambda: len(caplog.messages) >= 2)
    fields, usage = caplog.records[0].request, reply["usage"]
    assert 0 <= fields["queue_seconds"] <= fields["first_token_seconds"] <= fields["seconds"]
    assert fields["tokens_per_second"] >= 7 / (fields["seconds"] + 0.001)
    assert [re.split(" (queue_)?seconds=", line)[0] for line in caplog.messages] == [
        f"id={reply['id']} method=POST path={CHAT} status=200 model=b prompt_tokens={usage['prompt_tokens']} "
        f"cached_tokens={usage['prompt_tokens_details']['cached_tokens']} completion_tokens=8",
        r'id="x status=200" method=GET path="/a\nb\u001b" status=404 error=invalid_request',
    ]


def test_create_app_refuses_what_it_cannot_honour(pair):
    llm = pair[0]["a"]
    for models in ([], {}, [llm, llm], {"": llm}, "name"):
        with pytest.raises(spurdog.ConfigError):
            spurdog.create_app(models)
    bad = {"api_key": "", "cors_origins": [OTHER + "/"], "allowed_hosts": "one", "request_timeout": 0}
    for name, value in bad.items():
        with pytest.raises(spurdog.ConfigError):
            spurdog.create_app(llm, **{name: value})
