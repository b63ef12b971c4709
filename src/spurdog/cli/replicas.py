"""`spurdog serve --replicas N`: N servers, each on its own cores or GPU, behind `spurdog route`."""

import ctypes
import http.client
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import click
from click.core import ParameterSource

from spurdog.cli import systemd
from spurdog.cli.options import say
from spurdog.cli.route import free_address, require_router, url_host

_LOOPBACK = "127.0.0.1"
_NOT_FORWARDED = ("replicas", "host", "port", "threads", "device", "api_key")
_USE_A_PROXY = "Leave it out, and have a proxy in front do that."
_REFUSED = {
    ("--ssl-", "--cors-origin", "--allow-host", "--root-path", "--timeout-keep-alive"): (
        f"clients talk to the router. {_USE_A_PROXY}"
    ),
    ("--generate-format", "--num_beams"): "/generate doesn't pass the router. Leave it out.",
    ("--on-demand",): "each would count on the same free memory. Name the models.",
    ("--allow-lora-updates",): "an update would reach only one of them. Name the adapters with --lora.",
    ("--allow-weight-updates",): "an update would reach only one of them. Start each server yourself.",
}
_FLUSH_SECONDS = 5
_PROBE_SECONDS, _SILENT_PROBES = 2, 5
"""A replica that leaves this many requests for /health in a row unanswered is killed."""
_PR_SET_PDEATHSIG = 1

replicas_option = click.option(
    "--replicas",
    type=click.IntRange(1),
    metavar="N",
    help="Runs N servers, each on its own cores or GPU, behind a router.",
)


def serve_replicas(ctx: click.Context) -> None:
    """Runs until a signal, or until the router or the last replica has ended."""
    if sys.platform == "win32":
        raise click.UsageError(
            "--replicas needs signals, which Windows lacks. Start each server yourself, then `spurdog route`."
        )
    flags = ctx.params
    arguments = _replica_arguments(ctx)
    shares = _shares(flags["replicas"], flags["device"], flags["threads"])
    require_router()
    host, port = free_address(flags["host"], flags["port"])
    children = _ChildProcesses(_environment(ctx))
    try:
        replicas = {}
        for hardware, cpus in shares:
            replica_port = free_address(_LOOPBACK, 0)[1]
            where = [f"--host={_LOOPBACK}", f"--port={replica_port}", hardware]
            replicas[replica_port] = children.start(["serve", *where, *arguments], cpus)
            if len(replicas) == 1:  # Wait for the first, so that downloading and compiling happen once.
                children.wait_until(lambda: all(_get(_LOOPBACK, each, "/health") for each in replicas))
        children.wait_until(lambda: all(_get(_LOOPBACK, each, "/health") for each in replicas))

        # The router drains for longer than the replicas, so it still forwards the end of a cancelled reply.
        drain_flag = f"--drain-timeout={flags['drain_timeout'] + _FLUSH_SECONDS}"
        urls = [f"http://{_LOOPBACK}:{replica_port}" for replica_port in replicas]
        router = children.start(["route", f"--host={host}", f"--port={port}", drain_flag, *urls])
        probe_host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
        children.wait_until(
            lambda: (
                json.loads(_get(probe_host, port, "/readiness") or "{}").get("healthy_workers") == len(urls)
            )
        )
        say(f"Ready on http://{url_host(host)}:{port}")
        systemd.notify_ready()
        _watch(children, router, replicas)
    except _StopRequested:
        pass
    finally:
        children.stop(flags["drain_timeout"] + 2 * _FLUSH_SECONDS)


def _replica_arguments(ctx: click.Context) -> list[str]:
    """Rebuilds a replica's command line from the flags and environment variables that were given."""
    options: list[str] = []
    models: list[str] = []
    for param in ctx.command.params:
        name = param.name or ""
        if name in _NOT_FORWARDED or ctx.get_parameter_source(name) in (None, ParameterSource.DEFAULT):
            continue
        value, flag = ctx.params.get(name), param.opts[0]
        if value is None or value is False or value == ():
            continue
        for prefixes, reason in _REFUSED.items():
            if flag.startswith(prefixes):
                raise click.UsageError(f"{flag} can't go with --replicas, since {reason}")
        value = json.dumps(value) if isinstance(value, dict) else value
        values = value if isinstance(value, tuple | list) else [value]
        if isinstance(param, click.Argument):
            models += values
        else:
            options += [flag if each is True else f"{flag}={each}" for each in values]
    return [*options, "--", *models]


def _environment(ctx: click.Context) -> dict[str, str]:
    """The children's environment, less the flags' variables. It carries the API key, hidden from `ps`."""
    read = [systemd.VARIABLE, *(param.envvar for param in ctx.command.params)]
    environment = {name: value for name, value in os.environ.items() if name not in read}
    if key := ctx.params.get("api_key"):
        environment["SPURDOG_API_KEY"] = key
    return environment


