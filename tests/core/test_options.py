import dataclasses

import numpy as np
import pytest

from spurdog import Options, RequestError
from spurdog.core.options import SamplingParams

BAD = {
    "max_tokens": [-1, 1.5, "3", True],
    "temperature": [-0.1, float("nan"), float("inf"), 10**400, "hot"],
    "top_p": [-0.1, 1.1, float("nan")],
    "top_k": [-2, 0.5],
    "min_p": [-1, 2],
    "seed": [2**64, -(2**63) - 1, 1.0],
    "stop": ["", [""], [1], 7, b"x", ["x"] * 257, "x" * 4097],
    "ignore_eos": [1, "yes"],
    "top_logprobs": [-1, 101],
    "prompt_logprobs": [-1, 101, True],
    "presence_penalty": [-2.1, 2.1, float("nan")],
    "frequency_penalty": [-2.1, 2.1],
    "repetition_penalty": [0, -1, float("inf")],
    "logit_bias": [
        [1],
        {-1: 0},
        {"-1": 0},
        {"x": 0},
        {1: 101},
        {1: None},
        {"9" * 5000: 0},
        dict.fromkeys(range(4097), 0),
    ],
    "min_tokens": [-1, 0.5],
    "stop_token_ids": [3, "3", [-1], [1.0], [0] * 4097],
    "cache_salt": ["", 1, b"x", "x" * 1025],
    "repeat_last_n": [-2, 0.5],
    "skip_special_tokens": [0, "no"],
    "truncate_prompt_tokens": [0, -2, True],
    "include_eos": [1],
    "include_stop_str_in_output": ["yes"],
    "allowed_token_ids": [[], 3, [-1], ["1"], range(2**19 + 1)],
    "bad_words": ["one", [""], [1], ["x" * 129], ["x"] * 4097],
    "logprobs_mode": ["processed", 1, []],
    "n": [0, 129],
    "num_beams": [0, 65],
}


def test_every_option_is_typed_read_and_tested():
    # The first two become a grammar, the model looks the adapter up, and the suffix goes into the prompt.
    sampling = Options.__annotations__.keys() - {"response_format", "structured_outputs", "lora", "suffix"}
    assert sampling == {field.name for field in dataclasses.fields(SamplingParams)} == BAD.keys()


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(RequestError) as refusal:
            SamplingParams.of({name: value})
        assert refusal.value.param == name


@pytest.mark.parametrize("kind", [TypeError, RequestError])
def test_a_misspelt_option_raises_with_a_suggestion(kind):
    with pytest.raises(kind, match="Did you mean max_tokens"):
        SamplingParams.of({"max_token": None})


def test_none_is_absent_and_the_models_defaults_come_before_openais():
    options = {"temperature": None, "top_k": np.int64(0), "stop": "\n"}
    params = SamplingParams.of(options, {"temperature": 0.6, "top_k": 20})
    assert params == SamplingParams(temperature=0.6, top_k=0, top_p=1.0, stop=("\n",))
