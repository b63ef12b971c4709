"""`spurdog serve` as an operator starts it: several models, variables, TLS and the log."""

import json
import shutil
import ssl
import subprocess

import click
import httpx
import pytest
from click.testing import CliRunner

from spurdog.cli import main
from spurdog.cli.environment import read_flags_from_environment
from spurdog.cli.operating import hosts_for, warn_if_open


@pytest.mark.skipif(not shutil.which("openssl"), reason="It makes the certificate.")
def test_a_server_set_up_by_variables_serves_two_models_over_tls(spawn, tiny_model, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    settings = {"API_KEY": "sesame", "SSL_CERTFILE": cert, "SSL_KEYFILE": key, "SSL_CA_CERTS": cert}
    settings |= {"LOG_FORMAT": "json", "THREADS": 1, "MAX_CONTEXT": 77}
    env = {f"SPURDOG_{name}": str(value) for name, value in settings.items()}
    process = spawn("serve", tiny_model, f"b={tiny_model}", "--port", 0, "--max-context", 88, env=env)
    url = next(line for line in process.stderr if line.startswith(b"Serving on")).split()[-1].decode()
    context = ssl.create_default_context(cafile=cert)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{url}/health", verify=context, trust_env=False)
    context.load_cert_chain(cert, key)
    with httpx.Client(base_url=url, verify=context, trust_env=False, timeout=60) as http:
        assert http.get("/v1/models").status_code == 401
        http.headers["x-api-key"] = "sesame"
        listed = [(each["id"], each["max_model_len"]) for each in http.get("/v1/models").json()["data"]]
        assert listed == [(str(tiny_model), 88), ("b", 88)]
        reply = http.post("/v1/completions", json={"model": "b", "prompt": "secret", "max_tokens": 2}).json()
    process.terminate()
    log = process.stderr.read().decode()
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["status"] for line in lines] == [401, 200, 200]
    assert (lines[-1]["id"], lines[-1]["model"]) == (reply["id"], "b")
    assert "secret" not in log and "sesame" not in log and process.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        ("a b --draft c", {}, "--draft is for one model"),
        ("a b --chat-template c", {}, "--chat-template is for one model"),
        ("a b --vmfb c", {}, "either MODEL or --vmfb"),
        ("a a=b", {}, "Two models are named 'a'"),
        ("a=", {}, "NAME=MODEL"),
        ("a --ssl-keyfile FILE", {}, "need --ssl-certfile"),
        ("a --ssl-certfile FILE", {}, "Give a PEM certificate"),
        ("a --request-timeout nan", {}, "positive number"),
        ("a", {"SPURDOG_API_KEY": ""}, "The API key must be"),
        ("a", {"SPURDOG_PORT": "many"}, "SPURDOG_PORT"),
        ("a a", {"SPURDOG_PORT": "tcp://127.0.0.1:1"}, "Two models"),
    ],
)
def test_a_mistake_is_refused_before_anything_loads(arguments, env, words):
    given = [__file__ if each == "FILE" else each for each in arguments.split()]
    result = CliRunner().invoke(main, ["serve", *given], env={"OPENBLAS_NUM_THREADS": "1", **env})
    assert result.exit_code and words in result.stderr


def test_each_flag_of_a_command_has_its_own_variable():
    read_flags_from_environment(main)
    commands = list(main.commands.values())
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        names = [each.envvar for each in command.params if isinstance(each, click.Option)]
        assert len(set(names)) == len(names) and all(name.startswith("SPURDOG_") for name in names)


@pytest.mark.parametrize(
    ("host", "address", "keyed", "warns", "hosts"),
    [
        ("127.0.0.1", "127.0.0.1", False, False, ()),
        ("Desk", "127.0.1.1", False, False, ("desk",)),
        ("0.0.0.0", "0.0.0.0", False, True, ("*",)),
        ("::", "::", True, False, ("*",)),
    ],
)
def test_the_address_decides_the_warning_and_the_hosts(capsys, host, address, keyed, warns, hosts):
    warn_if_open(address, guarded=keyed)
    assert ("--api-key" in capsys.readouterr().err) == warns
    assert hosts_for(host, address, (), keyed=keyed) == hosts
