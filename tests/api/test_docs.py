import asyncio
import re
import runpy
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import spurdog

ROOT = Path(__file__).parents[2]
SAYS = {"chat.py": "Paris", "handles.py": "STOPPED", "paged_cache.py": "8 of 8 pages are free"}


@pytest.mark.parametrize(
    "page", ["python.md", "lifecycle.md", "tools.md", "embeddings.md", "reproducibility.md"]
)
def test_a_pages_code_runs_from_top_to_bottom(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)
    assert blocks
    names = {}
    for number, block in enumerate(blocks, 1):
        code = compile(block, f"{page}, block {number}", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if coroutine := eval(code, names):
            asyncio.run(coroutine)


def test_every_public_name_is_documented():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("python.md", "lifecycle.md"))
    names = {*spurdog.__all__, *spurdog.ChatOptions.__annotations__}
    for kind in (getattr(spurdog, name) for name in spurdog.__all__):
        if isinstance(kind, type) and not issubclass(kind, dict | Exception):
            ours = [base for base in kind.__mro__ if base.__module__.startswith("spurdog")]
            names |= {name for base in ours for name in vars(base) if not name.startswith("_")}
    assert not {name for name in names if not re.search(rf"[`.]{name}\b", text)}


def test_every_example_is_tested():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {*SAYS, "fastapi_app.py", "grpo.py"}


@pytest.mark.parametrize("example", SAYS)
def test_an_example_runs(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert SAYS[example] in capsys.readouterr().out


def test_the_fastapi_example_serves_its_own_route_and_openais():
    names = runpy.run_path(str(ROOT / "examples" / "fastapi_app.py"))
    with TestClient(names["app"]) as client:
        assert "Paris" in client.get("/capital/France").json()["answer"]
        reply = client.post("/llm/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "ignore_eos": True})
        assert reply.json()["usage"]["completion_tokens"] == 2
    with pytest.raises(spurdog.ClosedError):
        names["llm"].check_health()


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_the_grpo_example_raises_the_reward():
    pytest.importorskip("trl", reason="it needs PyTorch and TRL, which no make target installs")
    first, last = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["main"]()
    assert last > first + 0.3
