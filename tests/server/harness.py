"""A real server on loopback, whose engine a test can advance one step at a time."""

import json
import math
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace

import anthropic
import httpx
import openai

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
"""Each generating route but Shortfin's. One added here gets the tests of cancelling and failing."""
CHAT_ROUTES = (CHAT, RESPONSES, MESSAGES)
PATIENCE = 60.0
"""Only turns a hang into a failure."""
EOS = 258


def name_on(route, option):
    """What a route calls one of chat's fields."""
    names = {
        RESPONSES: {"max_tokens": "max_output_tokens", "messages": "input"},
        MESSAGES: {"stop": "stop_sequences"},
    }
    return names.get(route, {}).get(option, option)


def body_for(route, text="Hello", /, **options):
    prompt = {"prompt": text} if route == COMPLETIONS else {"messages": [{"role": "user", "content": text}]}
    if route == MESSAGES and isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    body = {**prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, **options}
    return {name_on(route, name): value for name, value in body.items()}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.002)


def events_of(text):
    """The JSON events of a whole stream, which must end properly."""
    assert text.endswith("\n\n")
    blocks = [block for block in text.split("\n\n") if block and not block.startswith((":", "event: ping"))]
    if blocks[-1] == "data: [DONE]":
        return [json.loads(block.removeprefix("data: ")) for block in blocks[:-1]]
    events = [json.loads(block.split("\ndata: ")[1]) for block in blocks]
    assert [block.split("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    ends = {"message_stop", "error", "response.completed", "response.incomplete", "response.failed"}
    assert events[-1]["type"] in ends
    return events


def outcome(response):
    """Chat's (text, finish reason, stop reason) for a reply with one choice, from any route."""
    assert response.status_code == 200, response.text
    streamed = response.headers["content-type"].startswith("text/event-stream")
    replies = events_of(response.text) if streamed else [response.json()]
    if response.url.path.endswith(RESPONSES):
        return _response_outcome(replies, streamed)
    if response.url.path.endswith(MESSAGES):
        return _message_outcome(replies, streamed)
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert [choice for choice in choices if choice["finish_reason"]] == choices[-1:]
    text = "".join(
        choice["text"] if "text" in choice else choice["delta" if streamed else "message"]["content"]
        for choice in choices
    )
    return text, choices[-1]["finish_reason"], choices[-1]["stop_reason"]


def _response_outcome(replies, streamed):
    reply = replies[-1]["response"] if streamed else replies[0]
    [item] = reply["output"]
    text = item["content"][0]["text"]
    if streamed:
        assert [event["sequence_number"] for event in replies] == list(range(len(replies)))
        assert "".join(event.get("delta", "") for event in replies) == text
    return text, {"completed": "stop", "incomplete": "length"}[reply["status"]], reply["stop_reason"]


def _message_outcome(replies, streamed):
    end = replies[-2]["delta"] if streamed else replies[0]
    parts = [event["delta"] for event in replies[:-2] if "delta" in event] if streamed else end["content"]
    reasons = {"end_turn": "stop", "stop_sequence": "stop"}
    reason = (reasons | dict.fromkeys(["max_tokens", "model_context_window_exceeded"], "length"))[
        end["stop_reason"]
    ]
    detail = "cancelled" if end.get("cancelled") else end["stop_sequence"]
    return "".join(part["text"] for part in parts), reason, detail


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json().get("type") == ("error" if MESSAGES in response.url.path else None)
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["message"]
    return error


class Gate:
    """Stands in front of the real executor. While it is shut, a planned step waits in it."""

    def __init__(self, llm):
        self.executor = llm._engine._executor
        self._submit, self.executor.submit = self.executor.submit, self._gated
        self._changed = threading.Condition()
        self._permits = math.inf
        self._waiting = False
        self.script = iter(())
        """Fields to overwrite in the next sampled tokens, since a random model can't be told what to say."""
        self.error = None

    def say(self, tokens):
        self.script = iter([{"token": token} for token in tokens])

    def shut(self):
        self._permit(0)

    def open(self):
        self._permit(math.inf)

    def step(self, count=1):
        """Lets `count` steps run, and returns once the one after them is waiting."""
        self._permit(count)
        wait_until(lambda: not self._permits and self._waiting)

    def _permit(self, count):
        with self._changed:
            self._permits = count
            self._changed.notify()

    def _gated(self, batch):
        with self._changed:
            self._waiting = True
            self._changed.wait_for(lambda: self._permits)
            self._waiting = False
            self._permits -= 1
        if self.error:
            raise self.error
        rows = self._submit(batch).result()
        scripted = [[replace(each, **next(self.script, {})) for each in row] for row in rows]
        return SimpleNamespace(result=lambda: scripted)


class Served:
    """A running server, and each way to call it."""

    def __init__(self, llm, gate, server, port, prefix):
        self.llm, self.gate, self.server, self.port, self.prefix = llm, gate, server, port, prefix
        self.url = url = f"http://127.0.0.1:{port}{prefix}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url,
            api_key="unused",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )

    def post(self, route, body, request_id=None):
        headers = {"X-Request-Id": request_id} if request_id else {}
        return self.http.post(route, content=json.dumps(body), headers=headers)

    def send(self, route, body, request_id="raw"):
        """Sends a request on a raw socket with a small window, and returns the socket unread."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        head = (
            f"POST {self.prefix}{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Request-Id: {request_id}\r\n"
            f"Content-Length: {len(data)}\r\n\r\n"
        )
        connection.sendall(head.encode() + data)
        return connection

    def in_flight(self, request_id):
        return self.post(COMPLETIONS, {}, request_id).status_code == 409

    def wait_for_prompts(self, count):
        wait_until(lambda: (stats := self.llm.stats()).running + stats.waiting == count)


@contextmanager
def serving(llm, gate, server, prefix=""):
    """Runs a uvicorn server on a thread."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # Quick to fill, for slow readers.
        served = Served(llm, gate, server, listener.getsockname()[1], prefix)
        served.thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        served.thread.start()
        try:
            yield served
        finally:
            gate.open()
            served.http.close()
            served.openai.close()
            if "anthropic" in vars(served):
                served.anthropic.close()
            server.should_exit = True
            served.thread.join(PATIENCE)
    assert not served.thread.is_alive()
