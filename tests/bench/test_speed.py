import json

import pytest
import uvicorn
from click.testing import CliRunner
from server.harness import Gate, serving

import spurdog
from spurdog.bench.load import Load, Trace, figures
from spurdog.cli import main

SMALL = ["--clients", "1,3", "--tokens-in", "20", "--tokens-out", "5", "--repeats", "1"]


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_figures_follow_from_the_times():
    found = figures(Load(2, 100, 3), [Trace(10, [11, 11.5, 12]), Trace(10, [12, 12.25, 14])])
    assert found == {
        "prompt_tokens_per_s": 100,
        "output_tokens_per_s": 1.5,
        "decode_tokens_per_s": 4 / 3,
        "first_token_ms_median": 1500,
        "first_token_ms_p99": 2000,
        "gap_ms_median": 500,
        "gap_ms_p99": 1750,
        "gap_ms_worst": 1750,
    }


def test_a_local_model_gets_a_sweep_its_limits_and_a_profile(tiny_model, tmp_path):
    result = bench(tiny_model, *SMALL, "--profile", "--json", tmp_path / "out.json")
    assert result.exit_code == 0 and "of the limit" in result.stdout and "gate_up" in result.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert [row["clients"] for row in report["sweep"]] == [1, 3]
    # Padded to 32: a width of 96, ten heads of 32, and 128 hidden units, in two layers.
    assert report["limits"]["layer_products"] == 2 * 96 * (320 + 192 + 3 * 128)
    assert report["profile_seconds"]["3 decoding"].keys() >= {"embed", "qkv", "attention", "down", "head"}


def test_a_server_is_given_the_work_that_is_reported(tiny_model):
    llm = spurdog.LLM(tiny_model, speculate="off")
    with (
        llm,
        serving(
            llm, Gate(llm), uvicorn.Server(uvicorn.Config(spurdog.create_app(llm), log_config=None))
        ) as served,
    ):
        url = served.url
        result = bench("--url", url, *SMALL, "--vocab-size", 256, "--json", "-")
        assert [row["clients"] for row in json.loads(result.stdout)["sweep"]] == [1, 3]
        assert llm.stats().generated_tokens == 2 + 4 * 5  # With the warm-up's two.
        refused = bench("--url", url, *SMALL)
        assert refused.exit_code == 1 and "is not a token id" in refused.stderr
    assert "Can't reach" in bench("--url", url).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give a MODEL or --url"),
        (["--url", "127.0.0.1:1"], "not a server's URL"),
        (["--url", "http://127.0.0.1:1", "--threads", "2"], "--threads is for a local model"),
        (["model", "--clients", "1,x"], "not a valid integer"),
    ],
)
def test_what_cant_be_measured_is_refused(arguments, words):
    result = bench(*arguments)
    assert result.exit_code and words in result.stderr
