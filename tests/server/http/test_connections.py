"""Clients that stall, send odd requests, or come in their hundreds."""

import gzip
import json
import socket

import pytest
from server.harness import CHAT, COMPLETIONS, PATIENCE, ROUTES, body_for, error_of, outcome, wait_until

from spurdog.server.http import connections, handler, wire, writing

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


def connect(served, data=b""):
    connection = socket.create_connection(("127.0.0.1", served.port), PATIENCE)
    connection.sendall(data)
    return connection


def read_to_the_end(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def test_a_request_that_never_finishes_arriving_is_closed(served, monkeypatch):
    monkeypatch.setattr(connections, "READ_SECONDS", 1)
    served.gate.shut()
    slow_reply = served.send(COMPLETIONS, body_for(COMPLETIONS))
    silent, *partial = (connect(served, data) for data in (b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{"))
    second = connect(served, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert b"200 OK" in second.recv(1000)
    second.sendall(HEAD)
    assert read_to_the_end(silent) == b""
    for each in (*partial, second):
        assert b"HTTP/1.1 408 Request Timeout" in read_to_the_end(each)
    served.gate.open()
    with slow_reply:
        assert b"200 OK" in slow_reply.recv(1000)


def test_an_endless_header_is_refused(served):
    with connect(served, HEAD + b"Cookie: " + b"a" * (connections.MAX_HEADER_BYTES + 1)) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")
    assert served.http.get("/health", headers={"Cookie": "a" * 60_000}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", ["write", "request"])
def test_a_reply_that_is_never_read_is_cut_off(start, monkeypatch, stream, limit):
    served = start()
    if limit == "write":
        monkeypatch.setattr(connections, "WRITE_SECONDS", 1)
    else:
        monkeypatch.setattr(handler, "FLUSH_SECONDS", 0.1)
        served.app.state.request_tracker.timeout = 1.5
    with served.send(COMPLETIONS, body_for(COMPLETIONS, stream=stream, max_tokens=300, logprobs=100, n=4)):
        wait_until(lambda: served.llm.stats().generated_tokens)
        wait_until(
            lambda: not served.server.server_state.connections and not served.server.server_state.tasks
        )
    served.wait_for_prompts(0)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_large_reply_is_the_same_in_pieces_of_any_size(served, monkeypatch, route):
    options = (
        {"logprobs": 20, "echo": True} if route == COMPLETIONS else {"logprobs": True, "top_logprobs": 20}
    )
    body = body_for(route, n=2, cache_salt="a", **options)
    whole = served.post(route, body)
    monkeypatch.setattr(writing, "MAX_PIECE_CHARS", 50)
    pieces = served.post(route, body)
    assert "content-length" in whole.headers and pieces.headers["transfer-encoding"] == "chunked"
    assert pieces.json()["choices"] == whole.json()["choices"]
    assert outcome(served.post(route, body | {"n": 1, "stream": True})) == outcome(
        served.post(route, body | {"n": 1})
    )


def test_a_reply_too_large_to_hold_is_refused_but_streams(served, monkeypatch):
    monkeypatch.setattr(handler, "MAX_REPLY", 1000)
    body = body_for(COMPLETIONS, max_tokens=400, logprobs=100)
    assert error_of(served.post(COMPLETIONS, body), 400)["code"] == "reply_too_large"
    assert outcome(served.post(COMPLETIONS, body | {"stream": True}))[1] == "length"


@pytest.mark.parametrize("route", ROUTES)
def test_an_offer_to_upgrade_is_answered_in_http_1(served, route):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    for stream in (False, True):
        body = body_for(route, stream=stream)
        assert outcome(served.http.post(route, json=body, headers=headers)) == outcome(
            served.post(route, body)
        )


def test_a_client_that_offered_to_upgrade_is_still_seen_to_leave(served):
    served.gate.shut()
    data = json.dumps(body_for(COMPLETIONS)).encode()
    head = (
        HEAD
        + b"X-Request-Id: h2\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n" % len(data)
    )
    with connect(served, head + data):
        served.wait_for_prompts(1)
    wait_until(lambda: not served.in_flight("h2"))


@pytest.mark.parametrize(("headers", "status"), [({"Content-Encoding": "gzip"}, 415), ({}, 400)])
def test_a_compressed_body_is_refused_by_name(served, headers, status):
    for route in (*ROUTES, "/tokenize"):
        reply = served.http.post(route, content=gzip.compress(b"{}"), headers=headers)
        assert "gzip" in error_of(reply, status)["message"]


@pytest.mark.parametrize(("item", "words"), [("0", "values"), ("[]", "lists and objects")])
def test_a_body_with_too_many_values_is_refused_before_it_is_parsed(served, item, words):
    count = (wire.MAX_VALUES if item == "0" else wire.MAX_CONTAINERS) + 2
    reply = served.http.post(COMPLETIONS, content='{"x": [' + f"{item}," * count)
    assert words in error_of(reply, 413)["message"]


@pytest.mark.parametrize("piece", [1, 2, 3, 7])
def test_commas_and_brackets_in_strings_are_not_values(monkeypatch, piece):
    body = json.dumps(["a\\", '",[{\\",', {"\\\\,": [1]}, "[[[,,,"]).encode()
    for name, value in (("_SCAN_BYTES", piece), ("MAX_VALUES", 3), ("MAX_CONTAINERS", 3)):
        monkeypatch.setattr(wire, name, value)
    wire._check_value_count(body)
    for more in (b",", b"["):
        with pytest.raises(wire.APIError):
            wire._check_value_count(body + more)


def test_among_many_requests_a_streams_tokens_merge_and_none_is_lost(served, monkeypatch):
    body = body_for(COMPLETIONS, max_tokens=30, temperature=0, return_token_ids=True)
    expected = served.http.post(COMPLETIONS, json=body).json()["choices"][0]["token_ids"]
    monkeypatch.setattr(handler, "MANY_REQUESTS", 0)
    monkeypatch.setattr(handler, "CHUNK_SECONDS", 1.5)
    served.gate.shut()
    with served.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as reply:
        for _ in range(20):
            served.gate.step()
        served.gate.open()
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    chunks = [event["choices"][0]["token_ids"] for event in events]
    assert [token for chunk in chunks for token in chunk] == expected and len(chunks) < 8
