import numpy as np
import ollama
import pytest
from embedders import write_case
from encoders import write_encoder
from fastapi.testclient import TestClient
from langchain_ollama import OllamaEmbeddings
from server.harness import CHAT, body_for, error_of, wait_until

from spurdog import ConfigError, create_app

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["one", "and two", "a third"]
BODIES = {EMBEDDINGS: {"input": TEXTS * 200}, RERANK: {"query": "q", "documents": TEXTS * 200}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = {EMBEDDINGS: "roberta", RERANK: "roberta reranker"}
    return {route: write_encoder(tmp_path_factory.mktemp("encoder"), name) for route, name in names.items()}


def test_the_openai_client_gets_the_librarys_vectors(start, models):
    served = start(models[EMBEDDINGS])
    rows, ids = served.llm.embed(TEXTS), [served.llm.tokenize(text) for text in TEXTS]

    def vectors(given, **options):
        reply = served.openai.embeddings.create(model=served.llm.name, input=given, **options)
        assert reply.system_fingerprint == served.llm.fingerprint.id
        assert [item.index for item in reply.data] == list(range(len(reply.data)))
        return np.array([item.embedding for item in reply.data], np.float32), reply.usage.prompt_tokens

    for given, wanted, tokens in (
        (TEXTS, rows, 23),
        (ids, rows, 23),
        ("one", rows[:1], 5),
        (ids[0], rows[:1], 5),
    ):
        found, used = vectors(given, encoding_format="float")
        assert np.array_equal(found, wanted) and used == tokens
    assert np.array_equal(vectors(TEXTS, dimensions=8, encoding_format="float")[0], rows[:, :8])
    # The client asks for base64 by default, though its strict mode knows only floats.
    served.openai._strict_response_validation = False
    assert np.array_equal(vectors(TEXTS)[0], rows)
    [item] = served.post(EMBEDDINGS, {"input": "one", "encoding_format": "base64"}).json()["data"]
    assert isinstance(item["embedding"], str)


def test_rerank_gives_the_librarys_order(start, models):
    served = start(models[RERANK])
    wanted = [
        {"index": each.index, "relevance_score": each.score, "document": {"text": TEXTS[each.index]}}
        for each in served.llm.rerank("q", TEXTS)
    ]
    reply = served.post(RERANK, {"query": "q", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}).json()
    assert (reply["results"], reply["usage"]["total_tokens"]) == (wanted, 32)
    reply = served.post(RERANK, {"query": "q", "documents": TEXTS, "top_n": 1, "return_documents": False})
    assert reply.json()["results"] == [{name: wanted[0][name] for name in ("index", "relevance_score")}]


def test_a_causal_lm_that_reranks_also_chats(start, tmp_path):
    served = start(write_case(tmp_path, "Qwen3-Reranker"))
    results = served.post(RERANK, {"query": "q", "documents": TEXTS}).json()["results"]
    wanted = [(each.index, each.score) for each in served.llm.rerank("q", TEXTS)]
    assert [(each["index"], each["relevance_score"]) for each in results] == wanted
    assert served.post(CHAT, body_for(CHAT)).status_code == 200


@pytest.mark.parametrize("route", BODIES)
def test_bad_bodies_are_refused_by_field(start, models, route):
    served, field = start(models[route]), "input" if route == EMBEDDINGS else "documents"
    bad = [(field, value) for value in ([], [None], {"a": 1}, [[-1]], ["a" * 99], ["a"] * 2049)]
    bad += [("truncate", "yes"), ("truncate_prompt_tokens", 0), ("normalize", False), ("stream", True)]
    bad += [("dimensions", 49), ("encoding_format", "int8")] if route == EMBEDDINGS else [("top_n", -1)]
    for name, value in bad:
        assert error_of(served.post(route, BODIES[route] | {name: value}), 400)["param"] == name
    assert served.post(route, BODIES[route] | {field: ["a" * 99], "truncate": True}).status_code == 200
    [other] = BODIES.keys() - {route}
    for wrong, body in ((other, BODIES[other]), (CHAT, body_for(CHAT))):
        assert route in error_of(served.post(wrong, body), 400)["message"]


@pytest.mark.parametrize("route", BODIES)
def test_a_client_that_leaves_ends_the_work(start, models, route):
    served = start(models[route])
    served.gate.shut()
    with served.send(route, BODIES[route]):
        wait_until(lambda: served.llm.stats().running)
    wait_until(lambda: not served.in_flight("raw"))
    served.gate.open()
    served.wait_for_prompts(0)
    assert (served.llm.stats().drops, served.llm.stats().steps) == (1, 1)


def test_a_stopped_request_gives_no_partial_answer(start, models, later):
    served = start(models[EMBEDDINGS])
    served.gate.shut()
    reply = later(served.post, EMBEDDINGS, BODIES[EMBEDDINGS], "mine")
    served.wait_for_prompts(600)
    assert served.post("/v1/requests/mine/cancel", {}).status_code == 200
    assert error_of(reply.result(), 409)["code"] == "request_cancelled"


def test_draining_finishes_what_is_in_flight_and_refuses_the_rest(start, models, later):
    served = start(models[EMBEDDINGS])
    served.gate.shut()
    reply = later(served.post, EMBEDDINGS, BODIES[EMBEDDINGS])
    served.wait_for_prompts(600)
    served.app.state.request_tracker.start_draining()
    assert error_of(served.post(EMBEDDINGS, {"input": "a"}), 503)["code"] == "shutting_down"
    served.gate.open()
    assert len(reply.result().json()["data"]) == 600


def test_ids_from_another_tokenizer_are_refused_with_langchains_way_out(start, models):
    served = start(models[EMBEDDINGS])
    ours = served.llm.tokenize("one")
    for given in ([[15339, 1917]], [ours, ours[1:-1]], ours[:-1]):
        error = error_of(served.post(EMBEDDINGS, {"input": given}), 400)
        assert "check_embedding_ctx_length=False" in error["message"] and error["param"] == "input"
    assert served.llm.embed(ours[1:-1]).any()


def test_each_task_finds_its_only_model_and_long_texts_can_be_cut(served, start, models):
    embedder, reranker, long = start(models[EMBEDDINGS]).llm, start(models[RERANK]).llm, "ab" * 60
    llms = {"embedder": embedder, "chat": served.llm, "reranker": reranker}

    def vector(http, **fields):
        return http.post(EMBEDDINGS, json={"input": long, **fields}).json()["data"][0]["embedding"]

    with TestClient(create_app(dict(reversed(llms.items())), auto_truncate=True)) as http:
        assert vector(http) == embedder.embed(long, truncate=True).tolist()
        assert vector(http, truncate_prompt_tokens=6) == embedder.embed("abab").tolist()
        assert error_of(http.post(EMBEDDINGS, json={"input": long, "truncate": False}), 400)
        assert http.post(CHAT, json=body_for(CHAT)).json()["model"] == "chat"
        body = {"query": "q", "documents": [long, "b"]}
        ranked = [http.post(path, json=body).json()["results"] for path in (RERANK, "/rerank", "/v2/rerank")]
        assert len(ranked[0]) == 2 and ranked == ranked[:1] * 3
    with TestClient(create_app(llms, default_model="chat")) as http:
        assert http.post(CHAT, json=body_for(CHAT, model="claude-haiku")).json()["model"] == "chat"
        assert vector(http, model="text-embedding-3-small", input="a") == embedder.embed("a").tolist()
    with TestClient(create_app({"chat": served.llm, "a": embedder, "b": embedder})) as http:
        assert "a, b" in error_of(http.post(EMBEDDINGS, json={"input": "a"}), 400)["message"]
    with pytest.raises(ConfigError, match="'absent', is not served"):
        create_app(llms, default_model="absent")


def test_ollamas_clients_get_the_librarys_vectors(start, models):
    served, long = start(models[EMBEDDINGS]), "a" * 99
    rows, client = served.llm.embed([*TEXTS, long], truncate=True), ollama.Client(served.url, trust_env=False)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert np.allclose(client.embed("any", [*TEXTS, long]).embeddings, unit, atol=1e-6)
    assert client.embeddings("any", "one").embedding == rows[0].tolist()
    assert client.embed("any", []).embeddings == [] and client.show("any").capabilities == ["embedding"]
    assert len(client.embed("any", "one", dimensions=8).embeddings[0]) == 8
    with pytest.raises(ollama.ResponseError, match="context"):
        client.embed("any", long, truncate=False)
    chain = OllamaEmbeddings(model="any", base_url=served.url, client_kwargs={"trust_env": False})
    assert np.allclose(chain.embed_documents(TEXTS), unit[:3], atol=1e-6)
