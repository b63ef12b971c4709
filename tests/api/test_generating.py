import asyncio
import gc
import io
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import SPECIALS, TINY, write_checkpoint

from spurdog import LLM, ConfigError, GenerationStatus, RequestError, Usage
from spurdog.text.tokenizer.vocabulary import Vocabulary

FIXED = {"max_tokens": 24, "ignore_eos": True, "seed": 1}


def test_a_result_describes_its_reply(llm):
    result = llm.generate("Hello", top_logprobs=3, **FIXED | {"temperature": 0})
    assert (result.finish_reason, result.usage) == ("length", Usage(5, 24, 0))
    assert result.text == str(result) == llm.detokenize(result.token_ids)
    assert list(zip(result.token_ids, result.logprobs, strict=True)) == [
        top[0] for top in result.top_logprobs
    ]
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.kv_pages_used) == (0, 0, 0)
    assert stats.generated_tokens == stats.steps == 24
    assert stats.kv_pages_total * llm.info.kv_page_tokens >= llm.max_context + 16 * 1024


def test_a_list_of_text_and_ids_is_batched_and_keeps_its_order_and_its_twins(llm):
    prompts = ["one", list(b"two"), "one", np.array(list(b"three"))]
    results = llm.generate(prompts, **FIXED)
    assert llm.stats().steps == 24
    assert results == [llm.generate(text, **FIXED) for text in ("one", "two", "one", "three")]
    assert llm.generate(["one"], **FIXED) == results[:1]


@pytest.mark.parametrize("terminal", [True, False])
def test_a_list_shows_progress_only_on_a_terminal(llm, monkeypatch, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    results = llm.generate(["a", "b"], **FIXED)
    assert asyncio.run(llm.agenerate(["a", "b"], **FIXED)) == results
    assert [len(result.token_ids) for result in results] == [24, 24]
    assert "48 tokens" in screen.getvalue() if terminal else not screen.getvalue()


def test_every_way_of_asking_gives_the_same_reply_inside_a_running_loop(llm):
    messages = [{"role": "user", "content": "Hi"}]
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"

    async def ask():
        return [
            llm.chat("Hi", **FIXED).text,
            llm.chat(messages, **FIXED).text,
            (await llm.achat(messages, **FIXED)).text,
            (await llm.agenerate(prompt, **FIXED)).text,
            "".join(llm.stream(prompt, **FIXED)),
            "".join(llm.stream_chat("Hi", **FIXED)),
            "".join([delta async for delta in llm.stream(prompt, **FIXED)]),
            "".join([delta async for delta in llm.stream_chat(messages, **FIXED)]),
            "".join(outputs[0].text for outputs in llm.submit(prompt, **FIXED)),
            "".join([outputs[0].text async for outputs in llm.submit_chat("Hi", **FIXED)]),
        ]

    assert set(asyncio.run(ask())) == {llm.generate(prompt, **FIXED).text}


def test_many_threads_each_get_their_solo_reply(llm):
    def ask(number):
        result = llm.generate(f"thread {number}", **FIXED)
        return result.token_ids, result.logprobs

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(32))) == [ask(number) for number in range(32)]


def test_threads_that_share_a_handle_get_each_token_once(llm):
    handle = llm.submit("shared", **FIXED | {"max_tokens": 200})
    with ThreadPoolExecutor(4) as pool:
        reads = [outputs[0] for part in pool.map(list, [handle] * 4) for outputs in part]
    reads.sort(key=lambda output: output.usage.completion_tokens)
    [whole] = handle.read_all()
    assert [token for output in reads for token in output.generated_ids] == whole.generated_ids
    assert [output.finish_reason for output in reads] == [None] * (len(reads) - 1) + ["length"]
    assert (handle.read(), handle.get_status()) == ({}, GenerationStatus.FINISHED)


@pytest.mark.parametrize(
    ("prompt", "options", "says"),
    [
        ("a", {"max_token": 1}, "Did you mean max_tokens"),
        ("a", {"temperature": "hot"}, "temperature must be"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        (["a", ""], {}, "empty"),
        (None, {}, "must be text"),
        ([1, -1], {}, "not a token id"),
        ([TINY["vocab_size"]], {}, "not a token id"),
        ("a" * 512, {}, "512 tokens but this model's context is 512"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(llm, prompt, options, says):
    with pytest.raises(RequestError, match=says):
        llm.generate(prompt, **options)
    assert llm.generate("a", **FIXED).usage.completion_tokens == llm.stats().steps


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "tpu"},
        {"threads": 0},
        {"max_context": 513},
        {"kv_cache_tokens": 10**15},
        {"weights": "int3"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tiny_model, settings):
    with pytest.raises(ConfigError):
        LLM(tiny_model, **settings)


def test_a_reply_runs_to_the_context_and_one_that_cannot_fit_the_cache_is_refused(tiny_model):
    with LLM(tiny_model, threads=1, max_context=50) as llm:
        result = llm.generate("abc", ignore_eos=True)
        assert (result.finish_reason, result.usage.total_tokens) == ("length", 50)
    with (
        LLM(tiny_model, threads=1, kv_cache_tokens=64) as llm,
        pytest.raises(RequestError, match="can't fit"),
    ):
        llm.submit("abc", max_tokens=400)


def test_a_seed_fixes_the_reply_and_no_seed_does_not(llm):
    def draw(seed):
        return tuple(llm.generate("a", **FIXED | {"seed": seed}).token_ids)

    assert draw(1) == draw(1)
    assert len({draw(1), draw(2), draw(None), draw(None)}) == 4


def test_the_hottest_draws_reach_the_end_of_the_tokenizer_but_not_the_padding(llm):
    results = [llm.generate("a", max_tokens=200, ignore_eos=True, temperature=1e30, seed=n) for n in range(4)]
    assert 256 <= max(token for result in results for token in result.token_ids) < 256 + len(SPECIALS)
    assert np.isfinite([logprob for result in results for logprob in result.logprobs]).all()


def test_an_eos_that_only_the_generation_config_lists_ends_the_reply(llm, tmp_path):
    tokens = llm.generate("a", **FIXED).token_ids
    write_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[5]]}))
    with LLM(tmp_path, threads=1) as other:
        result = other.generate("a", **FIXED | {"ignore_eos": False})
        assert (result.token_ids, result.finish_reason) == (tokens[: tokens.index(tokens[5])], "stop")
        assert other.generate("a", **FIXED).token_ids == tokens


