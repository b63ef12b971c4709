"""`spurdog batch`, against the library and the server."""

import json
import signal

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from server.harness import CHAT, COMPLETIONS, RESPONSES, body_for, wait_until

import spurdog
from spurdog.cli import main

FIXED = ["--seed", "1", "--max-tokens", "6", "--threads", "1"]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with spurdog.LLM(tiny_model, threads=1) as llm:
        yield llm


@pytest.fixture
def batch(tiny_model, tmp_path):
    """Runs a job, and gives its outcome and the results."""

    def batch(content, *flags):
        source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
        source.write_text(content)
        arguments = ["batch", str(tiny_model), str(source), "-o", str(output), *FIXED, *flags]
        outcome = CliRunner().invoke(main, arguments, env={"OPENBLAS_NUM_THREADS": "1"})
        return outcome, output.read_bytes() if output.exists() else None

    return batch


def parsed(content):
    return [json.loads(line) for line in content.splitlines()]


def test_prompts_get_the_librarys_replies_in_order_and_a_bad_row_can_be_corrected(batch, llm):
    def reply(text):
        return llm.chat(
            [{"role": "system", "content": "Hm"}, {"role": "user", "content": text}], seed=1, max_tokens=6
        ).text

    table = "id,Ask\n1,{}\n2,short\n3,{}\n"
    outcome, first = batch(table.format("x" * 400, "y" * 600), "--column", "ask", "--system", "Hm")
    assert outcome.exit_code == 1 and "Line 4: The prompt has 631 tokens" in outcome.stderr
    assert [each["output"] for each in parsed(first)] == [reply("x" * 400), reply("short"), None]
    outcome, second = batch(table.format("x" * 400, "y"), "--column", "ask", "--system", "Hm")
    assert outcome.exit_code == 0 and "An earlier run did 2" in outcome.stderr
    assert parsed(second)[:2] == parsed(first)[:2]
    assert [(each["input"], each["output"]) for each in parsed(second)[2:]] == [
        ({"id": "3", "Ask": "y"}, reply("y"))
    ]


def test_openais_format_gets_the_servers_replies(batch, llm):
    bodies = [(route, body_for(route)) for route in (CHAT, COMPLETIONS, RESPONSES)]
    bad = [
        (CHAT, body_for(CHAT, top_p=2)),
        ("/v1/load_lora_adapter", {}),
        (CHAT, body_for(CHAT, stream=True)),
    ]
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body}
        for n, (url, body) in enumerate(bodies + bad)
    ]
    results = parsed(batch("\n".join([*map(json.dumps, rows), "{broken"]))[1])
    assert [each["custom_id"] for each in results] == [*(row["custom_id"] for row in rows), None]
    assert [each["response"] and each["response"]["status_code"] for each in results] == [200] * 3 + [
        400,
        None,
        None,
        None,
    ]
    assert [bool(each["error"]) for each in results] == [False] * 3 + [True] * 4
    with TestClient(spurdog.create_app(llm)) as http:
        assert (
            results[0]["response"]["body"]["choices"] == http.post(CHAT, json=bodies[0][1]).json()["choices"]
        )


def test_a_cut_line_is_done_again_and_another_jobs_output_is_left_alone(batch, tmp_path):
    table, output = "prompt\na\nb\nc\n", tmp_path / "out.jsonl"
    whole = batch(table)[1]
    for length in (5, len(whole) // 2, len(whole) - 1):
        output.write_bytes(whole[:length])
        assert batch(table)[1] == whole
    for content, flags in ((table, ["--seed", "2"]), ("prompt\nnew\na\nb\nc\n", []), ("prompt\na\n", [])):
        outcome, after = batch(content, *flags)
        assert "Choose another output" in outcome.stderr and after == whole
    output.write_bytes(b"my notes")
    outcome, after = batch(table)
    assert "not a result" in outcome.stderr and after == b"my notes"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out.jsonl"]


@pytest.mark.exhaustive
def test_a_job_that_is_interrupted_and_killed_loses_and_repeats_no_row(spawn, llm, tiny_model, tmp_path):
    prompts, output = [f"row {n}" for n in range(1500)], tmp_path / "out.jsonl"
    (tmp_path / "in.csv").write_text("\n".join(["prompt", *prompts]))
    arguments = ["batch", tiny_model, "in.csv", "-o", output, *FIXED, "--max-num-seqs", 2]
    for done, ending, status in ((20, signal.SIGINT, 130), (200, signal.SIGKILL, -9)):
        process = spawn(*arguments)
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > done)  # noqa: B023
        process.send_signal(signal.SIGSTOP)
        if ending == signal.SIGINT:
            assert b"Another job" in spawn(*arguments).communicate()[1]
        process.send_signal(ending)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == status and b"Traceback" not in process.stderr.read()
    assert spawn(*arguments[:-2]).wait() == 0
    expected = llm.chat(prompts, seed=1, max_tokens=6)
    assert [(each["input"]["prompt"], each["output"]) for each in parsed(output.read_bytes())] == [
        (prompt, result.text) for prompt, result in zip(prompts, expected, strict=True)
    ]
