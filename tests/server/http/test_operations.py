"""The queue, the pool, metrics, health and shutdown."""

import signal

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from server.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    ROUTES,
    body_for,
    error_of,
    events_of,
    name_on,
    outcome,
    wait_until,
)


def metrics_of(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_metrics_follow_the_work(start):
    served = start()
    names = ["requests_running", "requests_waiting", "generation_tokens_total", "kv_pages_used"]

    def read():
        metrics = metrics_of(served)
        return [metrics[f"spurdog_{name}"] for name in names]

    assert read() == [0, 0, 0, 0]
    served.gate.shut()
    prompts = ["a" * served.llm.info.kv_page_tokens, "b"]
    with served.send(COMPLETIONS, body_for(COMPLETIONS, prompts), "first"):
        served.gate.step(3)
        with served.send(CHAT, body_for(CHAT), "second"):
            served.wait_for_prompts(3)
            assert read() == [2, 1, 6, 3]
            served.gate.open()
            served.wait_for_prompts(0)
    assert read() == [0, 0, 24, 0]


def test_requests_queue_up_to_the_limit_and_then_get_a_429(start, later):
    served = start(max_queue=2)
    served.gate.shut()
    replies = [later(served.post, CHAT, body_for(CHAT))]
    served.gate.step(0)
    replies += [later(served.post, CHAT, body_for(CHAT)) for _ in range(2)]
    served.wait_for_prompts(3)
    for route in ROUTES:
        response = served.post(route, body_for(route, stream=True))
        assert error_of(response, 429)["code"] == "queue_full"
        assert int(response.headers["Retry-After"]) > 0
    served.gate.open()
    assert len({outcome(reply.result()) for reply in replies}) == 1
    # Retrying could never help this one.
    assert "Split it" in error_of(served.post(COMPLETIONS, {"prompt": ["a"] * 3}), 400)["message"]


def test_requests_that_overflow_the_pool_together_all_get_their_solo_output(start, later):
    served = start(kv_cache_tokens=256)
    served.gate.executor.pools[0].array[:] = 0xFF  # NaN, in any float type.
    bodies = [body_for(COMPLETIONS, str(n) * 20, max_tokens=150, logprobs=0) for n in range(6)]
    served.gate.shut()
    replies = [later(served.post, COMPLETIONS, body) for body in bodies]
    served.wait_for_prompts(6)
    served.gate.open()
    together = [reply.result().json()["choices"] for reply in replies]
    assert served.llm.stats().preemptions > 0
    roomy = start()
    assert together == [roomy.post(COMPLETIONS, body).json()["choices"] for body in bodies]

    for route in ROUTES:
        assert "256" in error_of(served.post(route, body_for(route, "x" * 300)), 400)["message"]
        response = served.post(route, body_for(route, max_tokens=300, stream=route != MESSAGES))
        if route == MESSAGES:  # Its clients must send a limit, so the reply ends with the pool.
            assert response.json()["stop_reason"] == "model_context_window_exceeded"
            continue
        error = error_of(response, 400)
        assert "256" in error["message"] and f"Set {name_on(route, 'max_tokens')} to" in error["message"]


@pytest.mark.parametrize("fault", ["dead", "stuck", "closed"])
def test_every_reader_and_health_hear_of_a_failed_engine(start, later, fault):
    served = start(step_timeout=2 if fault == "stuck" else None)
    assert served.http.get("/health").json() == {"status": "ok"}
    served.gate.shut()
    whole = [later(served.post, route, body_for(route)) for route in ROUTES]
    streams = [later(served.post, route, body_for(route, stream=True)) for route in ROUTES]
    served.wait_for_prompts(2 * len(ROUTES))
    if fault == "dead":
        served.gate.error = RuntimeError("device lost")
        served.gate.open()
    elif fault == "closed":
        later(served.llm.close)

    status, code = (503, "shutting_down") if fault == "closed" else (500, "engine_error")
    for reply in whole:
        assert error_of(reply.result(), status)["code"] == code
    for reply in streams:
        assert reply.result().status_code == 200
        assert [event["error"]["code"] for event in events_of(reply.result().text) if "error" in event] == [
            code
        ]
    assert error_of(served.http.get("/health"), 503)["code"] == code
    for route in ROUTES:
        assert error_of(served.post(route, body_for(route, stream=True)), status)["code"] == code
    assert metrics_of(served)["spurdog_requests_running"] == 0


def test_the_stock_clients_raise_for_a_failure_in_mid_stream(start):
    served = start()
    served.gate.shut()
    ask = {"model": "any", "stream": True, "extra_body": {"logit_bias": {"97": 100}}}
    messages = [{"role": "user", "content": "Hi"}]
    chunks = served.openai.chat.completions.create(messages=messages, **ask)
    served.gate.step(0)
    response = served.openai.responses.create(input=messages, **ask)
    message = served.anthropic.messages.create(messages=messages, max_tokens=9, **ask)
    served.gate.step(2)
    served.gate.error = RuntimeError("device lost")
    served.gate.open()
    for events, error in [
        (chunks, openai.APIError),
        (response, openai.APIError),
        (message, anthropic.APIError),
    ]:
        seen = []
        with pytest.raises(error, match="device lost"):
            seen.extend(event.to_json(indent=None) for event in events)
        assert ':"a' in seen[-1]


@pytest.mark.parametrize("ending", ["finishes", "deadline", "second signal"])
def test_a_signal_admits_no_more_and_drains(start, later, ending):
    served = start(drain_seconds=0.2 if ending == "deadline" else 600)
    served.gate.shut()
    bodies = [(route, body_for(route, stream=stream)) for route in ROUTES for stream in (False, True)]
    replies = [later(served.post, *each) for each in bodies]
    served.wait_for_prompts(len(bodies))
    served.server.handle_exit(signal.SIGTERM, None)
    if ending != "deadline":
        wait_until(lambda: served.notes)
        assert error_of(served.http.get("/health"), 503)["code"] == "shutting_down"
        for route in (*ROUTES, "/tokenize"):
            assert error_of(served.post(route, body_for(route)), 503)["code"] == "shutting_down"
    if ending == "finishes":
        served.gate.open()
    elif ending == "second signal":
        served.server.handle_exit(signal.SIGINT, None)
    stop_reason = None if ending == "finishes" else "cancelled"
    assert [outcome(reply.result())[1:] for reply in replies] == [("length", stop_reason)] * len(bodies)
    wait_until(lambda: not served.thread.is_alive())


def test_a_client_that_never_reads_cannot_hold_up_shutdown(start):
    served = start()
    with served.send(COMPLETIONS, body_for(COMPLETIONS, stream=True, max_tokens=400, logprobs=100)):
        wait_until(
            lambda: any(each.flow.write_paused for each in list(served.server.server_state.connections))
        )
        served.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: not served.thread.is_alive())