def test_stop_strings_on_real_text(real_model):
    prompt, options = "The capital of France is", {"max_tokens": 10, "temperature": 0}
    with LLM(real_model) as llm:
        whole = llm.generate(prompt, **options)
        # From inside the first token to inside the third.
        start, end = (len(llm.detokenize(whole.token_ids[:count])) + 1 for count in (0, 2))
        stop = whole.text[start + 1 : end + 1]
        cut = llm.generate(prompt, stop=stop, **options)
        assert cut.text == whole.text[: whole.text.index(stop)] != ""
        assert (cut.finish_reason, cut.stop_reason) == ("stop", stop)
        assert "".join(llm.stream(prompt, stop=stop, **options)) == cut.text
        never_finished = whole.text[-4:] + "\0"
        assert "".join(llm.stream(prompt, stop=never_finished, **options)) == whole.text


@pytest.mark.parametrize("send", ["generate", "chat"])
def test_a_huge_prompt_is_refused_after_a_part_of_it_is_encoded(llm, monkeypatch, send):
    lengths, encode = [], Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary, "encode", lambda self, text, *rest: lengths.append(len(text)) or encode(self, text, *rest)
    )
    with pytest.raises(RequestError, match=r"over .* tokens but this model's context") as refusal:
        getattr(llm, send)("many words " * 1_000_000)
    assert refusal.value.code == "context_length_exceeded"
    assert sum(lengths) < 100_000


def test_closing_frees_the_tokenizer_without_a_collection(tiny_model):
    gc.disable()
    try:
        with LLM(tiny_model, threads=1) as llm:
            handle = llm.submit_chat("Hello", max_tokens=2)
            handle.read_all()
            vocabulary, ids = weakref.ref(llm._processor._vocabulary), llm.tokenize("Hello")
        assert vocabulary() is None
    finally:
        gc.enable()
    assert llm.tokenize("Hello") == ids


def test_a_limited_stream_keeps_only_unread_alternatives(llm, gate):
    handle = llm.submit("Hello", max_tokens=6, top_logprobs=3, ignore_eos=True)
    handle.limit_unread(100)
    read = []
    for _ in range(6):
        gate.allow(1)
        read += handle.read()[0].top_logprobs
    assert [len(top) for top in read] == [3] * 6
    assert [len(top) for top in handle.read_all()[0].top_logprobs] == [0, 0, 0, 0, 3, 3]


def test_a_list_of_conversations_gives_each_its_solo_reply_in_order(llm):
    conversations = [[{"role": "user", "content": "a" * n}] for n in (40, 1)] + ["Text too"]
    options = {"max_tokens": 6, "seed": 1, "n": 2}
    solo = [llm.chat(each, **options) for each in conversations]
    for results in (llm.chat(conversations, **options), asyncio.run(llm.achat(conversations, **options))):
        assert [(r.logprobs, r.alternatives[0].logprobs) for r in results] == [
            (r.logprobs, r.alternatives[0].logprobs) for r in solo
        ]


def test_an_error_in_a_list_names_its_index(llm):
    for call, items, words in [
        (llm.chat, ["a", [{"role": "king", "content": "b"}]], r"Conversation 1: messages\[0\].role"),
        (llm.chat, ["a", "b" * 600], "Conversation 1: The prompt has 619 tokens"),
        (llm.generate, ["a", [999]], "Prompt 1: 999 is not a token id"),
        (llm.generate, ["a", "b" * 600], "Prompt 1: The prompt has 600 tokens"),
    ]:
        with pytest.raises(RequestError, match=words) as caught:
            call(items)
        assert caught.value.index == 1
    with pytest.raises(RequestError, match=r"^top_p must be"):
        llm.chat(["a", "b"], top_p=2)


def test_a_request_wins_over_the_given_defaults(llm, tiny_model):
    with LLM(
        tiny_model, threads=1, override_generation_config={"temperature": 0, "max_new_tokens": 5}
    ) as own:
        assert own.generate("a").token_ids == llm.generate("a", temperature=0, max_tokens=5).token_ids
        sampled = {"temperature": 2, "seed": 1, "max_tokens": 7}
        assert own.generate("a", **sampled).token_ids == llm.generate("a", **sampled).token_ids
