"""Stop strings end the answer and not the reasoning, in linear time and with memory that replies share."""

import gc
import random
import re
import tracemalloc

import pytest
from text import toys
from text.families import ASK, TEMPLATES, TOOLS, make_processor, output_format_of, read
from text.work import grows_linearly, work

from spurdog.api.requests import chat_request
from spurdog.core.step import SampledToken
from spurdog.engine.output.reply import Reply
from spurdog.text.parsing.parser import OutputParser
from spurdog.text.processor import TextProcessor
from spurdog.text.tokenizer.detokenizer import Detokenizer

WORST = [*("ab" + "c" * 4000 + str(n) for n in range(255)), "a" * 4095 + "b"]
PROMPT = [1] * 4000


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """With tags that are tokens, with tags that are spelt out, and with newlines that are byte tokens."""
    made = {
        kind: make_processor(tmp_path_factory.mktemp("stops"), TEMPLATES["hermes"], kind == "tokens")
        for kind in ("tokens", "text")
    }
    folder = toys.write(tmp_path_factory.mktemp("stops"), "mistral")
    (folder / "chat_template.jinja").write_text("{# <think> #}{{ messages[0].content }}")
    return {**made, "bytes": TextProcessor(folder)}


def tokens_of(processor, text):
    return processor.encode(f"!{text}", False)[len(processor.encode("!", False)) :]


@pytest.mark.parametrize("kind", ["tokens", "text", "bytes"])
@pytest.mark.parametrize(
    ("reply", "stop", "reasoning", "content", "stops"),
    [
        ("\n\n<think>\na\n\nb\n</think>\n\nc\n\nd", "\n\n", "a\n\nb", "c", True),
        ("<think>a</think>\n\n\nb", "\n", "a", "", True),
        ("<think>a</think>\n\nb", "\nb", "a", "b", False),
        ("<think>a</think>b", "ab", "a", "b", False),
        ("<think>a</think>b<", "<", "a", "b", True),
        ("<think>a\n\nb", "\n\n", "a\n\nb", "", False),
        ("\n\nb", "\n\n", "", "", True),
        ("\n", "\n", "", "", True),
        ("<thing", "th", "", "<", True),
        ("<think>a</think>b", "</think>", "a", "", True),
        ("<think>a</think>b", "</think", "a", "", True),
        ("<think>a</think>\n\nb", "</think>\n", "a", "", True),
        ("<think>a</think>b", "<think>", "", "", True),
        ("<think>a<tool_call>b</think>c<tool_call>d", "<tool_call>", "a<tool_call>b", "c", True),
    ],
)
def test_a_stop_ends_only_the_answer_unless_it_names_a_tag(
    kinds, kind, reply, stop, reasoning, content, stops
):
    processor = kinds[kind]
    output = read(processor, output_format_of(processor, tools=TOOLS), tokens_of(processor, reply), stop=stop)
    assert (output.reasoning_content, output.text) == (reasoning, content)
    assert output.stop_reason == (stop if stops else None)


def test_reasoning_that_the_prompt_opened_is_not_stopped(kinds):
    processor = kinds["tokens"]
    output_format = output_format_of(processor, chat_template_kwargs={"think": True})
    output = read(processor, output_format, processor.encode("a.b</think>c.d"), stop=".")
    assert (output.reasoning_content, output.text) == ("a.b", "c")


def naive(text, stops, start, first_end):
    """The text before a stop and the stop, when text comes a character at a time."""
    for end in range(max(start, first_end) + 1, len(text) + 1):
        if found := [stop for stop in stops if text[start:end].endswith(stop)]:
            return text[start : end - len(max(found, key=len))], max(found, key=len)
    return text[start:], None


