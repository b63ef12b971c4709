"""Fill in the middle, on each route that has it."""

import json
import random

import ollama
import pytest
from checkpoints import byte_tokenizer, write_checkpoint
from server.harness import COMPLETIONS, error_of, wait_until

from spurdog.server.protocols.llama_cpp.lines import LineCutter
from spurdog.text.processor import TextProcessor

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
END_OF_TEXT, FILE = 256, 263
GAP = {"input_prefix": "a", "input_suffix": "z"}


def write_coder(folder, tokens):
    """As in Qwen's tokenizer, they are not marked special."""
    tokenizer = byte_tokenizer()
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [
        last | {"id": n, "content": text, "special": False} for n, text in enumerate(tokens, 259)
    ]
    (write_checkpoint(folder) / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture
def coder(start, tmp_path):
    return start(write_coder(tmp_path, QWEN))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (
            QWEN,
            "<|repo_name|>project\n<|file_sep|>b.py\nB<|file_sep|>current\n<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>m",
        ),
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<fim_prefix>B\n\na<fim_suffix>z<fim_middle>m"),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]z[PREFIX]B\n\nam"),
    ],
)
def test_a_prompt_has_the_models_own_tokens_and_the_users_text_stays_text(tmp_path, tokens, expected):
    processor = TextProcessor(write_coder(tmp_path, tokens))
    assert processor.encode_fim("a", "z", "m", [("b.py", "B")]) == processor.encode(expected)
    assert (
        bytes(token for token in processor.encode_fim(tokens[1], "", "", []) if token < 256)
        == tokens[1].encode()
    )


def test_each_route_continues_the_same_prompt_and_stops_at_the_end_of_the_file(coder):
    expected = coder.llm.generate(
        "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>", temperature=0, max_tokens=5
    ).text
    client, options = ollama.Client(coder.url, trust_env=False), {"temperature": 0, "num_predict": 5}

    def replies():
        yield (
            coder.openai.completions.create(model="any", prompt="a", suffix="z", temperature=0, max_tokens=5)
            .choices[0]
            .text
        )
        yield coder.post("/infill", GAP | {"temperature": 0, "n_predict": 5}).json()["content"]
        yield client.generate("any", "a", suffix="z", options=options).response

    assert list(replies()) == [expected] * 3
    coder.gate.say([*b"b", END_OF_TEXT, *b"c", FILE, *b"d", 259])
    assert list(replies()) == ["b", "c", "d"] and "insert" in client.show("any").capabilities
    assert error_of(coder.post(COMPLETIONS, {"prompt": "a", "suffix": "z", "echo": True}), 400)


def test_an_editors_requests_are_answered(coder):
    """The fields are those of llama.vim."""
    extra = [{"filename": f"{n}.py", "text": "x" * 150, "time": [0, 0]} for n in range(4)]
    body = GAP | {
        "id_slot": 0,
        "input_extra": extra,
        "prompt": "m",
        "cache_prompt": True,
        "t_max_prompt_ms": 1,
    }
    warm = coder.post("/infill", body | {"n_predict": 0, "samplers": [], "response_fields": [""]})
    assert warm.json() == {}
    body |= {
        "samplers": ["top_k", "top_p", "infill"],
        "n_indent": 2,
        "n_predict": 99,
        "t_max_predict_ms": 60_000,
    }
    coder.gate.say(b"one\n  two\n three")
    fields = ["content", "truncated", "timings/cache_n"]
    reply = coder.post("/infill", body | {"response_fields": fields}).json()
    assert list(reply) == fields and (reply["content"], reply["truncated"]) == ("one\n  two\n", True)
    assert reply["timings/cache_n"] > 300
    # The last step of a reply that was cut would take the next script's first token.
    wait_until(lambda: coder.llm.stats().kv_pages_used == 0)
    coder.gate.say(b"one\n  two\n  three")
    stream = coder.post("/infill", body | {"stream": True, "t_max_predict_ms": 1e-6})
    chunks = [json.loads(line[6:]) for line in stream.text.splitlines() if line.startswith("data: ")]
    assert "".join(chunk["content"] for chunk in chunks) == "one\n" and chunks[-1]["stop_type"] == "limit"
    coder.gate.say([])
    assert [each["index"] for each in coder.post("/infill", body | {"n_cmpl": 2}).json()] == [0, 1]


def test_completion_has_llama_cpps_defaults(served):
    expected = served.llm.generate(
        "Hi", temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=1, max_tokens=20
    )
    reply = served.post("/completion", {"prompt": "Hi", "seed": 1, "n_predict": 20}).json()
    assert (reply["content"], reply["tokens_predicted"]) == (expected.text, len(expected.token_ids))
    for name, value in {"grammar": "root ::= .", "n_probs": 1, "samplers": ["x"], "n_predict": -2}.items():
        assert error_of(served.post("/completion", {"prompt": "Hi", name: value}), 400)["param"].startswith(
            name
        )


def test_where_a_reply_is_cut_does_not_depend_on_its_chunks():
    rng = random.Random(0)
    for _ in range(300):
        text, least = "".join(rng.choices("a  \n", k=12)), rng.randrange(3)
        first, *lines = text.split("\n")
        ends = (
            n
            for n, line in enumerate(lines)
            if len(line) - len(line.lstrip()) < least and (line.strip() or n < len(lines) - 1)
        )
        end = next(ends, None)
        expected = text if end is None else "\n".join([first, *lines[:end], ""])
        cutter, cut = LineCutter(least), rng.randrange(12)
        assert cutter.push(text[:cut], False, False) + cutter.push(text[cut:], False, True) == expected
