"""Turns a Lark grammar into a regular expression, to constrain a string in a tool's arguments.

The string is escaped in a way that depends on the model. llguidance can follow a regex through any escaping,
but not a grammar. Recursion at either end of a rule becomes repetition. Any other is unrolled as deep as the
limit on size allows, so whatever matches the regex is in the grammar.
"""

import json
import re
from collections.abc import Iterator
from reprlib import repr as brief
from typing import NamedTuple

from spurdog.core.errors import RequestError
from spurdog.text.grammar.schemas import MAX_CHAIN, count_operators

MAX_GRAMMAR_CHARS = 2**16
MAX_NESTING = 16
_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+|(//|\#)[^\n]*|\n\s*(?=\|)|->\s*\w+)|(?P<string>"(\\.|[^"\\\n])*"i?)"""
    r"""|(?P<regex>/(\\.|[^/\\\n])+/[imsux]*)|(?P<name>%?[A-Za-z_]\w*(\.\w+)?)"""
    r"""|(?P<count>~\s*\d+(\s*\.\.\s*\d+)?|\{\d+(,\s*\d*)?\})|\.\.|[\n:|()\[\]?*+,!]"""
)
_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"({_INT}{_EXPONENT}|{_DECIMAL}({_EXPONENT})?)"
_COMMON = {
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": _INT, "SIGNED_INT": f"[+-]?{_INT}"},
    **{"DECIMAL": _DECIMAL, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?{_FLOAT}"},
    **{"NUMBER": f"({_FLOAT}|{_INT})", "SIGNED_NUMBER": f"[+-]?({_FLOAT}|{_INT})"},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[a-zA-Z_][a-zA-Z0-9_]*", "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "CR": r"\r", "LF": r"\n", "NEWLINE": r"(\r?\n)+"},
    **{"SH_COMMENT": r"#[^\n]*", "CPP_COMMENT": r"//[^\n]*", "SQL_COMMENT": r"--[^\n]*"},
}


class _Item(NamedTuple):
    """One of the first three is set."""

    name: str = ""
    regex: str | None = None
    choices: "list[list[_Item]] | None" = None
    repeat: str = ""


_Choices = list[list[_Item]]


class _TooLargeError(Exception):
    pass


def lark_to_regex(grammar: str) -> str:
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise _invalid(f"has {len(grammar):,} characters, and the limit is {MAX_GRAMMAR_CHARS:,}")
    best = None
    try:
        parsed = _Parser(grammar)
        for depth in range(1, MAX_NESTING + 2):
            writer = _Writer(parsed, depth)
            best = writer.start()
            if not writer.was_cut:
                break
    except (_TooLargeError, RecursionError):
        if best is None:
            raise _invalid("is too large to enforce") from None
    if best is None:
        raise _invalid("matches no text")
    return best


class _Parser:
    def __init__(self, grammar: str) -> None:
        self.rules: dict[str, _Choices] = {}
        self.ignored: _Choices = []
        self._tokens = [*_tokens(grammar), ("", "\n")][::-1]
        while self._tokens:
            if not (self._skip("\n") or self._skip("?") or self._skip("!")):
                self._statement()
        if "start" not in self.rules:
            raise _invalid("has no rule named start")

    def _statement(self) -> None:
        kind, word = self._tokens.pop()
        if word == "%ignore":
            self.ignored += self._choices()
        elif word == "%import":
            self._import()
        elif kind == "name" and not word.startswith("%") and self._skip(":"):
            name = word.partition(".")[0]  # A priority chooses between parses, and changes no text.
            if name in self.rules:
                raise _invalid(f"defines {name} twice")
            self.rules[name] = self._choices()
        else:
            raise _invalid(f"can't be read at {brief(word)}")
        self._expect("\n")

    def _import(self) -> None:
        source, _, name = self._next()[1].partition(".")
        names = [name] if name else []
        while not name and (self._skip("(") or self._skip(",")):
            names.append(self._next()[1])
        if not name:
            self._expect(")")
        for each in names:
            if source != "common" or each not in _COMMON:
                raise _invalid(f"imports {brief(f'{source}.{each}')}, which is not supported")
            self.rules[each] = [[_Item(regex=_COMMON[each])]]

    def _choices(self) -> _Choices:
        choices: _Choices = [[]]
        while self._tokens[-1][1] not in ("\n", ")", "]"):
            if self._skip("|"):
                choices.append([])
                continue
            item = self._atom()
            while self._tokens[-1][1] in ("?", "*", "+") or self._tokens[-1][0] == "count":
                word = self._next()[1]
                repeat = "{" + ",".join(re.findall(r"\d+", word)) + "}" if word[0] == "~" else word
                item = _Item(choices=[[item]], repeat=repeat.replace(" ", ""))
            choices[-1].append(item)
        return choices

    def _atom(self) -> _Item:
        kind, word = self._next()
        if word in ("(", "["):
            choices = self._choices()
            self._expect(")" if word == "(" else "]")
            return _Item(choices=choices, repeat="?" if word == "[" else "")
        if kind == "string" and self._skip(".."):
            return _Item(regex=f"[{_escaped(word)}-{_escaped(self._next()[1])}]")
        if kind == "string":
            return _Item(regex=f"(?i:{_escaped(word[:-1])})" if word[-1] == "i" else _escaped(word))
        if kind == "regex":
            body, _, flags = word[1:].rpartition("/")
            return _Item(regex=f"(?{flags}:{body})" if flags else f"({body})")
        if kind != "name":
            raise _invalid(f"can't be read at {brief(word)}")
        return _Item(name=word)

    def _next(self) -> tuple[str, str]:
        if self._tokens[-1][1] == "\n":
            raise _invalid("has a line that ends too soon")
        return self._tokens.pop()

    def _skip(self, word: str) -> bool:
        return self._tokens[-1][1] == word and bool(self._tokens.pop())

    def _expect(self, word: str) -> None:
        if not self._skip(word):
            raise _invalid(f"has {brief(self._tokens[-1][1])} where {word!r} should be")


