"""Responses' kinds of tool. The model sees each as a function."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field, SkipValidation

from spurdog.server.http.errors import APIError
from spurdog.server.protocols.bodies import FieldPath, StrictModel, parse_by_type
from spurdog.server.protocols.conversation import describe_tools, function_tool

SEARCH = "tool_search"
_HOSTED = re.compile(
    r"web_search(_preview)?(_[0-9_]{10})?|file_search|code_interpreter|image_generation|mcp|clock|video_read"
    r"|programmatic_tool_calling"
)
_DEFAULT_NAMESPACE = "functions"
_INPUT = {"type": "string", "description": "The tool's whole input, as plain text."}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. Half of a surrogate pair waits for the other.
_CHARACTERS = re.compile(r'(?i)(?:[^"\\]|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4})*+')

_log = logging.getLogger("spurdog.server")


class _NamedTool(StrictModel):
    name: str
    description: str | None = None


class FunctionTool(_NamedTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False


class CustomFormat(StrictModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(_NamedTool):
    type: Literal["custom"]
    format: CustomFormat | None = None
    defer_loading: bool = False


class NamespaceTool(_NamedTool):
    type: Literal["namespace"]
    tools: list[SkipValidation[FunctionTool | CustomTool]]


class SearchTool(StrictModel):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None


Tool = FunctionTool | CustomTool | NamespaceTool | SearchTool
_MEMBERS: Mapping[str, type[FunctionTool | CustomTool]] = {"function": FunctionTool, "custom": CustomTool}
_TOOLS: Mapping[str, type[Tool]] = {**_MEMBERS, "namespace": NamespaceTool, SEARCH: SearchTool}


class NamedFunction(StrictModel):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[SkipValidation[NamedFunction]] = Field(fail_fast=True)


_NAMED: Mapping[str, type[NamedFunction]] = dict.fromkeys(["function", "custom"], NamedFunction)
_ALLOWED: Mapping[str, type[NamedFunction]] = {**_NAMED, "namespace": NamedFunction}
_CHOICES: Mapping[str, type[NamedFunction | AllowedTools]] = {**_NAMED, "allowed_tools": AllowedTools}


class Origin(NamedTuple):
    """What the client knows a function as."""

    type: str
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}.{name}"


class Toolbox:
    """A tool that is loaded in mid-conversation is described there, so the prompt before it stays cached."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self._origins: dict[str, Origin] = {}
        self._declared: list[dict[str, Any]] = []
        self._loaded: dict[str, dict[str, Any]] = {}
        self._left_out: dict[str, None] = {}
        self.declare(tools, ("tools",))
        self.echoed = [
            {"description": None, "parameters": None, "strict": None, **tool}
            if tool["type"] == "function"
            else tool
            for tool in tools
            if not _is_hosted(tool)
        ]

    def declare(self, tools: Sequence[object], where: FieldPath) -> None:
        self._declared += self._functions(tools, where)

    def load(self, tools: Sequence[object], where: FieldPath) -> str:
        """Returns what the model is told."""
        functions = self._functions(tools, where)
        self._loaded |= {_name(each): {**each, "defer_loading": True} for each in functions}
        return describe_tools(functions) if functions else "No tool was found."

    def origin(self, function: str) -> Origin:
        return self._origins.get(function, Origin("function", function))

    def options(self, tool_choice: object) -> dict[str, Any]:
        # With no way to search, the deferred tools could never be found.
        hides = self.origin(SEARCH).type == SEARCH
        shown = [
            {**each, "defer_loading": False}
            for each in self._declared
            if not (hides and each["defer_loading"])
        ]
        names = set(map(_name, shown))
        tools, choice = self._chosen(
            shown + [v for k, v in self._loaded.items() if k not in names], tool_choice
        )
        if self._left_out and choice == "required" and not tools:
            raise _demanded(next(iter(self._left_out)))
        if self._left_out:
            _log.warning("Leaving out %s, since this server runs no tools.", " and ".join(self._left_out))
        return {"tools": tools, "tool_choice": choice}

    def _chosen(self, tools: list[dict[str, Any]], tool_choice: object) -> tuple[list[dict[str, Any]], Any]:
        if isinstance(tool_choice, str):
            return tools, tool_choice
        if isinstance(tool_choice, dict) and _is_hosted(tool_choice):
            raise _demanded(tool_choice["type"])
        choice = parse_by_type(_CHOICES, tool_choice, ("tool_choice",))
        if isinstance(choice, NamedFunction):
            return tools, function_tool(function_name(choice.name, choice.namespace))
        allowed: set[str] = set()
        for n, fields in enumerate(choice.tools):
            if _is_hosted(fields):
                continue
            named = parse_by_type(_ALLOWED, fields, ("tool_choice", "tools", n))
            names = {function_name(named.name, named.namespace)} & self._origins.keys()
            if named.type == "namespace":
                names = {name for name, origin in self._origins.items() if origin.namespace == named.name}
            if not names:
                message = f"tool_choice allows {named.name!r:.80}, which is not in tools. Add it there."
                raise APIError(400, message, param="tool_choice")
            allowed |= names
        return [tool for tool in tools if _name(tool) in allowed], choice.mode

    def _functions(self, tools: Sequence[Any], where: FieldPath) -> list[dict[str, Any]]:
        functions = []
        for n, fields in enumerate(tools):
            if _is_hosted(fields):
                self._left_out[fields["type"]] = None
            elif isinstance(tool := parse_by_type(_TOOLS, fields, (*where, n)), NamespaceTool):
                for m, member in enumerate(tool.tools):
                    own = parse_by_type(_MEMBERS, member, (*where, n, "tools", m))
                    # Said once, since a namespace may have many tools and a long description.
                    about = f"{tool.name}: {tool.description}" if tool.description and not m else None
                    functions.append(self._function(own, tool.name, about))
            elif isinstance(tool, SearchTool):
                self._origins[SEARCH] = Origin(SEARCH, SEARCH)
                search = function_tool(SEARCH, description=tool.description, parameters=tool.parameters)
                functions.append({**search, "defer_loading": False})
            else:
                functions.append(self._function(tool, None, None))
        return functions

    def _function(
        self, tool: FunctionTool | CustomTool, namespace: str | None, about: str | None
    ) -> dict[str, Any]:
        name, texts = function_name(tool.name, namespace), [about, tool.description]
        self._origins[name] = Origin(tool.type, tool.name, namespace)
        fields: dict[str, object]
        if isinstance(tool, FunctionTool):
            fields = {"parameters": tool.parameters, "strict": tool.strict}
        else:
            parameters = {"type": "object", "properties": {"input": _INPUT}, "required": ["input"]}
            fields = {"parameters": parameters, "strict": True}
            if (held := tool.format) and held.type == "grammar":
                texts.append(f"The input must match this {held.syntax} grammar:\n{held.definition}")
                fields["grammar"] = {"syntax": held.syntax, "definition": held.definition}
        description = "\n\n".join(filter(None, texts)) or tool.description
        return {**function_tool(name, description=description, **fields), "defer_loading": tool.defer_loading}


class CustomInput:
    """Takes a custom tool's input out of its function's arguments, as they stream."""

    def __init__(self) -> None:
        self._unread, self._has_started = "", False

    def push(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_started:
            if not (start := _INPUT_START.match(self._unread)):
                return ""
            self._unread, self._has_started = self._unread[start.end() :], True
        whole = _CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text


def _is_hosted(tool: object) -> bool:
    kind = tool.get("type") if isinstance(tool, dict) else None
    is_hosted_search = isinstance(tool, dict) and kind == SEARCH and tool.get("execution") in (None, "server")
    return is_hosted_search or (isinstance(kind, str) and bool(_HOSTED.fullmatch(kind)))


def _demanded(kind: str) -> APIError:
    message = f"tool_choice demands {kind}, but this server runs no tools. Use a function tool instead."
    return APIError(400, message, code="unsupported_parameter", param="tool_choice")


def _name(tool: Mapping[str, Any]) -> str:
    return str(tool["function"]["name"])
