"""`--config FILE`: flags in YAML, as in vLLM. The command line and the environment win over it."""

import difflib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from yaml import Node

MAX_BYTES = 2**20


def _read(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    import yaml

    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise click.BadParameter(f"{path} has over {MAX_BYTES:,} bytes. Give a YAML file of flags.")
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise _error(root, "each line should be like `port: 8000`, with a space after the colon")
        context.default_map = _defaults(context.command, root.value if root else [])
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise click.BadParameter(f"at {line}{path}, {error.problem}.{_advice(error.problem or '')}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise click.BadParameter(f"{path} can't be read ({cause}). Save it as YAML in UTF-8.") from None


def _defaults(command: click.Command, pairs: "list[tuple[Node, Node]]") -> dict[str, Any]:
    known: dict[str, click.Parameter] = {}
    for parameter in command.params:
        flags = ["model", "models"] if isinstance(parameter, click.Argument) else parameter.opts
        known |= {_spelling(flag): parameter for flag in flags if parameter.name != "config"}
    defaults: dict[str, Any] = {}
    for key, node in pairs:
        name = _spelling(str(key.value))
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}" if close else f"`spurdog {command.name} --help` lists them"
            raise _error(key, f"there is no flag {name!r:.80}. {hint}")
        parameter = known[name]
        if parameter.name in defaults:
            raise _error(key, f"{name} is given twice. Keep one, or for several values write a list")
        defaults[parameter.name or ""] = _value(parameter, name, node)
    return {name: value for name, value in defaults.items() if value is not None}


def _value(parameter: click.Parameter, name: str, node: "Node") -> object:
    """A scalar stays the text that was typed. YAML would read `off` as false, and `0123` as 83."""
    import yaml

    repeats = parameter.multiple or parameter.nargs == -1
    if node.tag.endswith(":null"):
        if name == "api-key":  # A secret that failed to arrive must not open the server.
            raise _error(node, "api-key is empty. Give a key, or remove the line")
        return None
    if isinstance(node, yaml.ScalarNode):
        # Nothing expands a ~ here as a shell would.
        is_path = name != "api-key" and node.value.startswith("~/")
        text = str(Path(node.value).expanduser()) if is_path else node.value
        return [text] if repeats else text
    if (
        isinstance(node, yaml.SequenceNode)
        and repeats
        and all(isinstance(each, yaml.ScalarNode) for each in node.value)
    ):
        return [each.value for each in node.value]
    if isinstance(node, yaml.MappingNode) and parameter.metavar == "JSON":
        try:
            return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
        except (ValueError, TypeError) as error:
            raise _error(node, f"{name} can't be read ({error})") from None
    raise _error(node, f"{name} takes {'a value, or a list of them' if repeats else 'one value'}")


def _spelling(flag: str) -> str:
    return flag.strip().lstrip("-").replace("_", "-").lower()


def _error(node: "Node", problem: str) -> Exception:
    import yaml

    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _advice(problem: str) -> str:
    if "\\t" in problem:
        return " Use spaces, not tabs."
    if "escape" in problem or "alphabetic" in problem:
        return " Put the value in single quotes."
    if "mapping values" in problem:
        return " Check the indentation, and that each colon up to there has a plain space after it."
    return ""


config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    is_eager=True,
    callback=_read,
    help="A YAML file of these flags, as in `port: 8000`, and of `model`.",
)
