"""The flags of `spurdog serve` for access, TLS and the log."""

import logging
import ssl
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address
from typing import Any, NoReturn, TypeVar

import click

from spurdog.cli.options import say

_Command = TypeVar("_Command", bound=Callable[..., Any])


def operating_options(command: _Command) -> _Command:
    file = partial(click.option, type=click.Path(exists=True, dir_okay=False), metavar="FILE")
    several = partial(click.option, multiple=True)
    options = [
        click.option("--api-key", metavar="KEY", help="Clients must send it. SPURDOG_API_KEY hides it."),
        several("--cors-origin", metavar="ORIGIN", help="Lets that site's pages call. Repeat it, or give *."),
        several("--allow-host", metavar="NAME", help="A name to answer to. Repeat it, or give *."),
        file("--ssl-certfile", help="Serves HTTPS with this PEM certificate chain."),
        file("--ssl-keyfile", help="Its private key.  [default: in the certificate's file]"),
        file("--ssl-ca-certs", help="Clients must show a certificate from one of these authorities."),
        click.option(
            "--request-timeout", type=float, metavar="SECONDS", help="Ends a request that lasts longer."
        ),
        click.option(
            "--log-format",
            type=click.Choice(["text", "json", "off"]),
            default="text",
            show_default=True,
            help="The line on stderr for each request.",
        ),
        click.option(
            "--log-level",
            type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
            default="info",
            show_default=True,
            help="Requests are logged at info.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def warn_if_open(address: str, *, guarded: bool) -> None:
    if not (guarded or ip_address(address).is_loopback):
        say(f"Warning: anyone who can reach {address} can use this server. Set --api-key.")


def hosts_for(host: str, address: str, given: tuple[str, ...], *, keyed: bool) -> tuple[str, ...]:
    """`create_app`'s allowed hosts, when `--host` has resolved to `address`."""
    if not given and (keyed or not ip_address(address).is_loopback):
        return ("*",)
    return given if host == address or ":" in host else (*given, host.lower())


def tls_context(certfile: str | None, keyfile: str | None, ca_certs: str | None) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile or ca_certs:
            raise click.UsageError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile, _no_password)
    except ssl.SSLError as error:
        raise click.ClickException(
            f"Can't serve TLS with {certfile} ({error.reason or 'not PEM, or no key'}). "
            "Give a PEM certificate in --ssl-certfile, and its own key in --ssl-keyfile."
        ) from None
    if ca_certs:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(ca_certs)
        except ssl.SSLError:
            raise click.ClickException(f"{ca_certs} has no PEM certificate. Check --ssl-ca-certs.") from None
    return context


def _no_password() -> NoReturn:
    """OpenSSL would otherwise wait for one on the terminal."""
    raise click.ClickException("The TLS key is encrypted. Decrypt it with `openssl pkey`.")


def start_log(log_format: str, level: str) -> None:
    from spurdog.server.http.request_log import LOGGER, JsonFormatter

    handler, number = logging.StreamHandler(), logging.getLevelNamesMapping()[level.upper()]
    text = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    handler.setFormatter(JsonFormatter() if log_format == "json" else text)
    logging.getLogger().addHandler(handler)
    logging.getLogger().setLevel(max(number, logging.WARNING))  # Other libraries' detail stays out.
    logging.getLogger("spurdog").setLevel(number)
    logging.getLogger(LOGGER).disabled = log_format == "off"
