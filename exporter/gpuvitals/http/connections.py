"""One GET by `http.client`, on a connection that is kept for the next."""

import http.client
import io
import resource
import socket
import ssl
import threading
import time
from typing import Any, NamedTuple

MAX_KEPT = 4096  # A kept TLS connection takes about 26 KiB.
SWEEP_SECONDS = 30.0


class TooLargeError(Exception):
    """The response is over its size limit."""


class Route(NamedTuple):
    """Requests share a connection only if all of this, so the client certificate too, is equal."""

    ip: str
    port: int
    context: ssl.SSLContext | None
    server_name: str


class ConnectionPool:
    """Keeps one idle connection for each route. A thread owns the one that it has taken."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[Route, socket.socket] = {}
        self._sweeper = threading.Thread(target=self._sweep, name="connections", daemon=True)

    def take(self, route: Route) -> socket.socket | None:
        with self._lock:
            return self._idle.pop(route, None)

    def keep(self, route: Route, connection: socket.socket) -> bool:
        # Three quarters of the descriptors are left for pages and for the server's clients.
        room = min(MAX_KEPT, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        with self._lock:
            # Peers are asked in turn, so evicting the oldest would close the next one needed.
            if route in self._idle or len(self._idle) >= room:
                return False
            if self._sweeper.ident is None:
                self._sweeper.start()
            self._idle[route] = connection
            return True

    def _sweep(self) -> None:
        """Closes even those in regular use, so that certificates are checked again."""
        while True:
            time.sleep(SWEEP_SECONDS)
            with self._lock:
                while self._idle:
                    self._idle.popitem()[1].close()


POOL = ConnectionPool()  # There is one for the process, since descriptors are the process's.


class Exchange(io.RawIOBase):
    """One request. `http.client` takes it for a socket, so it can enforce both limits.

    The library's own timeout starts anew with each read, so a trickle would never meet it.
    Bytes are counted on the wire, so that endless headers or chunk framing meet the limit too.
    """

    def __init__(self, target: str, timeout: float, max_bytes: int) -> None:
        self._target, self._max_bytes = target, max_bytes
        self._deadline = time.monotonic() + timeout

    def connect(self, route: Route) -> socket.socket:
        plain = socket.create_connection((route.ip, route.port), self._time_left())
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if route.context is None:
            return plain
        with plain:  # wrap_socket takes the descriptor over.
            plain.settimeout(self._time_left())
            return route.context.wrap_socket(plain, server_hostname=route.server_name)

    def get(self, route: Route, sock: socket.socket, headers: dict[str, str]) -> tuple[int, bytes]:
        """Returns the status, and the body if that is 200. It keeps or closes the socket."""
        client = http.client.HTTPConnection(route.ip, route.port)
        client.sock, self._socket, self._received, kept = self, sock, 0, False
        try:
            client.request("GET", self._target, headers=headers)
            with client.getresponse() as response:
                if response.status != 200:
                    return response.status, b""
                body = response.read(self._max_bytes)  # read() allocates what the peer announces.
                if response.length:
                    raise http.client.IncompleteRead(body)
                kept = not response.will_close and POOL.keep(route, sock)
                return 200, body
        finally:
            if not kept:
                sock.close()

    def sendall(self, data: bytes) -> None:
        self._socket.settimeout(self._time_left())
        self._socket.sendall(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._socket.settimeout(self._time_left())
        count = self._socket.recv_into(buffer)
        self._received += count
        if self._received > self._max_bytes:
            raise TooLargeError
        return count

    def close(self) -> None:
        """Does nothing: the library closes its socket before it has read the last body."""

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left
