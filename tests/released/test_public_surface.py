"""Every release keeps the names, arguments, flags and routes of all those before it.

`make_surface.py` adds a record. If a test here fails, change the code, not the record.
"""

import json
from dataclasses import field, make_dataclass
from enum import Enum
from pathlib import Path
from typing import Literal

import click
import pytest
from fastapi import FastAPI
from pydantic import create_model
from released.make_surface import (
    SEPARATOR,
    describe_class,
    describe_command,
    describe_function,
    describe_routes,
    surface,
)
from typing_extensions import TypedDict

import spurdog
from spurdog.api.base import LoadedModel

RECORDS = sorted(Path(__file__).parent.glob("*-surface.json"))
OFFERS = ("bases", "variables")
"""Lists that may grow."""
LIMITS = ("choices", "types")
"""Lists that may grow or go away, but not appear."""


def breaks(old, new):
    """Each difference that could break a caller who was written for `old`."""
    found = []
    for path, facts in old.items():
        if path not in new:
            found.append(f"{path} is gone")
            continue
        for name in dict.fromkeys([*facts, *LIMITS]):
            if not still_holds(name, facts, new[path]):
                found.append(f"{path}: {name} was {facts.get(name)!r}, and is {new[path].get(name)!r}")
    for path, facts in new.items():
        was_required = old.get(path, {}).get("required")
        if facts.get("required") and not was_required and path.rpartition(SEPARATOR)[0] in old:
            found.append(f"{path} is now required")
    return found


def still_holds(name, old, new):
    if name == "required" or (name in LIMITS and name not in new):
        return True
    if name in OFFERS + LIMITS:
        return name in old and all(each in new.get(name, ()) for each in old[name])
    return name in new and new[name] == old[name]


def test_a_record_is_kept():
    assert RECORDS


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)
def test_a_released_surface_still_works(record, tiny_model):
    assert breaks(json.loads(record.read_text()), surface(tiny_model)) == []


def test_a_change_to_the_package_itself_is_caught(tiny_model, monkeypatch):
    before = surface(tiny_model)
    monkeypatch.delattr(LoadedModel, "check_health")
    monkeypatch.setitem(spurdog.create_app.__kwdefaults__, "generate_format", "3.2")
    assert breaks(before, surface(tiny_model)) == [
        "python > LLM > check_health is gone",
        "python > create_app > generate_format: default was '3.9', and is '3.2'",
    ]


def command(*parameters):
    return describe_command(click.Command("c", params=list(parameters)), "c")


def flag(*names, **settings):
    return click.Option(names or ["--a", "-a"], **{"default": "x", "envvar": "A"} | settings)


def route(path="/r", method="POST", **fields):
    def endpoint(body): ...

    endpoint.__annotations__["body"] = create_model("Body", **fields)
    app = FastAPI()
    app.add_api_route(path, endpoint, methods=[method])
    return describe_routes(app)


def dataclass(*fields):
    return describe_class(make_dataclass("D", fields, namespace={"__module__": __name__}))


def error(*bases):
    return describe_class(type("E", bases, {}))


async def coroutine(a, b=1, *, c=2): ...


FUNCTION = describe_function(lambda a, b=1, *, c=2: None)
COMMAND = command(flag())
ROUTE = route(a=(int, 1))
OPTIONS = describe_class(TypedDict("O", {"a": int}, total=False))

BREAKING = [
    (FUNCTION, describe_function(lambda a, b=1: None), "c is gone"),
    (FUNCTION, describe_function(lambda z, b=1, *, c=2: None), "a is gone"),
    (FUNCTION, describe_function(lambda a, b=1, *, c=3: None), "c: default was 2, and is 3"),
    (FUNCTION, describe_function(lambda a, b, *, c=2: None), "b is now required"),
    (FUNCTION, describe_function(lambda a, b=1, *, c=2, d: None), "d is now required"),
    (FUNCTION, describe_function(lambda a, d=0, b=1, *, c=2: None), "b: position was 1"),
    (FUNCTION, describe_function(lambda a, *, b=1, c=2: None), "b: position was 1"),
    (FUNCTION, describe_function(lambda a, /, b=1, *, c=2: None), "a: keyword was True"),
    (FUNCTION, describe_function(coroutine), "async was False"),
    (dataclass("a", "b"), dataclass("b", "a"), "a: position was 0"),
    (dataclass("a"), dataclass("a", "b"), "b is now required"),
    (error(ValueError), error(Exception), "bases was"),
    (describe_class(Enum("E", {"A": 1})), describe_class(Enum("E", {"A": 2})), "A: value was 1"),
    (OPTIONS, describe_class(TypedDict("O", {"b": int}, total=False)), "a is gone"),
    (OPTIONS, describe_class(TypedDict("O", {"a": int})), "a is now required"),
    (COMMAND, command(flag("--a")), "-a is gone"),
    (COMMAND, command(flag(default="y")), "default was 'x'"),
    (COMMAND, command(flag(envvar="B")), "variables was ['A']"),
    (COMMAND, command(flag(type=click.Choice(["x"]))), "choices was None"),
    (COMMAND, command(flag(), click.Argument(["model"])), "argument 0 is now required"),
    (ROUTE, route("/s", a=(int, 1)), "POST /r is gone"),
    (ROUTE, route(method="PUT", a=(int, 1)), "POST /r is gone"),
    (ROUTE, route(b=(int, 1)), "a is gone"),
    (ROUTE, route(a=(int, 2)), "default was 1"),
    (ROUTE, route(a=(str, 1)), "types was ['integer']"),
    (ROUTE, route(a=(int, 1), b=(int, ...)), "b is now required"),
]
COMPATIBLE = [
    (FUNCTION, describe_function(lambda a=0, b=1, c=2, *, d=3, **more: None)),
    (dataclass("a"), dataclass("a", ("b", int, field(default=0)))),
    (error(ValueError), error(ValueError, TypeError)),
    (OPTIONS, describe_class(TypedDict("O", {"a": int, "b": int}, total=False))),
    (COMMAND, command(flag("--b", "--a", "-a", envvar=["B", "A"]), flag("--c"))),
    (route(a=(Literal[1], 1)), route(a=(Literal[1, 2], 1))),
    (ROUTE, route(a=(int | str, 1), b=(create_model("Inner", c=(int, ...)) | None, None))),
]


@pytest.mark.parametrize(("old", "new", "says"), BREAKING, ids=[says for *_, says in BREAKING])
def test_a_breaking_change_fails(old, new, says):
    assert says in "\n".join(breaks(old, new))


@pytest.mark.parametrize(("old", "new"), COMPATIBLE)
def test_an_addition_passes(old, new):
    assert old != new and breaks(old, new) == []
