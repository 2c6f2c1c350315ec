"""Starts and scrapes each exporter."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.exporter import isolated_env
from tests.support.tools import free_port

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
AS_PROMETHEUS = REQUEST[:-2] + (
    b"Accept: application/openmetrics-text;version=1.0.0\r\nAccept-Encoding: gzip\r\n\r\n"
)
_BYTECODE = tempfile.TemporaryDirectory()
_REPLY = memoryview(bytearray(16 * 2**20))  # Made once, so that no scrape pays for allocating it.


class Exporter:
    """Runs for as long as its `with` block. `start_seconds` is until it shows every GPU."""

    marker: bytes

    def __init__(self, node):
        self.node = node
        self.port = free_port()

    def __enter__(self):
        began = time.perf_counter()
        self.process = subprocess.Popen(
            self.command(),
            env=self.environment(),
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        while not self._shows_every_gpu():
            if self.process.poll() is not None or time.perf_counter() - began > 60:
                self.__exit__()
                raise SystemExit(f"{self.command()[0]} did not start")
            time.sleep(0.01)
        self.start_seconds = time.perf_counter() - began
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def environment(self):
        """Bytecode is kept, as pip keeps it. Compiling at each start would add time and memory."""
        environ = {**os.environ, **self.node.standin.env, "PYTHONPYCACHEPREFIX": _BYTECODE.name}
        environ.pop("PYTHONDONTWRITEBYTECODE", None)
        return environ

    def scrape(self, request=REQUEST):
        """Seconds and body, over a new connection."""
        size = 0
        with socket.socket() as connection:
            connection.settimeout(30)
            began = time.perf_counter()
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(request)
            while received := connection.recv_into(_REPLY[size:]):
                size += received
            seconds = time.perf_counter() - began
        return seconds, bytes(_REPLY[:size]).partition(b"\r\n\r\n")[2]

    def _shows_every_gpu(self):
        try:
            return self.scrape()[1].count(self.marker) >= len(self.node.standin.gpus)
        except OSError:
            return False


class Gpuvitals(Exporter):
    marker = b"\ngpuvitals_power_watts{"

    def command(self):
        program = Path(sys.executable).with_name("gpuvitals")
        return [program, f"--web.listen-address=127.0.0.1:{self.port}", *self.node.flags]

    def environment(self):
        return super().environment() | isolated_env(self.node.folder)


class Peer(Exporter):
    marker = b"\ngpu_power_usage_W{"

    def command(self):
        # At start it opens a socket to a private address, to learn its own.
        if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
            raise SystemExit("the peer may only run where there is no network but loopback")
        program = Path(sys.executable).with_name("nvitop-exporter")
        address = ["--bind-address", "127.0.0.1", "--port", str(self.port)]
        return [program, "--hostname", "bench", *address, "--interval", "1"]


def count_series(body):
    return sum(not line.startswith(b"#") for line in body.splitlines())
