"""The kinds of tool and block that Codex and Claude Code send, through the stock clients."""

import json
import random
from itertools import pairwise

import openai
import pytest
from fastapi.testclient import TestClient
from server.harness import EOS, MESSAGES, RESPONSES, error_of
from server.tools import ANSWERING, ANTHROPIC_TOOLS, QUESTION, RESPONSES_TOOLS

import spurdog
from spurdog.server.protocols.responses.tools import CustomInput

PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": r'start: "begin\n" /[a-c"]{1,4}/ "\nend"'},
}
SKY = {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": RESPONSES_TOOLS}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def calling(name, **arguments):
    return [*f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>".encode(), EOS]


def respond(agent, said, items, **fields):
    agent.gate.say(said)
    with agent.openai.responses.stream(model="any", input=items, **fields) as stream:
        return list(stream), stream.get_final_response()


def test_a_custom_tool_is_held_to_its_grammar_and_streams_its_text(agent):
    ask = {
        "tools": [PATCH],
        "tool_choice": {"type": "custom", "name": "patch"},
        "reasoning": {"effort": "none"},
    }
    events, response = respond(agent, [], [QUESTION], **ask)
    [call] = response.output
    first, body, last = call.input.split("\n")
    assert (call.type, first, last) == ("custom_tool_call", "begin", "end") and set(body) <= set('abc"')
    assert "".join(each.delta for each in events if each.type.endswith("_input.delta")) == call.input
    assert "lark grammar" in agent.prompt and "pattern" not in agent.prompt
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    respond(agent, ANSWERING, [QUESTION, call.model_dump(exclude_none=True), result])
    assert f"{json.dumps({'input': call.input})}}}</tool_call><|im_end|><|im_start|>tool" in agent.prompt


def test_an_input_streams_whole_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('a"\\\n\té😀u', k=12))
        arguments, reader = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5), CustomInput()
        cuts = [0, *sorted(rng.sample(range(len(arguments)), 12)), None]
        assert "".join(reader.push(arguments[start:end]) for start, end in pairwise(cuts)) == text


def test_a_namespaces_call_comes_back_under_it(agent):
    _, response = respond(agent, calling("sky.now"), [QUESTION], tools=[SKY, *RESPONSES_TOOLS])
    [call] = response.output
    assert (call.namespace, call.name) == ("sky", "now") and "About the sky." in agent.prompt
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    respond(agent, ANSWERING, [result], previous_response_id=response.id, tools=[SKY])
    assert '<tool_call>{"name": "sky.now"' in agent.prompt


def test_tools_that_a_search_finds_leave_the_prompt_before_them_cached(agent):
    items = [{"type": "additional_tools", "role": "developer", "tools": [SEARCH]}, QUESTION]
    deferred = [{**each, "defer_loading": True} for each in RESPONSES_TOOLS]
    _, response = respond(agent, calling("tool_search", query="sky"), items, tools=deferred)
    [call], before = response.output, agent.prompt
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "sky"}) and "weather" not in before
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [SKY]}
    items += [call.model_dump(exclude_none=True), found]
    _, response = respond(agent, calling("sky.now"), items, tools=deferred)
    assert agent.prompt.startswith(before) and '{"name": "sky.weather"' in agent.prompt
    assert response.output[0].namespace == "sky"


def test_a_hosted_tool_is_left_out_with_a_warning_unless_it_is_demanded(agent, caplog):
    hosted = {"type": "web_search"}
    _, response = respond(agent, ANSWERING, "Hi", tools=[hosted, *RESPONSES_TOOLS])
    assert response.output_text == "Cold." and "web_search" not in agent.prompt
    assert [(each.levelname, "web_search" in each.message) for each in caplog.records] == [("WARNING", True)]
    for choice in (hosted, "required"):
        body = {"input": "Hi", "tools": [hosted], "tool_choice": choice}
        assert "demands web_search" in error_of(agent.post(RESPONSES, body), 400)["message"]


def test_a_stored_response_is_fetched_continued_and_deleted(agent):
    responses = agent.openai.responses

    def say(**fields):
        agent.gate.say(ANSWERING)
        return responses.create(model="any", **fields)

    first = say(input="One", instructions="Be brief.")
    second = say(input="Two", previous_response_id=first.id)
    assert responses.retrieve(second.id) == second and second.previous_response_id == first.id
    responses.delete(first.id)
    say(input="Three", previous_response_id=second.id)
    continued, user = agent.prompt, [{"role": "user", "content": text} for text in ("One", "Two", "Three")]
    reference = {"type": "item_reference", "id": second.output[0].id}
    unstored = say(input=[user[0], *first.output, user[1], reference, user[2]], store=False)
    assert agent.prompt == continued
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            say(input="More", previous_response_id=gone.id)


def test_the_store_forgets_what_was_used_least_recently(served):
    def ask(http, padding, **fields):
        return http.post(
            RESPONSES, json={"input": [{**QUESTION, "note": "x" * padding}], "max_output_tokens": 1, **fields}
        )

    with TestClient(spurdog.create_app(served.llm, response_store_size=1)) as http:
        ids = []
        for _ in range(4):
            ids.append(ask(http, 300_000).json()["id"])
            http.get(f"{RESPONSES}/{ids[0]}")
        assert [http.get(f"{RESPONSES}/{each}").status_code for each in ids] == [200, 404, 200, 200]
        assert ask(http, 2**20).json()["store"] is False
        assert error_of(ask(http, 2**20, store=True), 400)["param"] == "store"


def test_a_tool_reference_loads_a_deferred_tool_and_leaves_the_prompt_before_it_cached(agent):
    tools = [ANTHROPIC_TOOLS[1], {**ANTHROPIC_TOOLS[0], "defer_loading": True}]
    messages = [QUESTION, {"role": "system", "content": "Mind the date."}]

    def say(said, **fields):
        agent.gate.say(said)
        return agent.anthropic.messages.create(
            model="any", max_tokens=200, tools=tools, messages=messages, **fields
        )

    first, before = say(calling("now"), extra_body={"thinking": {"type": "adaptive"}}), agent.prompt
    assert "weather" not in before
    reference = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": [reference]}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = say(calling("weather", city="Oslo"))
    assert agent.prompt.startswith(before) and '{"name": "weather", "description": "查天气"' in agent.prompt
    assert second.content[0].name == "weather" and second.usage.cache_read_input_tokens > 0

    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "now"}}
    messages.append({"role": "system", "content": [removal]})
    assert (
        say([], tool_choice={"type": "any", "disable_parallel_tool_use": True}).content[0].name == "weather"
    )
    reference["tool_name"] = "absent"
    body = {"tools": tools, "messages": [{"role": "user", "content": [result]}]}
    assert "not in tools" in error_of(agent.post(MESSAGES, body), 400)["message"]
