"""The route that parses the page's Markdown."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from server.harness import PATIENCE, error_of

from spurdog.server.ui import markdown, markdown_route

ROUTE = "/static/markdown"
LINK = {"href": "https://a.test/", "target": "_blank", "rel": "noopener noreferrer"}


def parsed(served, text):
    response = served.http.post(ROUTE, content=text)
    assert response.status_code == 200, response.text
    return response.json()


def test_each_block_comes_with_its_first_line(served):
    assert parsed(served, "# A\n\n3. *b*\nc\n\n---\n```py x\n<d>\n") == {
        "blocks": [
            ["h3", {}, ["A"]],
            ["ol", {"start": "3"}, [["li", {}, [["em", {}, ["b"]], ["br", {}, []], "c"]]]],
            ["hr", {}, []],
            ["pre", {"data-language": "py"}, ["<d>"]],
        ],
        "lines": [0, 2, 5, 6],
    }


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "[a](JavaScript:b) <javascript:b> [a](data:text/html,b) [a](//a.test) [a](/metrics)",
        "![a](data:image/png;base64,AA) ![a](/metrics)",
        "[1]: https://a.test/",
    ],
)
def test_html_and_unsafe_links_stay_text(served, text):
    assert parsed(served, text)["blocks"] == [["p", {}, [text]]]


@pytest.mark.parametrize("text", ["![a](https://a.test/)", "[![a](https://b.test/)](https://a.test/)"])
def test_an_image_is_only_a_link(served, text):
    assert parsed(served, text)["blocks"] == [["p", {}, [["a", LINK, ["a"]]]]]


@pytest.mark.parametrize("text", [">" * 40 + "a", "- " * 40 + "a", "[" * 99, "*a " * 99 + " a*" * 99])
def test_deep_nesting_is_refused_and_not_cut_short(served, text):
    assert "nested" in error_of(served.http.post(ROUTE, content=text), 422)["message"]


@pytest.mark.parametrize(
    ("limit", "value", "message"), [("MAX_CPU_SECONDS", 0, "to parse"), ("MAX_ELEMENTS", 5, "elements")]
)
def test_a_costly_text_is_refused(served, monkeypatch, limit, value, message):
    monkeypatch.setattr(markdown, limit, value)
    assert message in error_of(served.http.post(ROUTE, content="a|b\n-|-\nc\nd"), 422)["message"]


def test_the_size_limit_is_exact(served):
    assert parsed(served, "a" * 131_072)["lines"] == [0]
    assert "131,072" in error_of(served.http.post(ROUTE, content="a" * 131_073), 413)["message"]


def test_a_slow_parse_holds_up_no_other_route_and_the_queue_is_bounded(served, monkeypatch):
    finish = threading.Event()
    monkeypatch.setattr(markdown, "parse", lambda text: finish.wait(PATIENCE))
    with ThreadPoolExecutor(count := markdown_route.MAX_PENDING + 1) as pool:
        replies = [pool.submit(served.http.post, ROUTE, content="a") for _ in range(count)]
        try:
            error_of(next(as_completed(replies)).result(), 429)
            assert served.http.get("/health").status_code == 200
        finally:
            finish.set()
    assert [reply.result().status_code for reply in replies].count(200) == count - 1
