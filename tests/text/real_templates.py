"""Conversations for the real templates in ../shared/templates, which are not ours to commit.

Run with transformers installed, it writes what transformers makes of them to rendered.json there.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[3] / "shared" / "templates"
DATE = "1 May 2025"

_PARAMETERS = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "天气 <é>", "parameters": _PARAMETERS}}
]
_CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "f", "arguments": {"z": "北京", "a": 1}}}
_USER = {"role": "user", "content": " What is 1 < 2 in 日本語?\n"}
_TURNS = [_USER, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nTrue. "}, _USER]
_LOOP = [
    _USER,
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "abcDEF123", "content": '{"rain": true}'},
]
CASES = {
    "one": ([_USER], {}),
    "system": ([{"role": "system", "content": "Be brief."}, *_TURNS], {}),
    "turns": (_TURNS, {"chat_template_kwargs": {"enable_thinking": False}}),
    "closed": (_TURNS[:2], {"add_generation_prompt": False}),
    "continued": ([_USER, {"role": "assistant", "content": "It is "}], {"continue_final_message": True}),
    "tools": ([_USER], {"tools": _TOOLS}),
    "loop": (_LOOP, {"tools": _TOOLS}),
}


def _render(source, messages, options):
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    given = {"add_generation_prompt": "continue_final_message" not in options, **options}
    given |= given.pop("chat_template_kwargs", {})
    given |= {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    source = source.replace("strftime_now(", f"'{DATE}'.format(")
    try:
        return {"text": render_jinja_template([messages], chat_template=source, **given)[0][0]}
    except (TemplateError, TypeError) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    rendered = {
        path.stem: {name: _render(path.read_text(), *case) for name, case in CASES.items()}
        for path in sorted(FOLDER.glob("*.jinja"))
    }
    (FOLDER / "rendered.json").write_text(json.dumps(rendered, indent=1))
