"""Validates JSON schemas, and prepares them for llguidance."""

import json
from collections.abc import Callable, Mapping
from reprlib import repr as brief
from typing import Any

from spurdog.core.errors import RequestError

MAX_CHARS = 2**20
MAX_DEPTH = 64
MAX_PROPERTIES = 1000
MAX_CHAIN = 1500
"""llguidance follows references and rules by recursion, and a chain of about 2,500 overflows the stack."""

JsonSchema = dict[str, Any]

# Allows pretty-printing, but stops a model from generating whitespace for ever.
_STYLE = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}
# llguidance silently ignores these keywords of draft 3, and x-guidance could tell it to ignore any others.
_UNENFORCED = ("divisibleBy", "disallow", "extends", "x-guidance")
_SUBSCHEMA_KEYWORDS = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_PROPERTY_ADDING_KEYWORDS = (
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "patternProperties",
    "minProperties",
    "enum",
    "const",
)


def plain_json(value: object, param: str) -> Any:
    """Returns a copy of `value`. Raises unless it is JSON within the limits on size and depth."""
    _check_depth(value, param, MAX_DEPTH)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict)
        text.encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"{param} is not valid JSON: {error}.", param=param) from None
    check_size(text, param)
    return json.loads(text)


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_CHARS:
        message = f"{param} has {len(text):,} characters; the limit is {MAX_CHARS:,}. Make it smaller."
        raise RequestError(message, param=param)


def count_operators(grammar: str) -> int:
    return sum(map(grammar.count, ":([{?*"))


def check_operators(grammar: str, param: str) -> None:
    """Bounds how deep a regex or a Lark grammar can go, without parsing it."""
    if (count := count_operators(grammar)) > MAX_CHAIN:
        raise RequestError(
            f"A regex or grammar in {param} has {count:,} of the characters : ( [ {{ ? * and the limit is "
            f"{MAX_CHAIN:,}. Simplify it.",
            param=param,
        )


def read_schema(value: object, param: str) -> JsonSchema:
    if isinstance(value, str):
        check_size(value, param)
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The schema in {param} is not valid JSON: {error}.", param=param) from None
    if not isinstance(value, Mapping) and value is not True:
        raise RequestError(f"The schema in {param} must be an object, not {brief(value)}.", param=param)
    return {} if value is True else dict(plain_json(value, param))


def for_llguidance(schema: JsonSchema, param: str) -> JsonSchema:
    """Rejects the keywords that llguidance would ignore. It rejects other unsupported ones itself."""

    def check(node: JsonSchema) -> JsonSchema:
        unenforced = [keyword for keyword in _UNENFORCED if keyword in node]
        least, required = node.get("minProperties"), node.get("required")
        # A grammar can't keep a model from reaching the count by repeating a key.
        if isinstance(least, int | float) and least > max(1, len(required) if type(required) is list else 0):
            unenforced.append("minProperties")
        if isinstance(listed := node.get("properties"), dict) and len(listed) > MAX_PROPERTIES:
            message = f"An object in {param} has {len(listed):,} properties; the limit is {MAX_PROPERTIES:,}."
            raise RequestError(message, param=param)
        if isinstance(pattern := node.get("pattern"), str):
            check_operators(pattern, param)
        if unenforced:
            message = f"The schema in {param} has {unenforced[0]}, which can't be enforced. Remove it."
            raise RequestError(message, param=param)
        return {key: value for key, value in node.items() if key != "uniqueItems" or value is not False}

    if (chain := _longest_chain(schema)) > MAX_CHAIN:
        raise RequestError(
            f"The $refs in {param} could nest {chain:,} levels deep; the limit is {MAX_CHAIN:,}. Use fewer.",
            param=param,
        )
    return {**map_subschemas(schema, check), "x-guidance": _STYLE}


def forbid_extra_properties(node: JsonSchema) -> JsonSchema:
    """Defaults `additionalProperties` to false, because models otherwise invent properties."""
    listed, required = node.get("properties"), node.get("required", [])
    if (
        not isinstance(listed, dict)
        or not isinstance(required, list)
        or node.keys() & _PROPERTY_ADDING_KEYWORDS
    ):
        return node
    if not all(isinstance(name, str) and name in listed for name in required):
        return node
    return {**node, "additionalProperties": node.get("additionalProperties", False)}


def map_subschemas(schema: Any, change: Callable[[JsonSchema], JsonSchema]) -> Any:
    """Applies `change` to a schema and to those inside it, but not to data such as a `const`."""
    if isinstance(schema, list):
        return [map_subschemas(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMA_KEYWORDS:
            node[key] = map_subschemas(value, change)
        elif key in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            node[key] = {name: map_subschemas(item, change) for name, item in value.items()}
    return change(node)


def _longest_chain(schema: JsonSchema) -> int:
    """An upper bound on nesting through `$ref`s: each distinct one counts once, at its greatest depth."""
    depths: dict[tuple[int, str], int] = {}

    def visit(value: object, scope: int, depth: int) -> None:
        if isinstance(value, dict):
            # Under another `$id`, the same `$ref` has a different target.
            if isinstance(value.get("$id", value.get("id")), str):
                scope = id(value)
            if isinstance(target := value.get("$ref"), str):
                depths[scope, target] = max(depths.get((scope, target), 1), depth)
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item, scope, depth + 1)

    visit(schema, 0, -1)  # A definition is two levels down, and counts as one.
    return sum(depths.values())


def _check_depth(value: object, param: str, depth_left: int) -> None:
    if isinstance(value, str) or not isinstance(value, list | tuple | Mapping):
        return
    if not depth_left:
        raise RequestError(f"{param} is nested more than {MAX_DEPTH} levels deep. Flatten it.", param=param)
    for item in value.values() if isinstance(value, Mapping) else value:
        _check_depth(item, param, depth_left - 1)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)
