"""Markdown as a tree of allow-listed elements, from which the page builds a reply without parsing HTML."""

import re
import time
from collections.abc import Sequence
from typing import TypeAlias, TypedDict

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

MAX_CPU_SECONDS = 1.0
MAX_DEPTH = 32
MAX_ELEMENTS = 50_000

Node: TypeAlias = "str | tuple[str, dict[str, str], list[Node]]"
"""Text, or an element's tag, attributes and children."""

_CONTAINERS = {
    **{tag: tag for tag in ("p", "blockquote", "ul", "ol", "li", "em", "strong", "s", "a")},
    **{tag: tag for tag in ("table", "thead", "tbody", "tr", "th", "td")},
    # The page's own headings are h1 and h2.
    **{f"h{level}": f"h{min(level + 2, 6)}" for level in range(1, 7)},
}
_SAFE_URL = re.compile(r"https?://|mailto:", re.IGNORECASE)


class Document(TypedDict):
    blocks: list[Node]
    lines: list[int]
    """The line on which each block starts, so that a streaming reply can send only its last blocks."""


class TooComplexError(Exception):
    """The text is over one of this module's limits."""


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # markdown-it drops what is nested past maxNesting, so _check_limits refuses it first.
        super().__init__("commonmark", {"html": False, "maxNesting": MAX_DEPTH + 4})
        self.enable(["table", "strikethrough"])
        # A link definition would hide a line such as "[1]: Smith", and make one block depend on another.
        self.disable("reference")
        # With `alt`, it also runs for each line inside those blocks and for each row of a table.
        self.block.ruler.before(
            "table", "limits", _check_limits, {"alt": ["paragraph", "blockquote", "list"]}
        )
        self.inline.ruler.before("text", "limits", _check_limits)

    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_URL.match(url))


def parse(text: str) -> Document:
    tokens = _Parser().parse(text, {"deadline": time.thread_time() + MAX_CPU_SECONDS})
    tree = _TreeBuilder()
    tree.add(tokens)
    return {"blocks": tree.root, "lines": [token.map[0] for token in tokens if token.map and not token.level]}


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. A thread can't be interrupted, so the parser has to stop itself."""
    if time.thread_time() >= state.env["deadline"]:
        raise TooComplexError(f"takes over {MAX_CPU_SECONDS:g} s to parse")
    _check_size(state.level, len(state.tokens) // 3)  # An element is at most three tokens.
    return False


def _check_size(depth: int, elements: int) -> None:
    if depth > MAX_DEPTH:
        raise TooComplexError(f"is nested more than {MAX_DEPTH} levels deep")
    if elements > MAX_ELEMENTS:
        raise TooComplexError(f"has over {MAX_ELEMENTS:,} elements")


class _TreeBuilder:
    def __init__(self) -> None:
        self.root: list[Node] = []
        self._open: list[tuple[str, list[Node]]] = [("", self.root)]
        self._elements = 0

    def add(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            if token.hidden:  # The paragraphs of a tight list.
                continue
            if token.nesting > 0:
                tag = _CONTAINERS[token.tag]
                self._open.append((tag, self._element(tag, _attributes(token))))
            elif token.nesting < 0:
                self._open.pop()
            else:
                self._leaf(token)

    def _leaf(self, token: Token) -> None:
        match token.type:
            case "inline":
                self.add(token.children or [])
            case "fence" | "code_block":
                language = "".join(token.info.split()[:1])
                self._element("pre", {"data-language": language}).append(token.content.removesuffix("\n"))
            case "code_inline":
                self._element("code", {}).append(token.content)
            case "softbreak" | "hardbreak" | "hr":
                self._element(token.tag, {})
            case "image":
                # Fetching it would tell another host whatever the model put in the URL.
                url = str(token.attrs["src"])
                in_link = any(tag == "a" for tag, _ in self._open)
                parent = self._open[-1][1] if in_link else self._element("a", _link(url))
                parent.append(token.content or url)
            case _ if token.content:
                self._open[-1][1].append(token.content)

    def _element(self, tag: str, attributes: dict[str, str]) -> list[Node]:
        """Adds an element to the open one, and returns its list of children."""
        self._elements += 1
        _check_size(len(self._open), self._elements)
        children: list[Node] = []
        self._open[-1][1].append((tag, attributes, children))
        return children


def _attributes(token: Token) -> dict[str, str]:
    match token.attrs:
        case {"href": url}:
            return _link(str(url))
        case {"start": start}:
            return {"start": str(start)}
        case {"style": style}:  # The page's policy blocks a style attribute.
            return {"data-align": str(style).removeprefix("text-align:")}
    return {}


def _link(url: str) -> dict[str, str]:
    # markdown-it makes a link with an empty URL even if validateLink refuses it.
    return {"href": url, "target": "_blank", "rel": "noopener noreferrer"} if url else {}
