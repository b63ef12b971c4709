import os
import socket
import uuid

import httpx
import psutil
import pytest
from cli.router.cluster import CHAT, Cluster, chat, opening, until

KEY = "open-sesame"
COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"


@pytest.fixture(scope="module")
def running(endless_chat_model, tmp_path_factory):
    with Cluster() as cluster, socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        env = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
        env |= {"SPURDOG_API_KEY": KEY, "HTTP_PROXY": f"http://127.0.0.1:{dead_proxy.getsockname()[1]}"}
        log = tmp_path_factory.mktemp("cluster") / "log"
        yield cluster.start(endless_chat_model, log, "--max-context=100000", key=KEY, env=env)


@pytest.fixture
def cluster(running):
    running.wait_until_idle()
    return running


def test_turns_of_a_conversation_go_to_the_replica_that_holds_their_prefix(cluster):
    first, second = opening(), opening()
    with cluster.endless_stream(first) as (_, one), cluster.endless_stream(second) as (_, other):
        assert one is not other
    cluster.wait_until_idle()
    # Not in turn, so that round robin would fail.
    for messages, home in [(first, one), (first, one), (second, other), (first, one), (second, other)]:
        before = home.metric("prompt_tokens_total")
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
        usage = chat(cluster.client, messages)["usage"]
        until(lambda: not home.metric("requests_running"))  # noqa: B023
        assert home.metric("prompt_tokens_total") - before == usage["prompt_tokens"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= len(messages[0]["content"])


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_work_on_the_replica(cluster, stream):
    body = {"messages": opening(), "ignore_eos": True, "stream": stream}
    request = cluster.client.build_request("POST", CHAT, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    before = sum(replica.metric("generation_tokens_total") for replica in cluster.replicas)
    with socket.create_connection((request.url.host, request.url.port)) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n".encode() + request.content)
        until(lambda: any(replica.metric("requests_running") for replica in cluster.replicas))
    until(lambda: not any(replica.metric("kv_pages_used") for replica in cluster.replicas))
    assert sum(replica.metric("generation_tokens_total") for replica in cluster.replicas) - before < 90_000


def test_a_seeded_request_gives_the_same_text_on_either_replica_and_through_the_router(cluster):
    messages = opening()

    def text(client, seed):
        return chat(client, messages, seed=seed, max_tokens=40)["choices"][0]["message"]["content"]

    one, other = (replica.client for replica in cluster.replicas)
    assert text(one, 7) == text(other, 7) == text(cluster.client, 7) != text(cluster.client, 8)


def test_bad_requests_do_not_shut_a_replica_out(cluster):
    messages = opening()
    for _ in range(25):
        reply = cluster.client.post(CHAT, json={"messages": messages, "logit_bias": {"999999": 1}})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logit_bias")
    chat(cluster.client, messages)


def test_the_routes_that_pass(cluster):
    def status(route, **body):
        # After a 404 the router may close the connection, so none is reused.
        headers = {"Connection": "close"}
        return cluster.client.post(route, json={"model": "any"} | body, headers=headers).status_code

    assert status("/v1/completions", prompt="Hi", max_tokens=2) == 200
    assert status("/v1/responses", input="Hi", max_output_tokens=16) == 200
    assert status("/api/chat", messages=opening()) == 404
    assert status("/v1/messages", messages=opening(), max_tokens=2) == 404


def cached_tokens(cluster, route, text, **fields):
    """Read from the replicas, since it is their cache that a salt must divide."""

    def hits():
        cluster.wait_until_idle()
        return sum(replica.metric("prefix_hit_tokens_total") for replica in cluster.replicas)

    body = {
        CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
        COMPLETIONS: {"prompt": text, "max_tokens": 1},
        RESPONSES: {"input": text, "max_output_tokens": 16, "store": False},
    }[route]
    before = hits()
    reply = cluster.client.post(route, json={"model": "any"} | body | fields)
    assert reply.status_code == 200, reply.text
    return hits() - before


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_a_salt_in_metadata_passes_the_router_and_is_not_logged(cluster, route):
    text, salts = uuid.uuid4().hex * 3, ["first-salt", "second-salt", "first-salt"]
    hits = [cached_tokens(cluster, route, text, metadata={"cache_salt": salt}) > 0 for salt in salts]
    assert hits == [False, False, True]
    assert not any(salt in cluster.log.read_text() for salt in salts)


@pytest.mark.parametrize(("route", "dropped"), [(CHAT, True), (COMPLETIONS, False), (RESPONSES, True)])
def test_a_top_level_salt_is_dropped_only_where_the_warning_says(cluster, route, dropped):
    """If a new router forwards it, correct the warning and docs/scaling.md."""
    text = uuid.uuid4().hex * 3
    assert cached_tokens(cluster, route, text, cache_salt="first-salt") == 0
    assert (cached_tokens(cluster, route, text, cache_salt="second-salt") > 0) == dropped
    assert "drops cache_salt from chat and Responses" in cluster.log.read_text()


def test_flags_reach_the_replicas(cluster):
    for replica in cluster.replicas:
        assert replica.client.get("/v1/models").json()["data"][0]["max_model_len"] == 100_000


def test_the_key_guards_the_router_and_the_replicas_and_is_on_no_command_line(cluster):
    for client in [cluster.client, *(replica.client for replica in cluster.replicas)]:
        body = {"messages": opening(), "max_tokens": 1}
        assert httpx.post(client.base_url.join(CHAT), json=body, trust_env=False).status_code == 401
    assert not any(KEY in word for child in cluster.children for word in child.cmdline())


def test_another_origin_may_not_use_the_router(cluster):
    asked = {"Origin": "http://elsewhere.test", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in cluster.client.options(CHAT, headers=asked).headers


def test_the_router_listens_on_loopback_alone(cluster):
    listeners = [each for each in cluster.router.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [each.laddr.ip for each in listeners] == ["127.0.0.1"] * 2