class _Writer:
    """None stands for a regex that matches nothing."""

    def __init__(self, grammar: _Parser, depth: int) -> None:
        self.was_cut = False
        self._rules, self._depth, self._open, self._work = grammar.rules, depth, list[str](), 0
        self._gap = ""
        if ignored := self._choices(grammar.ignored, True):
            self._gap = f"({ignored})*"

    def start(self) -> str | None:
        regex = self._rule("start", False)
        return None if regex is None else self._checked(f"{self._gap}{regex}")

    def _rule(self, name: str, in_terminal: bool) -> str | None:
        if name not in self._rules:
            raise _invalid(f"uses {brief(name)}, which it doesn't define")
        if self._open.count(name) == self._depth:
            self.was_cut = True
            return None
        own, choices = _Item(name), self._rules[name]
        after = [each[1:] for each in choices if each[:1] == [own]]
        before = [each[:-1] for each in choices if each[-1:] == [own] and each[0] != own]
        middle = [each for each in choices if own not in (*each[:1], *each[-1:])]
        items = [_Item(choices=before, repeat="*"), _Item(choices=middle), _Item(choices=after, repeat="*")]
        is_terminal = name.lstrip("_")[:1].isupper()
        self._open.append(name)
        regex = self._sequence(items, in_terminal or is_terminal)
        self._open.pop()
        return regex + self._gap if regex is not None and is_terminal and not in_terminal else regex

    def _choices(self, choices: _Choices, in_terminal: bool) -> str | None:
        written = [regex for each in choices if (regex := self._sequence(each, in_terminal)) is not None]
        return self._checked(f"({'|'.join(written)})") if len(written) > 1 else next(iter(written), None)

    def _sequence(self, items: list[_Item], in_terminal: bool) -> str | None:
        regex = ""
        for item in items:
            if (part := self._item(item, in_terminal)) is None:
                return None
            regex = self._checked(regex + part)
        return regex

    def _item(self, item: _Item, in_terminal: bool) -> str | None:
        if item.regex is not None:
            return item.regex + ("" if in_terminal else self._gap)
        if item.choices is None:
            return self._rule(item.name, in_terminal)
        regex = self._choices(item.choices, in_terminal)
        if regex is None:
            return "" if re.match(r"[?*]|\{0[,}]", item.repeat) else None
        return f"({regex}){item.repeat}" if item.repeat and regex else regex

    def _checked(self, regex: str) -> str:
        self._work += len(regex) + 100
        too_long = len(regex) > MAX_GRAMMAR_CHARS or count_operators(regex) >= MAX_CHAIN
        if too_long or self._work > 100 * MAX_GRAMMAR_CHARS:
            raise _TooLargeError
        return regex


def _tokens(grammar: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(grammar):
        if not (found := _TOKEN.match(grammar, at)):
            raise _invalid(f"can't be read at {brief(grammar[at : at + 20])}")
        if found.lastgroup != "skip":
            yield found.lastgroup or "", found[0]
        at = found.end()


def _escaped(literal: str) -> str:
    """A regex for a string in quotes. Punctuation is written by its code, which every dialect reads alike."""
    try:
        text = json.loads(re.sub(r"\\(?:x(\w\w)|.)", _as_json_escape, literal), strict=False)
    except ValueError:
        text = None
    if not isinstance(text, str):
        raise _invalid(f"has {brief(literal)}, which is not a valid string")
    return "".join(char if char.isalnum() or ord(char) > 127 else f"\\x{ord(char):02x}" for char in text)


def _as_json_escape(found: re.Match[str]) -> str:
    return f"\\u00{found[1]}" if found[1] else found[0]


def _invalid(why: str) -> RequestError:
    return RequestError(f"The tool's grammar {why}. Correct or simplify it.", param="tools")
