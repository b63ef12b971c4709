"""What TRL, SGLang's trainers and lm-evaluation-harness send."""

import pytest
from checkpoints import CHATML, TINY, random_tensors, write_checkpoint
from fastapi.testclient import TestClient
from server.harness import (
    CHAT,
    COMPLETIONS,
    EOS,
    MESSAGES,
    RESPONSES,
    body_for,
    error_of,
    events_of,
    wait_until,
)

import spurdog

ROLLOUT = {"max_tokens": 40, "temperature": 0.7, "top_k": 50, "seed": 1, "n": 2, "logit_bias": {EOS: 4}}
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    tensors = {name: -each for name, each in random_tensors(TINY).items()}
    return write_checkpoint(tmp_path_factory.mktemp("new"), tensors=tensors)


@pytest.fixture
def trained(start):
    return start(app={"allow_weight_updates": True})


def test_a_rollout_has_its_ids_its_eos_and_processed_logprobs(served):
    options = ROLLOUT | {"include_eos": True, "logprobs_mode": "processed_logprobs"}
    prompt = served.llm.tokenize_chat("Hello")
    result = served.llm.generate(prompt, **options)
    text = served.post(COMPLETIONS, {"prompt": [prompt], "logprobs": 0, **options, **AS_IDS}).json()
    messages = [{"role": "user", "content": "Hello"}]
    chat = served.post(
        CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 1, **options, **AS_IDS}
    ).json()
    for expected, plain, said in zip(
        [result, *result.alternatives], text["choices"], chat["choices"], strict=True
    ):
        names, entries = [f"token_id:{token}" for token in expected.token_ids], said["logprobs"]["content"]
        assert (
            plain["token_ids"] == said["token_ids"] == expected.token_ids and names[-1] == f"token_id:{EOS}"
        )
        assert plain["logprobs"]["tokens"] == [each["token"] for each in entries] == names
        assert (
            plain["logprobs"]["token_logprobs"] == [each["logprob"] for each in entries] == expected.logprobs
        )
        assert all(each["top_logprobs"][0]["token"].startswith("token_id:") for each in entries)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_prompt_logprobs_come_in_vllms_format(served, route, stream):
    response = served.post(route, body_for(route, prompt_logprobs=2, return_token_ids=True, stream=stream))
    reply = events_of(response.text)[0] if stream else response.json()
    holder = reply if route == CHAT else reply["choices"][0]
    prompt, (first, *found) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    expected = served.llm.generate(prompt, max_tokens=0, prompt_logprobs=100)
    assert first is None
    for token, entries, top in zip(prompt[1:], found, expected.prompt_top_logprobs, strict=True):
        assert entries.keys() == {str(each) for each in (token, top[0][0], top[1][0])}
        assert entries[str(token)]["decoded_token"] == served.llm.token_text(token)
        ranks = {str(each): (rank, logprob) for rank, (each, logprob) in enumerate(top, 1)}
        for name, entry in entries.items():
            assert (entry["rank"], entry["logprob"]) == ranks[name] if name in ranks else entry["rank"] > 100


def test_echo_and_prompt_logprobs_each_get_their_own_number_of_alternatives(served):
    body = body_for(COMPLETIONS, echo=True, logprobs=0, prompt_logprobs=5)
    [choice] = served.post(COMPLETIONS, body).json()["choices"]
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} == {1}
    assert {len(top) for top in choice["prompt_logprobs"][1:]} <= {5, 6}


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_token_lists_and_stop_strings_work_on_every_route(served, route):
    options = {"allowed_token_ids": list(b"xyz"), "bad_words": ["x", "yy", "zz"], "temperature": 1, "seed": 0}
    body = body_for(route, **options, stop="yzy", include_stop_str_in_output=True)
    assert 'yzy"' in served.post(route, body).text.replace('"stop_reason":"yzy"', "").replace('ce":"yzy"', "")


@pytest.mark.parametrize(
    ("route", "body", "within"),
    [
        *(
            (route, body_for(route, temperature=1), None)
            for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
        ),
        ("/completion", {"prompt": "Hi", "n_predict": 8, "ignore_eos": True}, None),
        ("/api/generate", {"prompt": "Hi", "stream": False, "options": {"num_predict": 8}}, "options"),
    ],
)
def test_an_unseeded_reply_says_how_to_get_it_again(served, route, body, within):
    def said(reply):
        parts = [each["content"] for each in reply.get("output", [])]
        return [reply.get(name) for name in ("choices", "content", "response")], parts

    first, other = (served.post(route, body).json() for _ in range(2))
    seed = {"seed": first["seed"]}
    again = served.post(route, body | ({within: body[within] | seed} if within else seed)).json()
    assert said(again) == said(first) and again["seed"] == first["seed"] != other["seed"]
    assert first["system_fingerprint"] == served.llm.fingerprint.id


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_a_list_returns_its_own_seed(served, stream):
    body = body_for(COMPLETIONS, temperature=1, return_token_ids=True)
    response, seeds, tokens = (
        served.post(COMPLETIONS, body | {"prompt": ["Hello"] * 2, "stream": stream}),
        {},
        {},
    )
    for chunk in events_of(response.text) if stream else [response.json()]:
        assert chunk["system_fingerprint"] == served.llm.fingerprint.id
        for choice in chunk["choices"]:
            seeds.setdefault(choice["index"], (chunk if stream else choice).get("seed"))
            tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
    assert tokens[0] != tokens[1]
    for index, seed in seeds.items():
        assert (
            served.post(COMPLETIONS, body | {"seed": seed}).json()["choices"][0]["token_ids"] == tokens[index]
        )


