"""Codex and Claude Code themselves, set up as docs/clients.md says. `make test-agents` installs them.

A small model can't be relied on to call a tool, so its tokens are scripted. Its template is real.
"""

import json
import os
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

PROGRAMS = os.environ.get("SPURDOG_TEST_AGENTS")
MANUAL = (Path(__file__).parents[3] / "docs" / "clients.md").read_text()
pytestmark = [
    pytest.mark.skipif(not PROGRAMS, reason="`make test-agents` runs it."),
    pytest.mark.timeout(900),
]


@pytest.fixture
def run(start, tmp_path):
    """Runs an agent, whose model makes those calls and then says that it is done."""
    served = start("ibm-granite/granite-4.0-350m")
    llm, submit = served.llm, served.llm._engine.submit
    (project := tmp_path / "project").mkdir()
    (tmp_path / ".codex").mkdir()
    config = re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1].replace("http://127.0.0.1:8000", served.url)
    (tmp_path / ".codex" / "config.toml").write_text(config)
    env = {
        name: value.replace("http://127.0.0.1:8000", served.url)
        for name, value in re.findall(r"export ((?:ANTHROPIC|CLAUDE)\w+)=(\S+)", MANUAL)
    }

    def run(program, arguments, calls):
        written = [
            f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>"
            for name, given in calls
        ]
        replies, streams = iter([*written, "All done."]), []

        def scripted(*given, **options):
            served.gate.say(llm.tokenize(next(replies) + "<|end_of_text|>"))
            streams.append(submit(*given, **options))
            return streams[-1]

        llm._engine.submit = scripted
        result = subprocess.run(
            [Path(PROGRAMS).absolute() / program, *arguments, "Write a note."],
            env=env | {"HOME": str(tmp_path), "PATH": os.environ["PATH"]},
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 and "All done." in result.stdout, result.stderr + result.stdout
        turns = [stream.progress.metrics() for stream in streams]
        print([(turn.prompt_tokens, turn.cached_tokens) for turn in turns])
        assert len(turns) == len(calls) + 1
        for before, after in pairwise(turns):
            assert after.cached_tokens > before.prompt_tokens - 16
        return llm.detokenize(streams[-1].reply(0).since(0).prompt_token_ids)

    run.note = project / "note.txt"
    return run


CODEX = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "-c", "analytics.enabled=false"]
PATCH = '*** Begin Patch\n*** Add File: note.txt\n+Say "hi"\\\n*** End Patch\n'


def test_codex_runs_a_command_and_a_namespaces_tool(run):
    prompt = run("codex", CODEX, [("exec_command", {"cmd": "echo hi > note.txt"}), ("goals.get_goal", {})])
    assert run.note.read_text() == "hi\n" and '"goal":null' in prompt


def test_codex_searches_for_tools_and_applies_a_patch_under_its_grammar(run):
    calls = [("tool_search", {"query": "goal"}), ("goals.get_goal", {}), ("apply_patch", {"input": PATCH})]
    prompt = run("codex", [*CODEX, "--model", "gpt-5.5"], calls)
    assert run.note.read_text() == 'Say "hi"\\\n' and '{"name": "goals.get_goal", "description"' in prompt


def test_claude_code_loads_a_deferred_tool_and_writes_a_file(run):
    calls = [
        ("ToolSearch", {"query": "select:NotebookEdit"}),
        ("Write", {"file_path": str(run.note), "content": "hi"}),
    ]
    prompt = run("claude", ["--permission-mode", "acceptEdits", "--print"], calls)
    assert run.note.read_text() == "hi" and '{"name": "NotebookEdit", "description"' in prompt
