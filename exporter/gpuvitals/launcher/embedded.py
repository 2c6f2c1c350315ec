"""Keeps an exporter at the listen address for as long as the command runs."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from gpuvitals.launcher.embedded_main import STOP_SIGNAL
from gpuvitals.settings import Settings
from gpuvitals.util.addresses import Address

POLL_EVERY = 0.5
# A standalone exporter that is being restarted finds its port still free. Later, see handover.py.
LEAVE_FREE_FOR = 15.0
_MAX_BACKOFF = 60.0
_STOP_TIMEOUT = 3.0
_USAGE_ERROR = 2
# `-m` would put the job's working directory on the exporter's import path.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[1:];"
    "from gpuvitals.launcher.embedded_main import main; sys.exit(main())"
)


class EmbeddedExporter:
    """Serves from a child process, whenever nothing else does.

    The runs on a node share a lock, an abstract socket, which the kernel frees with its holder
    and which, like the port, belongs to the network namespace.
    """

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings = dataclasses.replace(settings, embedded=True)
        self._address = settings.listen_addresses[0]
        self._warn = warn
        self._stopping = threading.Event()
        self._starting = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._supervise, name="embedded-exporter", daemon=True).start()

    @property
    def is_serving(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def stop(self) -> None:
        with self._starting:
            self._stopping.set()
        if self._child is not None and self.is_serving:
            self._child.send_signal(STOP_SIGNAL)
            try:
                self._child.wait(_STOP_TIMEOUT)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(self._child.pid, signal.SIGKILL)
                    self._child.wait(_STOP_TIMEOUT)

    def _supervise(self) -> None:
        try:
            with socket.socket(socket.AF_UNIX) as lock:
                backoff = POLL_EVERY
                while self._acquire(lock) and self._wait_for_the_port():
                    began = time.monotonic()
                    if self._serve(lock) == _USAGE_ERROR and is_free(self._address):
                        return  # It has said why, and would only say so again.
                    ran_well = time.monotonic() - began > _MAX_BACKOFF
                    backoff = POLL_EVERY if ran_well else min(2 * backoff, _MAX_BACKOFF)
                    self._stopping.wait(backoff)
        except OSError as error:
            self._warn(f"cannot serve on {self._address}: {error.strerror}")

    def _acquire(self, lock: socket.socket) -> bool:
        while self._address.port and not lock.getsockname():
            try:
                lock.bind(f"\0gpuvitals-run-{self._address}"[:100])
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break  # A sandbox forbids it, and the port alone decides.
                if self._stopping.wait(POLL_EVERY):
                    return False
        return True

    def _wait_for_the_port(self) -> bool:
        free_from, is_foreign = 0.0, None
        while not self._stopping.is_set():
            if not is_free(self._address):
                if is_foreign is None and (is_foreign := _is_other_program(self._address)):
                    self._warn(
                        f"{self._address} is taken by another program, so no metrics are served;"
                        " choose another --web.listen-address"
                    )
                free_from = time.monotonic() + LEAVE_FREE_FOR
            elif time.monotonic() >= free_from:
                return True
            self._stopping.wait(POLL_EVERY)
        return False

    def _serve(self, lock: socket.socket) -> int | None:
        with self._starting:
            if self._stopping.is_set():
                return None
            # The child ends when its input closes, so it cannot outlive us.
            child = self._child = subprocess.Popen(
                [sys.executable, "-c", _CHILD, *filter(os.path.isabs, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=2,  # Naming it also passes on the /dev/null that fills a closed one.
                bufsize=0,
                env={**os.environ, "GPUVITALS_DISABLE": "1"},
                pass_fds=[lock.fileno()],
                start_new_session=True,  # Ctrl-C and Ctrl-Z are for the command.
            )
        assert child.stdin is not None
        with child.stdin:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(pickle.dumps(self._settings))
            return child.wait()


def is_free(address: Address) -> bool:
    """Binding without listening does not get in the way of a server that binds meanwhile."""
    family, kind, _, _, where = socket.getaddrinfo(
        address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM
    )[0]
    with socket.socket(family, kind) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(where)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise
    return True


def _is_other_program(address: Address) -> bool | None:
    """Whether what answers is surely no gpuvitals, or None if nothing has answered yet."""
    host = "127.0.0.1" if address.host in ("", "0.0.0.0") else address.host
    try:
        with socket.create_connection((host, address.port), timeout=2) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            answer = connection.recv(4096).lower()
    except ConnectionResetError:  # A server behind TLS does this.
        return False
    except OSError:
        return None
    return answer[:1].isalnum() and b"\r\nserver: gpuvitals" not in answer