def _shares(count: int, device: str | None, threads: int | None) -> list[tuple[str, set[int]]]:
    """For each replica: the flag that gives it its threads or its GPU, and its CPUs."""
    from spurdog.runtime.devices.discovery import AUTO, CPU, find_gpus, open_driver, parse_device

    driver, number = parse_device(device or CPU)
    if driver == CPU:
        return [(f"--threads={each}", cpus) for each, cpus in _split_cores(count, threads)]
    if threads is not None:
        raise click.UsageError(f"--threads is for the CPU, but the device is {driver}. Leave it out.")
    if number is not None and device != AUTO:
        raise click.UsageError(f"--replicas puts one server on each GPU. Give the device as {driver}.")
    gpus = [gpu for gpu in find_gpus(driver, open_driver(driver)) if not gpu.software]
    if count > len(gpus):
        raise click.UsageError(
            f"{count} replicas need a GPU each, and {driver} has {len(gpus)}. Ask for fewer."
        )
    return [(f"--device={driver}:{gpu.number}", set()) for gpu in gpus[:count]]


def _split_cores(count: int, threads: int | None) -> list[tuple[int, set[int]]]:
    """The threads and the CPUs of each replica. With no CPUs, it may run on any."""
    from spurdog.runtime.devices.cpu import default_threads

    if threads is None:
        total = default_threads()
        if count > total:
            raise click.UsageError(
                f"{count} replicas need a core each, and there are {total}. "
                "Ask for fewer, or let them share cores with --threads 1."
            )
        threads = total // count
    cores = list(_cores())
    each = len(cores) // count
    if each < threads:
        return [(threads, set())] * count
    return [(threads, set().union(*cores[n * each : (n + 1) * each])) for n in range(count)]


def _cores() -> Iterator[set[int]]:
    """This process's CPUs, with those of one physical core together."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    yield from cores.values()


def _request(host: str, port: int, path: str) -> bytes | None:
    with closing(http.client.HTTPConnection(host, port, timeout=_PROBE_SECONDS)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return (reply.read() or b"{}") if reply.status == 200 else None


def _get(host: str, port: int, path: str) -> bytes | None:
    try:
        return _request(host, port, path)
    except (OSError, http.client.HTTPException):
        return None


def _is_silent(port: int) -> bool:
    """A replica that is failing or draining still answers, or refuses the connection."""
    try:
        _request(_LOOPBACK, port, "/health")
    except (OSError, http.client.HTTPException) as error:
        return isinstance(error, TimeoutError)
    return False


def _watch(
    children: "_ChildProcesses", router: subprocess.Popen[bytes], replicas: dict[int, subprocess.Popen[bytes]]
) -> None:
    silences = dict.fromkeys(replicas, 0)
    for turn in itertools.count():
        children.pause()
        if router.poll() is not None:
            raise click.ClickException(f"The router ended with status {router.returncode}.")
        for port, replica in list(replicas.items()):
            name = f"The replica at http://{_LOOPBACK}:{port}"
            if replica.poll() is not None:
                say(f"{name} ended with status {replicas.pop(port).returncode}.")
            elif silences[port] or turn % 10 == 0:
                silences[port] = silences[port] + 1 if _is_silent(port) else 0
                if silences[port] == _SILENT_PROBES:
                    # The router would wait on its open connections. Once they break, it retries elsewhere.
                    say(f"{name} has not answered for {_PROBE_SECONDS * _SILENT_PROBES} s. Killing it.")
                    replica.kill()
        if not replicas:
            raise click.ClickException("Every replica has ended.")


class _StopRequested(Exception):
    pass


class _ChildProcesses:
    """The spurdog commands that this process runs. It takes over SIGTERM and SIGINT, to pass them on."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._processes: list[subprocess.Popen[bytes]] = []
        self._signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.append(number))

    def start(self, arguments: list[str], cpus: set[int] | None = None) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            if sys.platform == "linux":
                # Should this process be killed, its children drain and end too.
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
                if cpus:
                    os.sched_setaffinity(0, cpus)

        process = subprocess.Popen(
            [sys.executable, "-m", "spurdog", *arguments],
            env=self._environment,
            preexec_fn=prepare,
            # Otherwise Ctrl-C would reach it from both the terminal and this process, ending its drain.
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def pause(self) -> None:
        time.sleep(0.1)
        if self._signals:
            raise _StopRequested

    def wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self.pause()
            for process in self._processes:
                if (status := process.poll()) is not None:
                    if status > 0:  # The child has already printed the cause.
                        raise click.exceptions.Exit(status)
                    raise click.ClickException(f"A replica or the router was stopped early, with {status}.")

    def stop(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        sent = 0
        while running := [process for process in self._processes if process.poll() is None]:
            if sent < max(1, len(self._signals)):
                sent += 1
                for process in running:
                    process.terminate()
            if time.monotonic() > deadline:
                for process in running:
                    process.kill()
            time.sleep(0.05)
