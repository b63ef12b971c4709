"""The flags for adapters and images, on real processes."""

import re

import httpx
import openai
import pytest
from adapters import write_adapter
from cli.hub import mock_hub
from vision_models import encoded, picture, write_vision_model

from spurdog import LLM, ConfigError, create_app

GREEDY = {"max_tokens": 6, "temperature": 0}


def url_of(server):
    lines = (line.decode() for line in server.stderr)
    return next(found[1] for line in lines if (found := re.match("Serving on (.*)", line)))


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("lora"), tiny_model, seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def answers(tiny_model, adapters):
    with LLM(tiny_model, loras=dict(zip("ab", adapters, strict=True))) as llm:
        found = [llm.chat("Hello", lora=lora, **GREEDY).text for lora in (None, "a", "b")]
    assert len(set(found)) == 3
    return found


def test_adapters_are_listed_chosen_loaded_and_unloaded(spawn, tiny_model, adapters, answers):
    with mock_hub(adapters[0]) as hub:
        flags = "--lora", "a=acme/lora", "--allow-lora-updates", "--port=0"
        url = url_of(spawn("serve", f"base={tiny_model}", *flags, env=hub.env))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def ask(model):
        reply = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": "Hello"}], **GREEDY
        )
        assert reply.model == model
        return reply.choices[0].message.content

    def post(action, **body):
        return httpx.post(f"{url}/v1/{action}_lora_adapter", json=body)

    assert (
        post("load", lora_name="b", lora_path=str(adapters[1])).text
        == "Success: LoRA adapter 'b' added successfully."
    )
    assert [(each.id, each.parent) for each in client.models.list()] == [
        ("base", None),
        ("a", "base"),
        ("b", "base"),
    ]
    assert client.models.retrieve("b").parent == "base"
    assert list(map(ask, ("base", "a", "b"))) == answers
    for name, path in (
        ("b", adapters[0]),
        ("base", adapters[0]),
        ("c", "/nowhere"),
        ("c", "a\0b"),
        ("c", tiny_model),
    ):
        assert post("load", lora_name=name, lora_path=str(path)).status_code == 400
    assert post("load", lora_name="b", lora_path=str(adapters[0]), load_inplace=True).status_code == 200
    assert ask("b") == answers[1]
    assert [post("unload", lora_name="b").status_code for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError, match="This server has: base, a"):
        ask("b")


def test_an_adapter_on_the_hub_is_served_with_its_base_and_updates_need_the_flag(spawn, adapters, answers):
    with mock_hub(adapters[1]) as hub:
        url = url_of(spawn("serve", "acme/lora", "--port=0", env=hub.env))
    body = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], **GREEDY}
    assert (
        httpx.post(f"{url}/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
        == answers[2]
    )
    refusal = httpx.post(
        f"{url}/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(adapters[0])}
    )
    assert refusal.status_code == 403 and "--allow-lora-updates" in refusal.text


def test_run_takes_an_adapter(command, tiny_model, adapters, answers):
    status, out, _ = command(
        "run", tiny_model, "Hello", "--lora", adapters[0], "--max-tokens=6", "--temperature=0"
    )
    assert (status, out) == (0, f"{answers[1]}\n")


@pytest.mark.exhaustive
def test_run_takes_an_image_from_a_model_on_the_hub(command, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(picture()))
    with LLM(folder := write_vision_model(tmp_path / "model", "idefics3")) as llm:
        expected = llm.chat("Hello", images=[path], **GREEDY).text
    with mock_hub(folder) as hub:
        flags = "--image", path, "--max-tokens=6", "--temperature=0"
        assert command("run", "acme/vision", "Hello", *flags, env=hub.env)[:2] == (0, f"{expected}\n")


def test_serve_opens_images_in_the_named_folder(spawn, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(picture()))
    flags = "--allowed-local-media-path", tmp_path, "--mm-processor-kwargs", '{"do_image_splitting": false}'
    url = url_of(spawn("serve", write_vision_model(tmp_path / "model", "idefics3"), *flags, "--port=0"))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": path.as_uri()}}]}]
    assert httpx.post(f"{url}/tokenize", json={"messages": messages}).json()["tokens"].count(259) == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "m", "--lora", "a=x", "--lora", "a=y"], "Two models are named 'a'"),
        (["serve", "m", "n", "--lora", "a=x"], "--lora is for one model"),
        (["serve", "m", "--allow-lora-updates", "--replicas=2"], "only one of them"),
        (["serve", "m", "--mm-processor-kwargs", "{max_pixels: 1}"], "single quotes"),
    ],
)
def test_mistakes_are_explained(command, arguments, message):
    status, _, err = command(*arguments)
    assert status == 2 and message in " ".join(err.split())


def test_an_app_refuses_settings_that_it_could_not_honour(tiny_model, adapters):
    with LLM(tiny_model) as llm, pytest.raises(ConfigError, match="enable_lora=True"):
        create_app(llm, allow_lora_updates=True)
    with LLM(tiny_model, loras={"a": adapters[0]}) as llm, pytest.raises(ConfigError, match="both named 'a'"):
        create_app({"a": llm})
