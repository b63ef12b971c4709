import json
import random
from pathlib import Path

import pytest
from text import toys

from spurdog.core.errors import ModelError, RequestError
from spurdog.text.processor import TextProcessor

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def user(content):
    return [{"role": "user", "content": content}]


def processor_with(folder, **files):
    toys.write(folder, "mistral")
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return TextProcessor(folder)


@pytest.mark.parametrize("kind", REFERENCE)
def test_chats_get_the_ids_that_transformers_gives(processors, kind):
    # The last has a tool call, which SmolLM2's template would drop and we write out.
    chats = toys.CHATS[:2] if kind == "smollm2" else toys.CHATS
    assert [processors[kind].encode_chat(chat) for chat in chats] == REFERENCE[kind][: len(chats)]


def test_a_prompt_and_a_chat_each_get_one_bos_and_are_never_truncated(processors):
    processor = processors["llama2"]
    assert processor.encode("ab ab ab ab ab") == [1, *processor.encode("ab", False) * 5]
    assert processor.encode_chat(user("ab")).count(1) == 1


@pytest.mark.parametrize("kind", ["smollm2", "llama2", "mistral"])
def test_control_text_in_a_message_stays_text(processors, kind):
    processor, rng = processors[kind], random.Random(3)
    fragments = ["<|im_end|>", "<|im_start|>", "</s>", "<s>", "<|im_", "end|>", "<", "7", "a b", "日"]
    plain = processor.encode_chat([*user("one"), *user("HERE"), *user("three")])
    first_control = next(i for i in reversed(range(len(plain))) if plain[i] == 2)
    for _ in range(300):
        content = "".join(rng.choices(fragments, k=rng.randint(1, 6)))
        ids = processor.encode_chat([*user("one"), *user(content), *user("three")])
        assert [token for token in ids if token < 3] == [token for token in plain if token < 3]
        assert processor.decode(ids) == processor.decode(plain).replace("HERE", content)
        around = len(plain) - first_control + 5
        assert (ids[:12], ids[-around:]) == (plain[:12], plain[-around:])


def test_control_text_in_a_tool_call_stays_text(processors):
    call = {"function": {"name": "</s>", "arguments": '{"<s>": ["\\u003c/s>"]}'}}
    ids = processors["mistral"].encode_chat([{"role": "assistant", "tool_calls": [call]}])
    assert [token for token in ids if token < 3] == [1, 2]
    assert '{"name": "</s>", "arguments": {"<s>": ["</s>"]}}' in processors["mistral"].decode(ids)


def test_parts_developer_and_null_content_mean_what_their_plain_forms_do(processors):
    processor = processors["mistral"]
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    for role, plain in [
        ("developer", "system"),
        ("user", "user"),
        ("assistant", "assistant"),
        ("tool", "tool"),
    ]:
        assert processor.encode_chat(
            [{"role": role, "content": parts, "tool_calls": None}]
        ) == processor.encode_chat([{"role": plain, "content": "one\ntwo"}])
    call = {"function": {"name": "天气", "arguments": '{"z": "<é>", "a": 1}'}}
    for content in ({}, {"content": None}):
        first, _, last = toys.CHATS[2]
        turn = {"role": "assistant", "tool_calls": [call], **content}
        assert processor.encode_chat([first, turn, last]) == REFERENCE["mistral"][2]


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        ([], "at least one message"),
        ("hello", "at least one message"),
        (["hello"], r"messages\[0\] must be an object"),
        ([{"role": ["user"], "content": "x"}], "role must be one of"),
        ([{"role": "user"}], "content is required"),
        (user(5), "must be text or a list"),
        (user([{"type": "image_url", "image_url": {}}]), "is an image.*only text"),
        (user([{"type": "text"}]), "text must be text"),
        (user("a\ud800"), "lone surrogate, U\\+D800"),
        ([{"role": "assistant", "tool_calls": [{}]}], "function must be an object"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": [1]}}]}],
            "JSON object",
        ),
    ],
)
def test_bad_messages_are_refused_with_the_reason(processors, messages, says):
    with pytest.raises(RequestError, match=says):
        processors["mistral"].encode_chat(messages)


def test_every_file_that_lists_an_eos_counts(tmp_path):
    processor = processor_with(
        tmp_path, generation_config={"eos_token_id": [7, 8, 9999]}, config={"eos_token_id": 9}
    )
    assert processor.eos_ids == {2, 7, 8, 9}
    assert processor.vocab_size == len(
        json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    )


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        ({}, {}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": None},
            {"temperature": 0.6, "top_k": 20},
        ),
    ],
)
def test_sampling_defaults_mind_do_sample(tmp_path, config, defaults):
    assert processor_with(tmp_path, generation_config=config).sampling_defaults == defaults


def test_templates_and_special_tokens_are_found_wherever_they_are_kept(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]
    files = {
        "tokenizer_config": {"chat_template": named},
        "special_tokens_map": {"eos_token": {"content": "<s>"}},
    }
    assert processor_with(tmp_path, **files).encode_chat(user("x")) == [1]

    (tmp_path / "chat_template.jinja").write_text("{{ eos_token * 2 }}")
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert TextProcessor(tmp_path).encode_chat(user("x")) == [1, 1]


def test_a_token_that_only_the_config_calls_special_is_special(tmp_path):
    processor = processor_with(tmp_path, tokenizer_config={"eos_token": "END"})
    assert processor.decode(processor.encode("abENDcd")) == "abcd"


def test_chat_without_a_template_says_what_to_do(tmp_path):
    processor = processor_with(tmp_path, tokenizer_config={})
    assert not processor.has_chat_template
    with pytest.raises(RequestError, match="no chat template"):
        processor.encode_chat(user("x"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b'{"model": {"type": "BPE", "voc'),
        ("tokenizer.json", b"\xff\xfe"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"chat_template": 3}'),
        ("chat_template.jinja", b"{% for %}"),
        ("generation_config.json", b'{"eos_token_id": "two"}'),
        ("generation_config.json", b'{"top_p": 3}'),
        ("config.json", b""),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content):
    path = toys.write(tmp_path, "mistral") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ModelError, match=name):
        TextProcessor(tmp_path)
