"""Two tools in each protocol's words, and a reply that thinks, speaks and calls them both."""

from server.harness import EOS

CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Rome"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "weather", "description": "查天气", "parameters": CITY},
    {"name": "now", "parameters": {"type": "object", "properties": {}}},
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [
    {"input_schema" if key == "parameters" else key: value for key, value in function.items()}
    for function in FUNCTIONS
]

CALLS = [("weather", {"city": "Oslo", "days": 12}), ("now", {})]
CALLING = [
    *b"<think>Two tools.</think>Looking.",
    *b'<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 12}}\n</tool_call>\n',
    *b'<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    EOS,
]
ANSWERING = [*b"Cold.", EOS]
QUESTION = {"role": "user", "content": "Weather?"}


def check_second_prompt(prompt, ids):
    """The question, `CALLING` and the two results make one prompt, whichever protocol sent them."""
    tools, conversation = prompt.split("</tools>")
    assert tools.startswith(
        '<tools>{"type": "function", "function": {"name": "weather", "description": "查天气"'
    )
    assert conversation == (
        "<|im_start|>system:Be brief.<|im_end|><|im_start|>user:Weather?<|im_end|>"
        "<|im_start|>assistant:<think>Two tools.</think>Looking."
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 12}}</tool_call>'
        '<tool_call>{"name": "now", "arguments": {}}</tool_call><|im_end|>'
        f"<|im_start|>tool {ids[0]}:-3<|im_end|><|im_start|>tool {ids[1]}:noon<|im_end|>"
        "<|im_start|>assistant:"
    )
