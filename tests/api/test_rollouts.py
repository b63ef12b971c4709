"""The options that a trainer sends, and what lets a reply be made again."""

import json
import math
import random
import shutil

import pytest
from checkpoints import TINY, random_tensors, write_checkpoint

from spurdog import LLM, ConfigError, RequestError

EOS = 258
ENDS_SOON = {"logit_bias": {EOS: 4}, "seed": 1, "n": 8, "max_tokens": 200}
AB = [ord("a"), ord("b")]


def replies(result):
    return [result, *result.alternatives]


def bits(result):
    return [(each.token_ids, each.logprobs) for each in replies(result)]


def test_a_kept_eos_has_the_logprob_that_scoring_gives_it_and_changes_nothing_else(llm):
    plain, kept = (replies(llm.generate("Hi", **ENDS_SOON, include_eos=each)) for each in (None, True))
    for without, result in zip(plain, kept, strict=True):
        assert result.token_ids == [*without.token_ids, EOS] and result.text == without.text
        assert (result.finish_reason, result.usage.completion_tokens) == ("stop", len(result.token_ids))
        scored = llm.generate(result.prompt_token_ids + result.token_ids, max_tokens=0, prompt_logprobs=0)
        assert scored.prompt_logprobs[1:] == result.logprobs


def test_a_models_default_keeps_eos_unless_the_request_says_otherwise(tiny_model):
    with LLM(tiny_model, threads=1, include_eos=True, logprobs_mode="processed_logprobs") as llm:
        result = llm.generate("Hi", allowed_token_ids=[EOS], max_tokens=1)
        assert (result.token_ids, result.logprobs, result.finish_reason) == ([EOS], [0], "stop")
        assert llm.generate("Hi", allowed_token_ids=[EOS], include_eos=False).token_ids == []
        first = llm.generate("Hi", temperature=0, max_tokens=1).token_ids
        assert llm.generate("Hi", num_beams=2, max_tokens=1, stop_token_ids=first).token_ids == first
    for wrong in ({"include_eos": "yes"}, {"logprobs_mode": "processed"}):
        with pytest.raises(ConfigError, match=f"{next(iter(wrong))} must be"):
            LLM(tiny_model, **wrong)


def test_a_stop_string_or_token_can_stay_in_the_text(llm):
    options = {"allowed_token_ids": AB, "seed": 2, "max_tokens": 60, "temperature": 50}
    whole = llm.generate("Hi", **options).text
    end = whole.index("abb") + 3
    assert llm.generate("Hi", **options, stop="abb").text == whole[: end - 3]
    options["include_stop_str_in_output"] = True
    assert "".join(llm.stream("Hi", **options, stop="abb")) == whole[:end]
    assert llm.generate("Hi", **options, stop_token_ids=AB[1:]).text == whole[: whole.index("b") + 1]
    options["allowed_token_ids"] = [EOS]
    texts = [llm.generate("Hi", **options, skip_special_tokens=each).text for each in (True, False)]
    assert texts == ["", "<|im_end|>"]


@pytest.mark.parametrize("seed", range(6))
def test_replies_have_only_allowed_tokens_and_no_bad_word(llm, seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("ab", k=rng.randrange(1, 4))) for _ in range(2)]
    options = {"allowed_token_ids": list(b"abc"), "temperature": 20, "seed": seed, "max_tokens": 50, "n": 4}
    free, banned = (replies(llm.generate("ab", **options, bad_words=each)) for each in ([], words))
    assert all(len(each.text) == 50 and set(each.text) <= set("abc") for each in free + banned)
    assert any(word in each.text for word in words for each in free)
    assert not any(word in each.text for word in words for each in banned)


@pytest.mark.exhaustive
def test_a_bad_word_is_banned_after_a_space_too(real_model):
    with LLM(real_model) as llm:
        free, banned = (
            llm.generate("The capital of France is", temperature=0, max_tokens=2, bad_words=each).text
            for each in (None, ["Paris"])
        )
    assert "Paris" in free and "Paris" not in banned


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"allowed_token_ids": [259]}, "allowed_token_ids"),
        ({"allowed_token_ids": AB, "bad_words": ["a", "b"]}, "bad_words"),
        ({"allowed_token_ids": AB, "structured_outputs": {"regex": "c"}}, "allowed_token_ids"),
        ({"num_beams": 2, "bad_words": ["a"]}, "bad_words"),
        ({"num_beams": 2, "logprobs_mode": "raw_logits"}, "logprobs_mode"),
    ],
)
def test_what_cant_be_honoured_is_refused(llm, options, param):
    with pytest.raises(RequestError) as refusal:
        llm.generate("Hi", **options)
    assert refusal.value.param == param


@pytest.mark.parametrize("limits", [{"top_p": 0.2}, {"top_k": 6}, {"allowed_token_ids": AB}], ids=str)
def test_processed_logprobs_sum_to_one_over_what_could_be_drawn(llm, limits):
    options = {
        "temperature": 0.6,
        "seed": 0,
        "max_tokens": 8,
        "top_logprobs": 100,
        "ignore_eos": True,
        **limits,
    }
    raw, processed = (
        llm.generate("Hi", **options, logprobs_mode=each) for each in (None, "processed_logprobs")
    )
    assert raw.token_ids == processed.token_ids
    for token, logprob, top in zip(raw.token_ids, processed.logprobs, processed.top_logprobs, strict=True):
        assert sum(math.exp(value) for _, value in top) == pytest.approx(1) and dict(top)[token] == logprob


def test_an_unseeded_reply_returns_a_seed_that_gives_it_again(llm):
    options = {"max_tokens": 12, "n": 2, "ignore_eos": True}
    results = llm.generate(["Hi"] * 3, **options)
    assert len({str(each.token_ids) for result in results for each in replies(result)}) == 6
    for result in results:
        assert 0 <= result.seed < 2**53 and result.alternatives[0].seed == result.seed
        assert bits(llm.generate("Hi", seed=result.seed, **options)) == bits(result)
    assert llm.generate("Hi", seed=5, **options).seed == 5


@pytest.mark.exhaustive
def test_the_fingerprint_changes_with_what_changes_the_bits_and_with_nothing_else(llm, tiny_model, tmp_path):
    own = llm.fingerprint

    def changed(model=tiny_model, **options):
        with LLM(model, **options) as other:
            found = other.fingerprint
            assert other.generate("Hi", max_tokens=1).system_fingerprint == found.id
        assert (found.id == own.id) == (found == own)
        return {name for name in own.__dataclass_fields__ if getattr(found, name) != getattr(own, name)}

    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert not changed(moved, threads=2, kv_cache_tokens=600, max_num_seqs=3, prefix_caching=False)
    tensors = random_tensors(TINY)
    tensors["model.norm.weight"][0] *= 2
    assert changed(write_checkpoint(tmp_path / "tuned", tensors=tensors)) == {"weights"}
    assert changed(weights="bf16") == {"weights", "layouts", "program"}
    assert changed(kv_cache_dtype="int8") == {"kv_cache_dtype", "program"}
    assert changed(target="portable") == {"kernels", "program"}
    assert changed(override_generation_config={"top_k": 3}) == {"defaults"}
    (moved / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert changed(moved) == {"defaults"}
