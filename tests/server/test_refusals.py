"""What is refused, and what is harmless."""

import json
from codecs import BOM_UTF8

import pytest
from server.harness import CHAT, COMPLETIONS, ROUTES, body_for, error_of, outcome

every_route = pytest.mark.parametrize("route", ROUTES)

BAD_ANYWHERE = [
    *[("max_tokens", value) for value in (0, -1, "8", 1.5, True, 10**30)],
    *[("temperature", value) for value in (-0.1, "hot", 10**400)],
    *[("stop", value) for value in ("", [1], {"a": "b"}, ["x"] * 257, "x" * 4097)],
    ("max_completion_tokens", 0),
    ("top_p", 1.1),
    ("top_k", -2),
    ("min_p", 2),
    ("seed", 2**64),
    ("ignore_eos", "yes"),
    ("stream", "yes"),
    ("stream_options", True),
    ("n", 2),
    ("frequency_penalty", 0.5),
    ("logit_bias", {"-1": 5}),
    ("stop_token_ids", [10**6]),
    ("echo", True),
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ("response_format", {"type": "json_object"}),
]
BAD_PROMPTS = ["", [], [[]], ["a", ""], [-1], [259], [[1], [10**20]], [1.5], [True], 5, {"a": 1}, None]
BAD = {
    COMPLETIONS: [
        *[("prompt", value) for value in (*BAD_PROMPTS, ["a"] * 2049)],
        ("logprobs", 101),
        ("top_logprobs", 2),
    ],
    CHAT: [
        *[("messages", value) for value in ([], None, "Hi", ["Hi"], [{"role": "user"}], [{"content": "Hi"}])],
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
        ("logprobs", 3),
        ("top_logprobs", 2),
    ],
}


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named_in_a_400_and_costs_no_step(served, route, stream):
    steps = served.llm.stats().steps
    for name, value in BAD_ANYWHERE + BAD[route]:
        response = served.post(route, body_for(route, stream=stream) | {name: value})
        assert response.status_code == 400, (name, value, response.text)
        assert error_of(response, 400)["param"].startswith(name), value
    assert served.llm.stats().steps == steps
    assert outcome(served.post(route, body_for(route)))[1] == "length"


@every_route
@pytest.mark.parametrize(
    "harmless",
    [
        {"max_tokens": None, "max_completion_tokens": 8},
        {"max_tokens": 3, "max_completion_tokens": 8},
        dict.fromkeys(["stop", "seed", "stream", "logprobs", "n", "tools", "model"]),
        {"stop": [], "n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False},
        {"user": "me", "metadata": {"a": "b"}, "something_new": [1]},
    ],
)
def test_nulls_neutral_values_and_extras_change_nothing(served, route, harmless):
    body = body_for(route)
    assert outcome(served.post(route, body | harmless)) == outcome(served.post(route, body))


@pytest.mark.parametrize("length", [512, 700])
def test_a_prompt_that_leaves_no_room_is_refused_with_both_numbers(served, length):
    error = error_of(served.post(COMPLETIONS, {"prompt": ["fine", "x" * length]}), 400)
    assert error["code"] == "context_length_exceeded"
    assert f"{length} tokens" in error["message"] and "context is 512" in error["message"]


@every_route
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"prompt": "\\ud83e"}', "lone surrogate"),
        (b'{"prompt": "\\udd88"}', "lone surrogate"),
        pytest.param(b"[" * 5000, "nested", id="deep"),
    ],
)
def test_a_body_that_is_not_a_json_object_is_a_400(served, route, body, words):
    assert words in error_of(served.http.post(route, content=body), 400)["message"]


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_a_bom_and_any_content_type_are_accepted(served, headers):
    response = served.http.post(CHAT, content=BOM_UTF8 + json.dumps(body_for(CHAT)).encode(), headers=headers)
    assert outcome(response) == outcome(served.post(CHAT, body_for(CHAT)))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_huge_body_is_a_413(served, chunked):
    chunks = [b" " * 2**20] * 17
    response = served.http.post(CHAT, content=iter(chunks) if chunked else b"".join(chunks))
    assert error_of(response, 413)["code"] == "body_too_large"


@pytest.mark.parametrize("served", [None, "mounted"], indirect=True)
def test_a_wrong_route_or_method_has_openais_shape(served):
    assert "/v1/nothing" in error_of(served.http.get("/v1/nothing"), 404)["message"]
    response = served.http.get(CHAT)
    assert error_of(response, 405) and response.headers["Allow"] == "POST"


def test_an_overlong_request_id_is_refused(served):
    assert error_of(served.post(CHAT, body_for(CHAT), "x" * 257), 400)["code"] == "invalid_request_id"
