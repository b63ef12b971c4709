"""Images through each protocol's own client."""

import base64

import ollama
import pytest
from server.harness import CHAT, MESSAGES, RESPONSES, error_of
from vision_models import encoded, picture, write_vision_model

DATA = base64.b64encode(encoded(picture())).decode()
URL, QUESTION = f"data:image/png;base64,{DATA}", "What is it?"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
GREEDY = {"extra_body": {"ignore_eos": True, "temperature": 0}, "model": "any"}


@pytest.fixture
def vision(start, tmp_path):
    return start(write_vision_model(tmp_path / "model", "idefics3"))


def bodies(url):
    parts = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        "/tokenize": {"type": "image", "image": url},
    }
    return {
        route: {"input" if route == RESPONSES else "messages": [{"role": "user", "content": [part]}]}
        for route, part in parts.items()
    }


def test_each_protocol_gives_the_librarys_answer(vision):
    expected = vision.llm.chat(QUESTION, images=[picture()], max_tokens=6, temperature=0, ignore_eos=True)

    def user(image, kind="text"):
        return [{"role": "user", "content": [image, {"type": kind, "text": QUESTION}]}]

    chat = vision.openai.chat.completions.create(
        messages=user({"type": "image_url", "image_url": {"url": URL}}), max_tokens=6, **GREEDY
    )
    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    response = vision.openai.responses.create(input=user(image, "input_text"), max_output_tokens=6, **GREEDY)
    message = vision.anthropic.messages.create(messages=user(BLOCK), max_tokens=6, **GREEDY)
    assert [chat.choices[0].message.content, response.output_text, message.content[0].text] == [
        expected.text
    ] * 3
    counted = vision.anthropic.messages.count_tokens(model="any", messages=user(BLOCK))
    assert counted.input_tokens == chat.usage.prompt_tokens == expected.usage.prompt_tokens


def test_a_tools_result_may_have_an_image(vision):
    def anthropic(*blocks):
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
        messages = [
            {"role": role, "content": [each]} for role, each in (("assistant", use), ("user", result))
        ]
        usage = vision.anthropic.messages.create(messages=messages, max_tokens=1, **GREEDY).usage
        return usage.input_tokens + usage.cache_read_input_tokens

    def responses(*parts):
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        items = [call, {"type": "function_call_output", "call_id": "a", "output": list(parts)}]
        return vision.openai.responses.create(input=items, max_output_tokens=1, **GREEDY).usage.input_tokens

    tokens = len(vision.llm.tokenize_chat("a", images=[picture()])) - len(vision.llm.tokenize_chat("a"))
    text, image = {"type": "text", "text": "Here"}, {"type": "input_image", "image_url": URL}
    assert anthropic(text, BLOCK) - anthropic(text) == responses(text, image) - responses(text) == tokens


def test_no_route_reaches_a_file_or_a_host_and_a_bad_image_is_a_400(vision, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(picture()))
    cases = {
        str(path): "must be a data URI",
        path.as_uri(): "--allowed-local-media-path",
        f"{vision.url}/icon.svg": "--allowed-media-domains",
        URL[:200]: "truncated or damaged",
    }
    for url, message in cases.items():
        for route, body in bodies(url).items():
            assert message in error_of(vision.post(route, body), 400)["message"]
    body = {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]}
    assert "no file_id" in error_of(vision.post(RESPONSES, body), 400)["message"]


def test_an_image_sent_to_a_text_model_is_a_clear_400(served):
    for route, body in bodies(URL).items():
        assert (
            "is an image, but this model takes only text"
            in error_of(served.post(route, body), 400)["message"]
        )


def test_ollamas_client_gives_the_librarys_answer(vision):
    expected = vision.llm.chat(QUESTION, images=[picture()], max_tokens=6, temperature=0).text
    client, options = ollama.Client(vision.url, trust_env=False), {"temperature": 0, "num_predict": 6}
    message = {"role": "user", "content": QUESTION, "images": [encoded(picture())]}
    assert client.chat("any", [message], options=options).message.content == expected
    assert client.generate("any", QUESTION, images=[DATA], options=options).response == expected
    assert "vision" in client.show("any").capabilities
