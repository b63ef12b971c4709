"""A Lark grammar's regex against llguidance's own parser, and inside each family's calls."""

import itertools
import random
import re

import pytest
from text.families import fits, output_format_of, read, sample_reply, tool
from text.formats import KINDS, calls_of

from spurdog import RequestError
from spurdog.text.grammar.constraints import read_constraint
from spurdog.text.grammar.lark_patterns import lark_to_regex

EDITS = r"""
start: "@@begin" LF edit+ "@@end" LF?
edit: "put " /[^\n<]{1,6}/ LF line~1..2 -> put
    | "cut" LF  // A comment
line: ("+" | "\"") /[a\\"\t]{0,3}/ LF
%import common.LF
"""
GRAMMARS = {
    "left": 'start: start "+" A | A\nA: "a" "b"?',
    "right": 'start: "a" start | "b" ["+"]',
    "nested": '?start: term ("+" term)*\nterm: "a" | "(" start ")"',
    "mutual": 'start: "a" other | "b"\nother: "(" start ")"',
    "counted": 'start: ("a".."b")~2..3 "+"{1,2} | "A"i',
    "ignored": 'start: WORD "+" WORD\nWORD: "a" "b"\n%ignore "("',
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_the_regex_matches_the_short_texts_that_the_grammar_does(formats, name):
    processor, regex = formats[KINDS[0]], re.compile(lark_to_regex(GRAMMARS[name]))
    output_format = processor.output_format(
        read_constraint({"structured_outputs": {"grammar": GRAMMARS[name]}})
    )
    texts = ["".join(each) for length in range(1, 6) for each in itertools.product("ab+()", repeat=length)]
    matched = [text for text in [*texts, "ab(+(ab"] if regex.fullmatch(text)]
    others = random.Random(0).sample([text for text in texts if text not in matched], 300)
    assert matched and all(fits(processor, output_format, text) for text in matched)
    assert not any(fits(processor, output_format, text) for text in others)


@pytest.mark.parametrize(("name", "tokens"), KINDS)
def test_a_tools_input_fits_its_grammar_in_every_format(formats, name, tokens):
    grammar = {"syntax": "lark", "definition": EDITS}
    patch = tool("patch", parameters={"properties": {"input": {"type": "string"}}}, grammar=grammar)
    processor, rng = formats[name, tokens], random.Random(name)
    output_format = output_format_of(processor, tools=[patch], tool_choice=tool("patch"))
    liked = ["@@end", "put ", "</think>", "<channel|>", "<|end|>"]
    for _ in range(3):
        output = read(processor, output_format, sample_reply(processor, output_format, rng, liked))
        [(_, arguments)] = calls_of(output)
        edit = r'(put [^\n<]{1,6}\n([+"][a\\"\t]{0,3}\n){1,2}|cut\n)'
        assert re.fullmatch(f"@@begin\n{edit}+@@end\n?", arguments["input"])


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('begin: "a"', "no rule named start"),
        ("start: other", "doesn't define"),
        ('start: ("a"', "should be"),
        ('start: "a" @', "can't be read at '@'"),
        ('start: "a"\nstart: "b"', "twice"),
        ('start: "(" start ")"', "matches no text"),
        ('%import .secrets.X\nstart: "a"', "can't be read"),
        ("%import python.NAME\nstart: NAME", "not supported"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: ""', "too large"),
        ("start: " + "(" * 5000 + ")" * 5000, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(grammar, words):
    with pytest.raises(RequestError, match=words):
        lark_to_regex(grammar)


def test_a_mangled_grammar_gives_a_regex_or_a_refusal():
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        text = list(rng.choice([EDITS, *GRAMMARS.values()]))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(["", *'"/\\()[]|~.:\n%a?{', "..", "%import "])
        try:
            assert isinstance(lark_to_regex("".join(text)), str)
        except RequestError:
            refused += 1
    assert 300 < refused < 1000
