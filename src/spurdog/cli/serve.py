"""`spurdog serve`."""

import atexit
import errno
import gc
import math
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import spurdog
from spurdog.cli.config_file import config_option
from spurdog.cli.operating import hosts_for, operating_options, start_log, tls_context, warn_if_open
from spurdog.cli.options import host_option, mention_idle_gpu, model_options, port_option, say
from spurdog.cli.replicas import replicas_option, serve_replicas
from spurdog.cli.served_models import ServedModels
from spurdog.cli.shortfin import ListsCommand, shortfin_options
from spurdog.cli.systemd import notify_ready
from spurdog.core.options import LOGPROBS_MODES


@click.command(cls=ListsCommand)
@click.argument("models", nargs=-1, metavar="[NAME=]MODEL...")
@config_option
@host_option
@port_option
@operating_options
@model_options
@click.option("--default-model", metavar="NAME", help="Answers requests for a model that isn't served.")
@click.option(
    "--on-demand", is_flag=True, help="Also serves every cached model, loaded when it is asked for."
)
@click.option(
    "--on-demand-memory",
    type=float,
    metavar="GIB",
    help="For all the models.  [default: what is free at the start]",
)
@click.option(
    "--unload-after",
    type=float,
    metavar="SECONDS",
    help="Unloads an idle one.  [default: when room is needed]",
)
@click.option("--auto-truncate", is_flag=True, help="Cuts texts that are too long to embed or rerank.")
@click.option(
    "--response-store-size",
    type=click.IntRange(0),
    default=256,
    show_default=True,
    metavar="MIB",
    help="The memory for /v1/responses to store responses in.",
)
@click.option(
    "--lora", multiple=True, metavar="NAME=ADAPTER", help="A PEFT folder, a GGUF or a Hub id. Repeat it."
)
@click.option("--allow-lora-updates", is_flag=True, help="Lets clients load and unload adapters.")
@click.option("--allow-weight-updates", is_flag=True, help="Lets clients replace the weights, and pause.")
@click.option(
    "--include-eos", is_flag=True, help="Keeps the token that ends a reply in its ids and logprobs."
)
@click.option(
    "--logprobs-mode",
    type=click.Choice(LOGPROBS_MODES),
    help="Processed ones follow temperature and truncation.  [default: raw_logprobs]",
)
@click.option(
    "--allowed-media-domains",
    multiple=True,
    metavar="HOST",
    help="Lets images' URLs be fetched from there. Repeat it.",
)
@click.option(
    "--allowed-local-media-path", metavar="FOLDER", help="Lets images' file:// URLs be opened there."
)
@click.option(
    "--max-queue", type=int, metavar="N", help="Prompts that may wait before a 429.  [default: 4096]"
)
@click.option(
    "--drain-timeout",
    type=float,
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long requests may go on after SIGTERM or Ctrl-C.",
)
@click.option(
    "--timeout-keep-alive",
    type=click.IntRange(0),
    metavar="SECONDS",
    help="How long an idle connection stays open.  [default: 95]",
)
@click.option("--root-path", metavar="PATH", help="The prefix that a proxy in front takes off each path.")
@click.option(
    "--generate-format",
    type=click.Choice(["3.9", "3.2"]),
    default="3.9",
    show_default=True,
    help="The Shortfin release whose shape /generate gives unary text.",
)
@replicas_option
@shortfin_options
def serve(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    cors_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    ssl_certfile: str | None,
    ssl_keyfile: str | None,
    ssl_ca_certs: str | None,
    request_timeout: float | None,
    log_format: str,
    log_level: str,
    config: None,
    default_model: str | None,
    auto_truncate: bool,
    response_store_size: int,
    drain_timeout: float,
    timeout_keep_alive: int | None,
    root_path: str | None,
    generate_format: str,
    replicas: int | None,
    allow_lora_updates: bool,
    allow_weight_updates: bool,
    **flags: Any,
) -> None:
    """Serve each MODEL, or a sharktank export, with the APIs of OpenAI, Anthropic, Ollama and Shortfin."""
    from spurdog.server.http.access import AccessPolicy
    from spurdog.server.http.in_flight import check_timeout

    if allow_weight_updates and (flags["on_demand"] or flags["vmfb"]):
        raise click.UsageError("--allow-weight-updates can't go with --on-demand or --vmfb. Leave one out.")
    served_models = ServedModels(models, flags | {"enable_lora": allow_lora_updates})
    # click reads an empty variable as unset, but a secret that failed to arrive must not open the server.
    AccessPolicy(os.environ.get("SPURDOG_API_KEY") if api_key is None else api_key, cors_origin, allow_host)
    check_timeout(request_timeout)
    tls = tls_context(ssl_certfile, ssl_keyfile, ssl_ca_certs)
    if root_path and not (root_path.startswith("/") and root_path.isascii()):
        raise click.BadParameter("it must be ASCII, and start with a slash.", param_hint="--root-path")
    if not 0 <= drain_timeout < math.inf:
        raise click.BadParameter("it must be 0 or more seconds.", param_hint="--drain-timeout")
    if replicas:
        return serve_replicas(click.get_current_context())
    # Until the server handles SIGTERM, exit by exception, so that a download or compile cleans up its files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    start_log(log_format, log_level)
    # Bind first, so that a busy port fails before any download. Listen only once the models are ready.
    with _bind(host, port) as listener, served_models.load() as (llms, on_demand):
        from spurdog.server.http.connections import raise_file_limit
        from spurdog.server.http.registry import ModelRegistry
        from spurdog.server.http.runner import Runner

        address, port = listener.getsockname()[:2]
        warn_if_open(address, guarded=bool(api_key or ssl_ca_certs))
        app = spurdog.create_app(
            ModelRegistry(llms, default_model, on_demand),
            api_key=api_key,
            cors_origins=cors_origin,
            allowed_hosts=hosts_for(host, address, allow_host, keyed=bool(api_key)),
            request_timeout=request_timeout,
            generate_format=generate_format,
            num_beams=served_models.num_beams,
            allow_lora_updates=allow_lora_updates,
            auto_truncate=auto_truncate,
            response_store_size=response_store_size,
            allow_weight_updates=allow_weight_updates,
        )
        runner = Runner(app, drain_timeout, say)
        runner.config.root_path = (root_path or "").rstrip("/")
        if timeout_keep_alive is not None:
            runner.config.timeout_keep_alive = timeout_keep_alive
        runner.config.load()
        runner.config.ssl = tls
        _tune_interpreter()
        raise_file_limit()
        with _explain_listen_errors(host, port):
            listener.listen(runner.config.backlog)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn has them only while it runs.
            signal.signal(number, runner.handle_exit)
        for name, llm in llms.items():
            say(str(llm.info) if name == llm.name else f"{name} is {llm.info}")
            if llm.loras:
                say(f"Its adapters: {', '.join(llm.loras)}")
        if on_demand:
            names = ", ".join(model.name for model in on_demand.available())
            say(f"On demand: {names or 'nothing yet. Add models with `spurdog pull MODEL`.'}")
        if all(llm._bundle for llm in llms.values()):  # A sharktank export runs only on the CPU.
            mention_idle_gpu(click.get_current_context().params["device"])
        scheme = "https" if tls else "http"
        say(f"Serving on {scheme}://{f'[{address}]' if ':' in address else address}:{port}")
        notify_ready()
        runner.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    with _explain_listen_errors(host, port):
        # IPv4 sorts first, and is what clients of a name such as localhost can be relied on to try.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # There it would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _explain_listen_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"Port {port} on {host} is in use. Stop what is using it, or choose another --port."
        else:
            reason = getattr(error, "strerror", error)
            message = f"Can't listen on {host!r}, port {port}: {reason}. Check --host and --port."
        raise click.ClickException(message) from None


def _tune_interpreter() -> None:
    """Changes process-wide settings, which the server may do but the library must not."""
    # Objects from start-up are never freed. Freezing them keeps them out of later garbage collections.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise IREE's bindings report the frozen objects as leaks.
    # A large step makes thousands of objects and frees them again. The default would keep scanning those.
    gc.set_threshold(20_000)
    # After a step, the engine thread waits this long for the GIL if a large request is being parsed.
    sys.setswitchinterval(0.001)
