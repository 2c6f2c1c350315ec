"""Gives `serve` its port back from the exporter of a `run` that took it while `serve` was down.

That exporter listens on an abstract socket that is named after its port, and ends when anyone
connects. Like the port, the name belongs to the network namespace and goes with its holder.
"""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import threading
from collections.abc import Callable

from gpuvitals.http.server.listener import AddressInUseError, bind
from gpuvitals.util.addresses import Address

_log = logging.getLogger(__name__)


def give_way_when_asked(port: int, stop: Callable[[], None]) -> None:
    def wait(listening: socket.socket) -> None:
        # The connection is never accepted, and so lasts until this process has ended.
        select.select([listening], [], [])
        _log.info("leaving port %d to a standalone exporter", port)
        stop()
        threading.Event().wait()

    listening = socket.socket(socket.AF_UNIX)
    try:
        listening.bind(_name(port))
        listening.listen()
    except OSError:  # A sandbox forbids it, or another run has that port on another address.
        listening.close()
    else:
        threading.Thread(target=wait, args=(listening,), name="handover", daemon=True).start()


def bind_or_take_over(address: Address) -> socket.socket:
    """Waits for as long as that exporter takes to end, which is until a suspended job resumes."""
    while True:
        try:
            return bind(address)
        except AddressInUseError:
            with socket.socket(socket.AF_UNIX) as connection:
                if connection.connect_ex(_name(address.port)):
                    return bind(address)  # Another program has the port, unless it has just left.
                _log.info("waiting for the exporter of a `gpuvitals run` to leave %s", address)
                with contextlib.suppress(ConnectionError):
                    connection.recv(1)


def _name(port: int) -> str:
    return f"\0gpuvitals-embedded-{port}"
