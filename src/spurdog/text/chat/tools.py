"""Reads `tools`, `tool_choice` and `parallel_tool_calls`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any, NamedTuple

from spurdog.core.errors import RequestError
from spurdog.core.options import flag
from spurdog.text.grammar.lark_patterns import lark_to_regex
from spurdog.text.grammar.schemas import JsonSchema, for_llguidance, forbid_extra_properties, plain_json

MAX_TOOLS = 512
# Wider than OpenAI's rule, but with nothing that needs escaping in any format.
_NAME = re.compile(r"[\w.:/-]{1,128}")


class _Tool(NamedTuple):
    shown: dict[str, Any]
    enforced: dict[str, Any]
    """The function that a call must fit."""
    is_deferred: bool
    """Whether the conversation describes it, so that adding it leaves the start of the prompt cached."""


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: list[dict[str, Any]]
    """The tools that the chat template gets, which are all but the deferred ones."""
    callable: dict[str, dict[str, Any]]
    """The functions that `tool_choice` allows, by name."""
    required: bool
    parallel: bool
    is_narrowed: bool = False
    """Whether `tool_choice` allows only some of them."""

    @property
    def needs_grammar(self) -> bool:
        strict = any(function.get("strict") for function in self.callable.values())
        return self.required or strict or not self.parallel or self.is_narrowed

    def enforces(self, name: str) -> bool:
        """Whether this tool's arguments have to fit its parameters, and not just be an object."""
        return self.required or bool(self.callable[name].get("strict"))

    def schema(self, name: str) -> JsonSchema:
        """The JSON schema that the grammar enforces on this tool's arguments."""
        if not self.enforces(name):
            return for_llguidance({"type": "object"}, "tools")
        parameters = self.callable[name].get("parameters") or {"properties": {}}
        return for_llguidance(forbid_extra_properties({**parameters, "type": "object"}), "tools")


def read_tools(options: Mapping[str, Any]) -> Tools | None:
    """Returns None if no tool may be called. The tools are then left out of the prompt."""
    tools = _read_definitions(options.get("tools"))
    functions = {tool.enforced["name"]: tool.enforced for tool in tools}
    definitions = [tool.shown for tool in tools if not tool.is_deferred] or [tool.shown for tool in tools]
    if len(functions) < len(tools):
        raise RequestError("Two tools have the same name. Rename one.", param="tools")
    parallel = flag(options, "parallel_tool_calls", True)

    choice = "auto" if options.get("tool_choice") is None else options["tool_choice"]
    mode, names = choice, list(functions)
    if isinstance(choice, Mapping) and choice.get("type") == "function":
        mode, names, parallel = "required", [_chosen(choice, functions)], False
    elif isinstance(choice, Mapping) and isinstance(subset := choice.get("allowed_tools"), Mapping):
        listed = subset.get("tools")
        mode = subset.get("mode") if isinstance(listed, list | tuple) else None
        names = [_chosen(tool, functions) for tool in listed or ()] if mode else []
    if mode not in ("none", "auto", "required"):
        raise RequestError(
            'tool_choice must be "none", "auto", "required" or {"type": "function", "function": '
            f'{{"name": ...}}}}, not {brief(choice)}.',
            param="tool_choice",
        )
    if mode == "required" and not names:
        raise RequestError("tool_choice requires a call, but there are no tools.", param="tool_choice")
    if mode == "none" or not names:
        return None
    allowed = {name: functions[name] for name in names}
    return Tools(definitions, allowed, mode == "required", parallel, len(allowed) < len(functions))


def _read_definitions(tools: object) -> list[_Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list, not {brief(tools)}.", param="tools")
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"There are {len(tools):,} tools; the limit is {MAX_TOOLS}.", param="tools")
    return [_tool(tool, f"tools[{index}]") for index, tool in enumerate(plain_json(tools, "tools"))]


def _tool(tool: Any, where: str) -> _Tool:
    def invalid(part: str, wanted: str) -> RequestError:
        return RequestError(f"{where}{part} must be {wanted}.", param=where + part)

    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise invalid("", 'an object whose type is "function": no other kind of tool is supported')
    if not isinstance(tool.get("function"), dict):
        raise invalid(".function", "an object with a name")
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if not isinstance(function.get("name"), str) or not _NAME.fullmatch(function["name"]):
        raise invalid(".function.name", "1 to 128 letters, digits or any of _ - . : /")
    if not isinstance(function.get("description", ""), str):
        raise invalid(".function.description", "text")
    if not isinstance(function.get("strict", False), bool):
        raise invalid(".function.strict", "true or false")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise invalid(".function.parameters", 'a JSON schema whose type is "object"')
    if not isinstance(is_deferred := tool.pop("defer_loading", None) or False, bool):
        raise invalid(".defer_loading", "true or false")
    enforced = function
    match function.pop("grammar", None), parameters.get("properties"):
        case None, _:
            pass
        case {"syntax": "lark" | "regex" as syntax, "definition": str(text)}, {**listed} if len(listed) == 1:
            regex = lark_to_regex(text) if syntax == "lark" else text
            properties = {name: {"type": "string", "pattern": f"^({regex})$"} for name in listed}
            held = {"type": "object", "properties": properties, "required": [*listed]}
            enforced = {**function, "strict": True, "parameters": held}
        case _:
            wanted = 'an object with a definition, and the syntax "lark" or "regex", for the only parameter'
            raise invalid(".function.grammar", wanted)
    return _Tool({**tool, "function": function}, enforced, is_deferred)


def _chosen(choice: object, functions: Mapping[str, object]) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in functions:
        message = f"tool_choice names {brief(name)}, but the tools are {brief(list(functions))}."
        raise RequestError(message, param="tool_choice")
    return name
