"""A request's tools, and which of them the conversation has made available."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from spurdog.server.http.errors import APIError
from spurdog.server.protocols.bodies import FieldPath, StrictModel, parse_by_type
from spurdog.server.protocols.conversation import describe_tools, function_tool


class ToolParam(StrictModel):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_function(self) -> dict[str, Any]:
        about = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            about = f"{about or ''}\nExample inputs: {examples}".lstrip()
        return function_tool(self.name, description=about, parameters=self.input_schema, strict=self.strict)


class ToolChoiceParam(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_option(self) -> Any:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise APIError(400, "tool_choice.name is required.", param="tool_choice.name")
        return function_tool(self.name)


class _Named(StrictModel):
    name: str


class _Defined(StrictModel):
    definition: dict[str, Any]


class Toolbox:
    """A deferred tool is described where the conversation loads it, so the prompt before it stays cached."""

    def __init__(self, tools: Sequence[object]) -> None:
        declared = [_parse(tool, ("tools", n)) for n, tool in enumerate(tools)]
        self._known = {tool.name: tool for tool in declared}
        self._shown = [tool for tool in declared if not tool.defer_loading]
        self._loaded: dict[str, ToolParam] = {}
        self._removed: set[str] = set()

    def load(self, name: str, where: FieldPath) -> str:
        """Returns what the model is told."""
        tool = self._find(name, where)
        self._removed.discard(name)
        if all(each.name != name for each in self._shown):
            self._loaded[name] = tool
        return describe_tools([tool.as_function()])

    def change(self, is_addition: bool, tool: object, where: FieldPath) -> str:
        kinds: dict[str, type[_Named | _Defined]] = {"tool_reference": _Named}
        named = parse_by_type(kinds | ({"tool_definition": _Defined} if is_addition else {}), tool, where)
        if isinstance(named, _Defined):
            defined = _parse(named.definition, (*where, "definition"))
            self._known[defined.name] = defined
            return self.load(defined.name, where)
        if is_addition:
            return self.load(named.name, where)
        self._removed.add(self._find(named.name, where).name)
        return f"The tool {named.name} can no longer be called."

    def options(self, choice: ToolChoiceParam | None) -> dict[str, Any]:
        chosen = self._known.get(choice.name) if choice and choice.name else None
        if chosen and chosen.defer_loading and chosen.name not in self._loaded:
            self._shown.append(chosen)
        tools = [tool.as_function() for tool in self._shown]
        tools += [{**tool.as_function(), "defer_loading": True} for tool in self._loaded.values()]
        options: dict[str, Any] = {"tools": tools, "tool_choice": choice and choice.as_option()}
        if self._removed and options["tool_choice"] in (None, "auto", "required"):
            allowed = [tool for tool in tools if tool["function"]["name"] not in self._removed]
            subset = {"mode": options["tool_choice"] or "auto", "tools": allowed}
            options["tool_choice"] = {"type": "allowed_tools", "allowed_tools": subset}
        if choice and choice.disable_parallel_tool_use is not None:
            options["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        return options

    def _find(self, name: str, where: FieldPath) -> ToolParam:
        if name not in self._known:
            param = ".".join(map(str, where))
            raise APIError(400, f"{param} names {name!r:.200}, which is not in tools. Add it.", param=param)
        return self._known[name]


def _parse(tool: object, where: FieldPath) -> ToolParam:
    return parse_by_type({"custom": ToolParam}, tool, where, "custom")
