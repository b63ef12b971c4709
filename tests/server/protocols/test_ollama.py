"""Ollama's routes, through its own client and LangChain's."""

import json
from typing import Literal

import ollama
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM
from pydantic import BaseModel
from server.harness import EOS, wait_until
from server.tools import ANSWERING, CALLING, CALLS, CHAT_TOOLS, QUESTION, check_second_prompt

CHAT, GENERATE = "/api/chat", "/api/generate"


class Verdict(BaseModel):
    answer: Literal["yes", "no"]


def client_of(served):
    return ollama.Client(served.url, trust_env=False)


def joined(chunks):
    """A stream as one reply. Only its last chunk is done."""
    chunks = list(chunks)
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    parts, message = [chunk.message for chunk in chunks], chunks[-1].message.model_copy()
    message.content = "".join(part.content for part in parts)
    message.thinking = "".join(part.thinking or "" for part in parts)
    message.tool_calls = [call for part in parts for call in part.tool_calls or ()]
    return chunks[-1].model_copy(update={"message": message})


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_takes_two_turns(agent, stream):
    def turn(said):
        agent.gate.say(said)
        reply = client_of(agent).chat("hf.co/a/b:Q4_K_M", messages, tools=CHAT_TOOLS, stream=stream)
        return joined(reply) if stream else reply

    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    first = turn(CALLING)
    assert (first.message.thinking, first.message.content) == ("Two tools.", "Looking.")
    assert [(call.function.name, call.function.arguments) for call in first.message.tool_calls] == CALLS
    assert (first.model, first.done_reason) == ("hf.co/a/b:Q4_K_M", "stop")
    assert (first.prompt_eval_count, first.eval_count) == (len(agent.prompt_ids), len(CALLING) - 1)
    assert first.total_duration >= first.eval_duration + first.prompt_eval_duration
    results = [("weather", "-3"), ("now", "noon")]
    messages += [
        first.message,
        *({"role": "tool", "tool_name": name, "content": text} for name, text in results),
    ]
    assert turn(ANSWERING).message.content == "Cold."
    check_second_prompt(agent.prompt, ["call_2_0", "call_2_1"])


def test_a_call_that_is_cut_short_is_not_given_as_a_call(agent):
    agent.gate.say(CALLING)
    options = {"num_predict": bytes(CALLING[:-1]).index(b"slo")}
    reply = client_of(agent).chat("any", [QUESTION], tools=CHAT_TOOLS, options=options)
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


def test_options_and_ollamas_defaults_give_the_librarys_reply(served):
    defaults = {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "repeat_last_n": 64,
        "seed": 3,
        "max_tokens": 30,
    }
    for options, ours in [
        ({"num_ctx": 99999, "num_gpu": 99, "mirostat": 0}, {}),
        ({"temperature": 2, "top_k": 5.0, "min_p": 0.1}, {"temperature": 2, "top_k": 5, "min_p": 0.1}),
        ({"repeat_penalty": 0.5, "repeat_last_n": 2}, {"repetition_penalty": 0.5, "repeat_last_n": 2}),
    ]:
        expected = served.llm.chat("Hi", **defaults | ours)
        options |= {"seed": 3, "num_predict": 30}
        reply = client_of(served).generate("any", "Hi", options=options, logprobs=True, top_logprobs=2)
        assert (reply.response, [each.logprob for each in reply.logprobs]) == (
            expected.text,
            expected.logprobs,
        )
        assert reply.context == expected.prompt_token_ids + expected.token_ids


def test_the_servers_defaults_win_over_ollamas(start):
    served = start(override_generation_config={"temperature": 0, "max_tokens": 9})
    assert client_of(served).generate("any", "Hi").response == served.llm.chat("Hi").text


def test_generate_takes_a_system_prompt_a_context_or_a_raw_prompt(agent):
    def prompt(**fields):
        agent.gate.say(ANSWERING)
        *_, prompt.last = chunks = list(client_of(agent).generate("any", "Hi", stream=True, **fields))
        assert "".join(chunk.response for chunk in chunks) == "Cold."
        return agent.prompt

    assert prompt(raw=True) == prompt(template="{{ .Prompt }}") == "Hi" and prompt.last.context is None
    assert prompt(think=False).endswith("<think></think>") and prompt(think="low").endswith(":low")
    first = prompt(system="Be brief.")
    assert first.startswith("<|im_start|>system:Be brief.")
    assert (
        prompt(context=prompt.last.context)
        == f"{first}Cold.<|im_start|>user:Hi<|im_end|><|im_start|>assistant:"
    )


