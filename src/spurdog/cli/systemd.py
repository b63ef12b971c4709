"""Tells systemd when the server is ready, for a unit of `Type=notify`."""

import os
import socket
from contextlib import suppress

VARIABLE = "NOTIFY_SOCKET"


def notify_ready() -> None:
    if address := os.environ.get(VARIABLE):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"READY=1", f"\0{address[1:]}" if address.startswith("@") else address)
