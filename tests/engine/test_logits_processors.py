"""Penalties, biases, grammars and prompt scores, against plain arithmetic on the same logits."""

import random
import sys

import numpy as np
import pytest
from engine.fakes import EOS, VOCAB, cells_of, logits_after, reference, step_cost

from spurdog import RequestError
from spurdog.core.step import SamplingSpec
from spurdog.core.text import OutputFormat
from spurdog.runtime.sampling import answer


class Rising:
    """A grammar of five tokens, each with its position's remainder by three, then EOS."""

    def __init__(self, fails_at=None):
        self.length, self.fails_at = 0, fails_at

    def allowed(self):
        return np.packbits(rising(self.length), bitorder="little")

    def accept(self, token):
        self.length += 1
        if self.length == self.fails_at:
            raise RequestError("The grammar is too complex.")

    def copy(self):
        return Rising(self.fails_at)


def rising(length):
    ids = np.arange(VOCAB)
    return ids == EOS if length == 5 else (ids % 3 == length % 3) & (ids != EOS)


def logprobs_after(tokens):
    logits = logits_after(cells_of(tokens)).astype(np.float64)
    return logits - np.logaddexp.reduce(logits)


def plain(prompt, options, guided):
    reply = []
    while len(reply) < options["max_tokens"]:
        logits = logits_after(cells_of(prompt + reply))
        for token in range(VOCAB):
            if (
                token
                in (prompt + reply)[::-1][
                    : None if options["repeat_last_n"] < 0 else options["repeat_last_n"]
                ]
            ):
                logits[token] *= options["repetition_penalty"] ** (-1 if logits[token] > 0 else 1)
            logits[token] += options["logit_bias"].get(token, 0)
            logits[token] -= options["frequency_penalty"] * reply.count(token)
            logits[token] -= options["presence_penalty"] * (token in reply)
        ends = [EOS, *options["stop_token_ids"]]
        if len(reply) < options["min_tokens"]:
            logits[ends] = -1e9
        if guided:
            logits[~rising(len(reply))] = -np.inf
        token = answer(SamplingSpec((7, 0, len(prompt + reply)), VOCAB, options["temperature"]), logits).token
        if token in ends:
            break
        reply.append(token)
    return reply


def test_any_history_gives_the_plain_loops_tokens_and_scores(make_rig):
    preempted = 0
    for seed in range(60):
        rng = random.Random(seed)
        rig = make_rig(
            pages=rng.choice([10, 12, 64]),
            rows=rng.choice([3, 16]),
            spans=rng.choice([2, 8]),
            cost=step_cost(*(rng.choice([0, 0.02]) for _ in range(4))),
            overlaps=seed % 2 == 1,
        )
        stem, requests = rng.choices(range(VOCAB), k=20), []
        for _ in range(6):
            prompt, guided = stem[: rng.randint(1, 20)], rng.random() < 0.3
            options = {
                "max_tokens": 16,
                "temperature": rng.choice([0, 1]),
                "repetition_penalty": rng.choice([1, 0.5, 2]),
                "repeat_last_n": rng.choice([-1, -1, 0, 3]),
                "frequency_penalty": rng.choice([0, -0.5, 1]),
                "presence_penalty": rng.choice([0, 1.5]),
                "logit_bias": rng.choice([{}, {3: 2, EOS: 1}, {4: -100}]),
                "min_tokens": rng.choice([0, 8]),
                "stop_token_ids": [] if guided else rng.choice([[], [3]]),
                "prompt_logprobs": rng.choice([None, 0, 2]),
            }
            form = OutputFormat(Rising()) if guided else None
            requests.append(
                (rig.submit(prompt, form=form, seed=7, ignore_eos=False, **options), prompt, options, guided)
            )
            rig.step(rng.choice([0, 3]))
        rig.drain()
        preempted += rig.stats().preemptions > 0
        for handle, prompt, options, guided in requests:
            [output] = handle.read_all(0)
            assert output.generated_ids == plain(prompt, options, guided), f"seed {seed}"
            tokens = prompt + output.generated_ids
            own = [logprobs_after(tokens[:at])[tokens[at]] for at in range(1, len(tokens))]
            unasked = len(prompt) - 1 if options["prompt_logprobs"] is None else 0
            assert output.prompt_logprobs + output.generated_log_probs == pytest.approx(
                own[unasked:], abs=1e-5
            )
            assert {len(top) for top in output.prompt_top_logprobs} <= {options["prompt_logprobs"]}
    assert preempted > 10


def test_no_tokens_scores_the_prompt_and_makes_nothing(rig):
    handle = rig.submit([1, 2, 3], max_tokens=0, prompt_logprobs=0)
    rig.drain()
    [output] = handle.read_all(0)
    assert (output.generated_ids, output.finish_reason, output.prompt_token_ids) == ([], "length", [1, 2, 3])
    assert len(output.prompt_logprobs) == 2


def test_a_stop_token_is_the_stop_reason_and_stays_out_of_the_reply(rig):
    tokens, _ = reference([1], 3)
    handle = rig.submit([1], stop_token_ids=tokens[2:])
    rig.drain()
    [output] = handle.read_all(0)
    assert (output.generated_ids, output.finish_reason, output.stop_reason) == (tokens[:2], "stop", tokens[2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("penalty", [5e-324, sys.float_info.max])
@pytest.mark.parametrize("temperature", [0, 1e-15, 1, 1e300])
def test_extreme_options_leave_an_allowed_token(rig, penalty, temperature):
    options = {"repetition_penalty": penalty, "temperature": temperature, "top_p": 0.5, "min_tokens": 9}
    handle = rig.submit(range(VOCAB), form=OutputFormat(Rising()), ignore_eos=False, **options)
    rig.drain()
    [output] = handle.read_all(0)
    assert ([token % 3 for token in output.generated_ids], output.finish_reason) == ([0, 1, 2, 0, 1], "stop")


def test_a_grammar_that_gives_up_fails_only_its_own_request(rig):
    doomed, other = (
        rig.submit([1], form=OutputFormat(Rising(2)), ignore_eos=False),
        rig.submit([2], max_tokens=9),
    )
    rig.drain()
    with pytest.raises(RequestError, match="too complex"):
        doomed.read_all(0)
    assert other.read_all(0)[0].generated_ids == reference([2], 9)[0]
    assert rig.stats().kv_pages_used == 0


@pytest.mark.parametrize(
    ("limits", "options", "words"),
    [
        ({}, {"logit_bias": {"26": 1}}, "token 26"),
        ({}, {"stop_token_ids": [26]}, "token 26"),
        ({}, {"min_tokens": 3, "max_tokens": 2}, "more than max_tokens"),
        ({}, {"form": OutputFormat(Rising()), "ignore_eos": True}, "ignore_eos can't be used"),
        ({"scores_prompts": False}, {"prompt_logprobs": 0}, "every position"),
        ({"known_logits": 4}, {"form": OutputFormat(Rising()), "ignore_eos": False}, "top 4"),
        ({"known_logits": 4}, {"presence_penalty": 1}, "top 4"),
    ],
)
def test_what_cant_be_honoured_is_refused(make_rig, limits, options, words):
    with pytest.raises(RequestError, match=words):
        make_rig(limits=limits).submit([1], **options)