def test_the_oldest_turns_go_when_a_chat_is_too_long(agent):
    messages = [{"role": "system", "content": "Be brief."}]
    for n in range(9):
        messages += [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "x" * 400}]
    agent.gate.say(ANSWERING)
    assert client_of(agent).chat("any", [*messages, QUESTION]).message.content == "Cold."
    assert agent.prompt.startswith("<|im_start|>system:Be brief.<|im_end|><|im_start|>user:Q6")
    assert (
        "context is 2,048"
        in agent.post(CHAT, {"messages": [*messages, QUESTION], "truncate": False}).json()["error"]
    )


def test_the_model_is_listed_and_shown(agent):
    client, name = client_of(agent), agent.llm.name
    [listed], [loaded], shown = client.list().models, client.ps().models, client.show(name)
    assert (listed.model, listed.details.family, loaded.context_length) == (name, "llama", 2048)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    layer = 72 * (2 * 144 + 2 * 48 + 3 * 100 + 2)
    assert shown.modelinfo["general.parameter_count"] == 2 * layer + 2 * 300 * 72 + 72
    assert client.pull(name).status == "success" and agent.http.get("/api/version").json()["version"]
    assert (client.chat(name).done_reason, client.generate(name, keep_alive=0).done_reason) == (
        "load",
        "unload",
    )


def test_langchain_chats_calls_tools_and_gets_structured_output(agent):
    settings = {"model": "any", "base_url": agent.url, "client_kwargs": {"trust_env": False}}
    model, history = ChatOllama(**settings, reasoning=True).bind_tools(CHAT_TOOLS), [HumanMessage("Weather?")]
    agent.gate.say(CALLING)
    first = model.invoke(history)
    assert [(call["name"], call["args"]) for call in first.tool_calls] == CALLS
    history += [first, *(ToolMessage("fine", tool_call_id=call["id"]) for call in first.tool_calls)]
    agent.gate.say(ANSWERING)
    assert "".join(chunk.content for chunk in model.stream(history)) == "Cold."
    assert ChatOllama(**settings, reasoning=False).with_structured_output(Verdict).invoke("Hi").answer
    agent.gate.say([*b"Hot. END more", EOS])
    assert OllamaLLM(**settings, stop=[" END"]).invoke("Hi") == "Hot."


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"options": {"mirostat": 2}}, "options.mirostat"),
        (CHAT, {"options": {"repeat_penalty": 0}}, "repeat_penalty must be"),
        (CHAT, {"options": {"num_predict": "many"}}, "options.num_predict"),
        (CHAT, {"think": True}, "does not support thinking"),
        (CHAT, {"format": "yaml"}, "format"),
        (CHAT, {"keep_alive": "soon"}, "keep_alive"),
        (CHAT, {"messages": [{"role": "user", "images": ["AAAA"]}]}, "only text"),
        (GENERATE, {"template": "{{ .System }}"}, "template"),
        (GENERATE, {"raw": True, "system": "a"}, "system"),
        (GENERATE, {"context": [999]}, "not a token id"),
        (GENERATE, {"suffix": "a"}, "no tokens for filling"),
        ("/api/embed", {"input": "a"}, "not embed"),
        ("/api/copy", {}, "Not Found"),
    ],
)
def test_a_refusal_has_ollamas_shape(served, route, fields, words):
    response = served.post(route, {"messages": [QUESTION], "prompt": "Hi", **fields})
    assert response.is_client_error and words in response.json()["error"]


def test_a_stream_ends_when_its_client_leaves_and_reports_a_failure(start):
    served = start()
    served.gate.shut()
    with served.send(GENERATE, {"prompt": "Hi"}):
        served.wait_for_prompts(1)
    wait_until(lambda: not served.in_flight("raw"))
    served.gate.open()
    served.wait_for_prompts(0)
    assert served.llm.stats().drops == 1
    served.gate.error = RuntimeError("broken")
    assert "broken" in json.loads(served.post(GENERATE, {"prompt": "Hi"}).text)["error"]
