"""Request validation: what is rejected, and what has no effect."""

import json
from codecs import BOM_UTF8

import pytest
from server.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    body_for,
    error_of,
    name_on,
    outcome,
)

every_route = pytest.mark.parametrize("route", ROUTES)
every_reader = pytest.mark.parametrize(
    "route", [*ROUTES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"]
)

BAD_ANYWHERE = [
    *[("max_tokens", value) for value in (-2, "8", 1.5, True, 10**30)],
    *[("temperature", value) for value in (-0.1, "hot", 10**400)],
    *[("stop", value) for value in ("", [1], {"a": "b"}, ["x"] * 257, "x" * 4097)],
    *[("n", value) for value in (0, 129)],
    *[("logit_bias", value) for value in ({"-1": 5}, {"259": 5}, {"1": 101}, {"a": 1}, [1])],
    *[("stop_token_ids", value) for value in ([-1], [259], 5, [1] * 4097)],
    *[("structured_outputs", value) for value in ("a", {"regex": "("}, {"nothing": 1})],
    ("max_completion_tokens", -2),
    ("repeat_penalty", 0),
    ("repeat_last_n", -2),
    ("truncate_prompt_tokens", 0),
    ("skip_special_tokens", "no"),
    ("suffix", "end"),
    ("top_p", 1.1),
    ("top_k", -2),
    ("min_p", 2),
    ("seed", 2**64),
    ("ignore_eos", "yes"),
    ("stream", "yes"),
    ("best_of", 2),
    ("frequency_penalty", 2.5),
    ("presence_penalty", -3),
    ("repetition_penalty", 0),
    ("min_tokens", 9),
    ("tools", [5]),
    ("tool_choice", "required"),
    ("chat_template_kwargs", [1]),
    ("response_format", {"type": "yaml"}),
    ("guided_regex", "a"),
    ("top_logprobs", 2),
]
BAD_PROMPTS = ["", [], [[]], ["a", ""], [-1], [259], [[1], [10**20]], [1.5], [True], 5, {"a": 1}, None]
BAD_MESSAGES = [
    *(
        [],
        None,
        5,
        ["Hi"],
        [{"role": "user"}],
        [{"content": "Hi"}],
        [{"role": "user", "content": "a"}] * 16385,
    ),
    *(
        [{"role": "user", "content": [{"type": kind}]}]
        for kind in ("image_url", "input_image", "image", "input_audio", [])
    ),
]
BAD = {
    COMPLETIONS: [
        *[("prompt", value) for value in (*BAD_PROMPTS, ["a"] * 2049)],
        ("logprobs", 101),
        ("stream_options", True),
        ("continue_final_message", True),
    ],
    CHAT: [*[("messages", value) for value in (*BAD_MESSAGES, "Hi")], ("logprobs", 3), ("echo", True)],
    RESPONSES: [
        *[("messages", value) for value in (*BAD_MESSAGES, "", [{"type": "item_reference", "id": "msg_1"}])],
        *[("tools", [{"type": kind, "name": "f"}]) for kind in ("shell", "namespace")],
        ("tools", [{"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "lark"}}]),
        *[("tool_choice", {"type": kind}) for kind in ("web_search", "function")],
        *[("text", value) for value in ({"format": {"type": "json_schema"}}, {"verbosity": "loud"})],
        ("background", True),
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("truncation", "auto"),
        ("include", ["message.output_text.logprobs"]),
        ("n", 2),
    ],
    MESSAGES: [
        *[("messages", value) for value in (*BAD_MESSAGES, "Hi")],
        (
            "messages",
            [{"role": "user", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}],
        ),
        ("system", [{"type": "image"}]),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}]),
        ("tool_choice", {"type": "tool"}),
        ("thinking", {"type": "deep"}),
        ("mcp_servers", [{"name": "a"}]),
        ("context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        ("n", 2),
    ],
}


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named_in_a_400_and_costs_no_step(served, route, stream):
    steps = served.llm.stats().steps
    for name, value in BAD_ANYWHERE + BAD[route]:
        response = served.post(route, body_for(route, **{"stream": stream, name: value}))
        assert response.status_code == 400, (name, value, response.text)
        assert (error_of(response, 400)["param"] or "").startswith(name_on(route, name)), response.text
    assert served.llm.stats().steps == steps
    assert outcome(served.post(route, body_for(route)))[1] == "length"


@every_route
def test_nulls_neutral_values_and_extras_change_nothing(served, route):
    plain = outcome(served.post(route, body_for(route)))
    for harmless in [
        dict.fromkeys(["stop", "seed", "stream", "logprobs", "n", "tools", "model"]),
        {"stop": [], "n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False, "tools": []},
        {"structured_outputs": {}, "chat_template_kwargs": {}, "response_format": {"type": "text"}},
        {"user": "me", "metadata": {"a": "b"}, "something_new": [1], "store": False},
        {"verbosity": "low", "text": {"verbosity": "high"}, "cache_prompt": False, "prompt_cache_key": "k"},
    ]:
        assert outcome(served.post(route, body_for(route, **harmless))) == plain


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(("old", "new"), [(None, 5), (3, 5), (3, 0)])
def test_max_completion_tokens_takes_the_place_of_max_tokens(served, route, old, new):
    reply = served.post(route, body_for(route, max_tokens=old, max_completion_tokens=new)).json()
    assert reply["usage"]["completion_tokens"] == new


@every_route
def test_other_servers_spellings_mean_what_ours_do(served, route):
    def reply(**options):
        return outcome(served.post(route, body_for(route, "x" * 470, **options)))

    assert reply(max_tokens=-1) == reply(max_tokens=None) != reply()
    assert reply(repeat_penalty=0.2) == reply(repetition_penalty=0.2) != reply()
    assert reply(repeat_penalty=0.2, repeat_last_n=0) == reply()
    both = body_for(route, repeat_penalty=1.2, repetition_penalty=1.3)
    assert error_of(served.post(route, both), 400)["param"] == "repeat_penalty"


@every_route
@pytest.mark.parametrize(("skips", "text"), [(None, "ab"), (False, "a<|im_start|>b")])
def test_control_tokens_have_text_only_if_they_are_not_skipped(served, route, skips, text):
    served.gate.say([*b"a", 257, *b"b"])
    body = body_for(route, max_tokens=3, skip_special_tokens=skips, stream=True)
    assert outcome(served.post(route, body))[0] == text


@pytest.mark.parametrize(("most", "kept"), [(5, 5), (-1, 504)])
def test_a_truncated_prompt_keeps_its_end(served, most, kept):
    text = "x" * 99_000 + "the end"
    options = {"truncate_prompt_tokens": most, "return_token_ids": True}
    [choice] = served.post(COMPLETIONS, body_for(COMPLETIONS, text, echo=True, **options)).json()["choices"]
    assert bytes(choice["prompt_token_ids"]).decode() == choice["text"][:kept] == text[-kept:]
    whole = served.llm.tokenize_chat(text)
    assert served.post(CHAT, body_for(CHAT, text, **options)).json()["prompt_token_ids"] == whole[-kept:]


@every_route
def test_every_route_gives_both_numbers_for_a_prompt_past_the_context(served, route):
    error = error_of(served.post(route, body_for(route, "x" * 700, stream=True)), 400)
    length = 700 if route == COMPLETIONS else 700 + len("user\n\nassistant\n") + 3
    assert error["code"] == "context_length_exceeded"
    assert f"{length} tokens" in error["message"] and "context is 512" in error["message"]


@pytest.mark.parametrize("length", [512, 700])
def test_a_prompt_that_leaves_no_room_is_refused_with_both_numbers(served, length):
    error = error_of(served.post(COMPLETIONS, {"prompt": ["fine", "x" * length]}), 400)
    assert error["code"] == "context_length_exceeded"
    assert f"{length} tokens" in error["message"] and "context is 512" in error["message"]


@every_reader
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


@every_route
@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_a_bom_and_any_content_type_are_accepted(served, route, headers):
    response = served.http.post(
        route, content=BOM_UTF8 + json.dumps(body_for(route)).encode(), headers=headers
    )
    assert outcome(response) == outcome(served.post(route, body_for(route)))


@every_reader
@pytest.mark.parametrize("chunked", [False, True])
def test_a_huge_body_is_a_413(served, route, chunked):
    chunks = [b" " * 2**20] * 17
    response = served.http.post(route, content=iter(chunks) if chunked else b"".join(chunks))
    assert error_of(response, 413)["code"] == "body_too_large"


@pytest.mark.parametrize("served", [None, "mounted"], indirect=True)
def test_a_wrong_route_or_method_has_its_protocols_shape(served):
    assert "/v1/nothing" in error_of(served.http.get("/v1/nothing"), 404)["message"]
    response = served.http.get(CHAT)
    assert error_of(response, 405) and response.headers["Allow"] == "POST"
    assert error_of(served.http.post(f"{MESSAGES}/batches"), 404)["type"] == "not_found_error"
    assert "can only be" in error_of(served.http.post(f"{RESPONSES}/resp_1/cancel"), 404)["message"]


def test_an_overlong_request_id_is_refused(served):
    assert error_of(served.post(CHAT, body_for(CHAT), "x" * 257), 400)["code"] == "invalid_request_id"
