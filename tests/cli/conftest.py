import os
import signal
import subprocess
import sys

import pytest
from checkpoints import TINY, write_checkpoint
from cli.hub import mock_hub


@pytest.fixture
def spawn(tmp_path):
    """Starts the command, offline unless `env` says otherwise. `under` is a command to run it with."""
    processes = []
    # A shell's background job ignores SIGINT, and its children would too.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def spawn(*arguments, env=(), under=(), stdout=subprocess.PIPE):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HF_") and not name.lower().endswith("_proxy")
        }
        private = {"HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        process = subprocess.Popen(
            [*under, sys.executable, "-m", "spurdog", *map(str, arguments)],
            env=inherited | private | dict(env),
            cwd=tmp_path,
            stdout=stdout,
            stderr=subprocess.PIPE,
        )
        processes.append(process)
        return process

    yield spawn
    signal.signal(signal.SIGINT, previous)
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def command(spawn):
    """Runs the command to its end, and gives its exit status, stdout and stderr."""

    def command(*arguments, **options):
        process = spawn(*arguments, **options)
        out, err = process.communicate()
        return process.returncode, (out or b"").decode(), err.decode()

    return command


@pytest.fixture
def hub(tiny_model):
    with mock_hub(tiny_model) as hub:
        yield hub


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """It has no chat template and no EOS, and its context takes minutes to fill."""
    config = TINY | {"eos_token_id": None, "max_position_embeddings": 2**17}
    folder = write_checkpoint(tmp_path_factory.mktemp("endless"), config)
    (folder / "tokenizer_config.json").write_text("{}")
    return folder