@pytest.mark.parametrize("kind", ["tokens", "text", "bytes"])
def test_random_stops_end_where_a_naive_search_of_the_answer_ends(kinds, kind):
    processor, rng, stopped = kinds[kind], random.Random(0), 0
    output_format = output_format_of(processor)

    def some(most):
        return "".join(rng.choices("xxy\né", k=rng.randint(1, most)))

    for _ in range(700):
        thought = f"<think>{some(8)}</think>" if rng.random() < 0.6 else ""
        text, stops = thought + some(20), [some(5) for _ in range(rng.randint(1, 4))]
        tokens = tokens_of(processor, text)
        least = 0 if thought or "é" in text else rng.randrange(len(tokens) + 1)
        start = re.match(r"<think>.*</think>\n{0,2}|", text, re.S).end()
        output = read(processor, output_format, tokens, stop=stops, min_tokens=least)
        assert (output.text, output.stop_reason) == naive(text, stops, start, least), (text, stops, least)
        assert output.reasoning_content == thought[7:-8].strip("\n")
        stopped += output.stop_reason is not None
    assert 200 < stopped < 600


def test_exactly_what_may_start_a_stop_is_held(kinds):
    rng = random.Random(1)
    for _ in range(500):
        stops = ["".join(rng.choices("ab", k=rng.randint(4, 9))) for _ in range(rng.randint(1, 6))]
        detokenizer, text, sent = kinds["text"].detokenizer([], stops), "", ""
        for char in rng.choices("aab", k=30):
            text, sent = text + char, sent + detokenizer.push(ord(char))
            if detokenizer.stopped:
                break
            starts = range(len(text) + 1)
            assert sent == text[: next(n for n in starts if any(stop.startswith(text[n:]) for stop in stops))]


@pytest.mark.parametrize("tail", ["b", "x", "xab" + "c" * 4000 + "7"], ids=["long", "none", "after a miss"])
def test_the_longest_stops_still_match(kinds, tail):
    processor, text = kinds["text"], "a" * 5000 + tail
    output = read(processor, output_format_of(processor), list(text.encode()), stop=WORST)
    stop = next((stop for stop in WORST if text.endswith(stop)), "")
    assert (output.text, output.stop_reason) == (text.removesuffix(stop), stop or None)


def replies(processor, count, **options):
    request = chat_request(processor, None, ASK, options)
    return lambda: [
        Reply(PROMPT, request.params, 10**6, processor, request.output_format) for _ in range(count)
    ]


def say(reply, text):
    for token in text.encode():
        reply.append(SampledToken(token, 0.0, ()))


@pytest.mark.parametrize("char", "abx")
def test_no_token_costs_much_more_with_the_worst_stops_than_with_a_few(kinds, char):
    def lines(stops):
        [reply] = replies(kinds["tokens"], 1, stop=stops)()
        say(reply, "a" * 4000)
        return work(lambda: say(reply, char))[0]

    assert lines(WORST) < 10 * lines(["aaaz", "zb"])


@pytest.mark.parametrize("text", ["a", " ", "\n", "<think>\n", "<tool_call>", '<tool_call>{"a": [', "{"])
@pytest.mark.parametrize("start", ["", "<think>x"])
def test_a_reply_takes_linear_work_whatever_it_repeats(kinds, start, text):
    make = replies(kinds["text"], 1, stop=["a" * 20 + "b", "\n!"], tools=TOOLS)
    assert grows_linearly(lambda n: say(make()[0], start + text * (n // len(text))), 80)


def test_a_waiting_reply_is_small_whatever_its_request_holds(kinds):
    make = replies(kinds["tokens"], 128, stop=WORST, stop_token_ids=[*range(4096)], tools=TOOLS)
    tracemalloc.start()
    try:
        made = make()
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size < 1000 * len(made) and 4095 in made[0].end_ids


@pytest.mark.parametrize("end", [Reply.cancel, lambda reply: say(reply, "!")])
def test_a_finished_reply_lets_go_of_its_detokenizer_and_parser(kinds, end):
    def alive():
        return sum(isinstance(each, Detokenizer | OutputParser) for each in gc.get_objects())

    [reply], before = replies(kinds["tokens"], 1, stop="!", tools=TOOLS)(), (gc.collect(), alive())[1]
    say(reply, "Hi")
    assert alive() > before
    end(reply)
    assert alive() == before and reply.since(0).text == "Hi"
