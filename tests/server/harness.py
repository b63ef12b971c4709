"""A real server on loopback, whose engine a test can advance one step at a time."""

import json
import math
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import httpx
import openai

from spurdog.core.step import StepResult

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ROUTES = (CHAT, COMPLETIONS)
"""Each OpenAI route. One added here and to `body_for` gets the tests of cancelling and failing."""
PATIENCE = 60.0
"""Only turns a hang into a failure."""


def body_for(route, text="Hello", **options):
    prompt = {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}
    return {**prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, **options}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.002)


def events_of(text):
    """The JSON events of a whole stream, which must end properly."""
    *events, done = [block for block in text.split("\n\n") if block and not block.startswith(":")]
    assert done == "data: [DONE]" and text.endswith("\n\n")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def outcome(response):
    """(text, finish reason, stop reason) of a reply with one choice, from either route, streamed or not."""
    assert response.status_code == 200, response.text
    streamed = response.headers["content-type"].startswith("text/event-stream")
    replies = events_of(response.text) if streamed else [response.json()]
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert [choice for choice in choices if choice["finish_reason"]] == choices[-1:]
    text = "".join(
        choice["text"] if "text" in choice else choice["delta" if streamed else "message"]["content"]
        for choice in choices
    )
    return text, choices[-1]["finish_reason"], choices[-1]["stop_reason"]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["message"]
    return error


class Gate:
    """Stands in front of the real executor. While it is shut, a planned step waits in it."""

    def __init__(self, llm):
        self.executor = llm._engine._executor
        self._run, self.executor.run = self.executor.run, self._gated
        self._changed = threading.Condition()
        self._permits = math.inf
        self._waiting = False
        self.script = iter(())
        """Fields to overwrite in the next choices, since a random model can't be asked to say things."""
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
        rows = self._run(batch).choices
        return StepResult([[replace(choice, **next(self.script, {})) for choice in row] for row in rows])


class Served:
    """A running server, and each way to call it."""

    def __init__(self, llm, gate, server, port, prefix):
        self.llm, self.gate, self.server, self.port, self.prefix = llm, gate, server, port, prefix
        url = f"http://127.0.0.1:{port}{prefix}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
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
            server.should_exit = True
            served.thread.join(PATIENCE)
    assert not served.thread.is_alive()