def test_the_version_and_the_models_spell_the_fingerprint_out(served):
    version, [model] = served.http.get("/version").json(), served.http.get("/v1/models").json()["data"]
    [own] = version["models"]
    assert version["version"] == spurdog.__version__ and own["fingerprint"] == model["fingerprint"]
    assert own["system_fingerprint"] == model["system_fingerprint"] == served.llm.fingerprint.id
    parts = [own["fingerprint"][name] for name in ("weights", "layouts", "kernels", "kv_cache_dtype")]
    assert parts == [served.llm.details.digest, ["int8-g32-hadamard"], served.llm.info.kernels, "auto"]


def test_tokenizer_info_has_an_eos_that_tokenizes_to_its_id(served, start, tmp_path):
    info = served.http.get("/tokenizer_info").json()
    assert info == {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": None, "chat_template": CHATML}
    body = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert served.post("/tokenize", body).json()["tokens"] == [EOS]
    (write_checkpoint(tmp_path) / "tokenizer_config.json").write_text("{}")
    assert start(tmp_path).http.get("/tokenizer_info").json() == info | {"chat_template": None}


@pytest.mark.parametrize(
    "route", ["update_weights_from_disk", "pause", "pause_generation", "reset_prefix_cache"]
)
def test_a_trainers_routes_need_the_flag(served, route):
    assert "--allow-weight-updates" in error_of(served.post(f"/{route}", {}), 403)["message"]
    assert not served.llm.is_paused and f"/{route}" not in served.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("pause", "resume"), [("/pause", "/resume"), ("/pause_generation", "/continue_generation")]
)
def test_a_trainer_pauses_updates_and_resumes(trained, start, new_model, later, pause, resume):
    body = body_for(COMPLETIONS, logprobs=1)
    expected = start(new_model).post(COMPLETIONS, body).json()
    trained.gate.shut()
    cut = later(trained.post, COMPLETIONS, body)
    trained.gate.step(2)
    pausing = later(trained.http.post, pause)
    assert cut.result().json()["choices"][0]["stop_reason"] == "cancelled"
    trained.gate.open()
    assert pausing.result().status_code == 200 and trained.http.get("/is_paused").json() == {
        "is_paused": True
    }
    held = later(trained.post, COMPLETIONS, body | {"stream": True})
    trained.wait_for_prompts(1)
    done = trained.post(
        "/update_weights_from_disk", {"model_path": str(new_model), "weight_version": "7"}
    ).json()
    assert done["success"] and not held.done() and trained.http.get("/health").status_code == 200
    assert trained.http.post(resume).status_code == 200
    chunks = events_of(held.result().text)
    found = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
    assert found == expected["choices"][0]["logprobs"]["token_logprobs"]
    assert chunks[0]["system_fingerprint"] == done["system_fingerprint"] == expected["system_fingerprint"]
    assert trained.http.get("/version").json()["models"][0]["weight_version"] == "7"


def test_a_pause_can_wait_for_the_requests_in_flight(trained, later):
    trained.gate.shut()
    running = later(trained.post, COMPLETIONS, body_for(COMPLETIONS))
    trained.gate.step(2)
    pausing = later(trained.http.post, "/pause?mode=wait&clear_cache=false")
    wait_until(lambda: trained.llm.is_paused)
    assert not pausing.done()
    trained.gate.open()
    assert pausing.result().status_code == 200 and running.result().json()["usage"]["completion_tokens"] == 8


def test_the_prefix_cache_can_be_reset(trained):
    def cached():
        reply = trained.post(COMPLETIONS, body_for(COMPLETIONS, "x" * 40)).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    assert trained.http.post("/reset_prefix_cache").json() == {"success": True} and cached() == 0


def test_what_cant_be_done_is_refused_and_changes_nothing(trained, new_model, tmp_path):
    before, path = trained.llm.fingerprint, {"model_path": str(new_model)}
    for body, says in [
        ({"model_path": str(tmp_path), "keep_pause": True}, "no config.json"),
        ({"model_path": "a\0b"}, "no folder"),
        ({}, "model_path"),
        (path | {"flush_cache": False}, "never reused"),
        (path | {"load_format": "dummy"}, "load_format"),
    ]:
        response = trained.post("/update_weights_from_disk", body)
        assert (response.status_code, response.json()["success"]) == (400, False)
        assert says in response.json()["message"]
    for route in ("/pause?mode=keep", "/pause?mode=later", "/reset_prefix_cache?reset_external=true"):
        error_of(trained.http.post(route), 400)
    assert trained.llm.fingerprint == before and not trained.llm.is_paused
    assert trained.post("/update_weights_from_disk", path | {"keep_pause": True}).json()["success"]
    assert trained.llm.is_paused and "/pause" in trained.http.get("/openapi.json").json()["paths"]


def test_among_several_models_an_update_names_one(tiny_model, new_model):
    with spurdog.LLM(tiny_model, threads=1) as a, spurdog.LLM(tiny_model, threads=1) as b:
        app = spurdog.create_app({"a": a, "b": b}, allow_weight_updates=True, default_model="a")
        client, before = TestClient(app, "http://localhost"), a.fingerprint
        statuses = [
            client.post(
                "/update_weights_from_disk", json={"model_path": str(new_model), "model": name}
            ).status_code
            for name in (None, "typo", "b")
        ]
        assert statuses == [400, 404, 200] and a.fingerprint == before != b.fingerprint
