"""Tells systemd when the server is ready, for a unit of `Type=notify`."""

import os
import socket

from spurdog.cli.options import say

VARIABLE = "NOTIFY_SOCKET"


def notify_ready() -> None:
    if not (address := os.environ.get(VARIABLE)):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"READY=1", f"\0{address[1:]}" if address.startswith("@") else address)
    except OSError as error:
        say(f"Warning: can't write to {address} ({error.strerror}), so systemd will go on waiting.")
