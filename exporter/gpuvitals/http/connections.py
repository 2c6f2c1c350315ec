"""One GET by `http.client`, on a connection that is kept for the next."""

import http.client
import io
import resource
import socket
import ssl
import threading
import time
from typing import Any, NamedTuple

MAX_KEPT = 4096
SWEEP_SECONDS = 30.0


class Route(NamedTuple):
    """Requests share a connection only if all of this, so the client certificate too, is equal."""

    ip: str
    port: int
    context: ssl.SSLContext | None
    server_name: str

    def connect(self, deadline: float) -> socket.socket:
        plain = socket.create_connection((self.ip, self.port), time_left(deadline))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.context is None:
            return plain
        with plain:  # wrap_socket takes the descriptor over.
            plain.settimeout(time_left(deadline))
            return self.context.wrap_socket(plain, server_hostname=self.server_name)


class ConnectionPool:
    """Keeps one idle connection for each route. A thread owns the one that it has taken."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[Route, tuple[socket.socket, float]] = {}
        self._sweeping = False

    def take(self, route: Route) -> socket.socket | None:
        with self._lock:
            return self._idle.pop(route)[0] if route in self._idle else None

    def keep(self, route: Route, connection: socket.socket) -> None:
        # Three quarters of the descriptors are left for pages and for the server's clients.
        room = min(MAX_KEPT, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        with self._lock:
            # Peers are asked in turn, so evicting the oldest would close the next one needed.
            if route in self._idle or len(self._idle) >= room:
                connection.close()
                return
            self._idle[route] = connection, time.monotonic()
            if not self._sweeping:
                threading.Thread(target=self._sweep, name="connections", daemon=True).start()
                self._sweeping = True

    def _sweep(self) -> None:
        """Closes the connections that go unused for a whole period, until none is left."""
        while True:
            start = time.monotonic()
            time.sleep(SWEEP_SECONDS)
            with self._lock:
                for route in [each for each, (_, used) in self._idle.items() if used < start]:
                    self._idle.pop(route)[0].close()
                if not self._idle:
                    self._sweeping = False
                    return


POOL = ConnectionPool()  # There is one for the process, since descriptors are the process's.


class TooLargeError(Exception):
    """The response is over its size limit."""


class Get(NamedTuple):
    target: str
    headers: dict[str, str]
    deadline: float  # time.monotonic()
    max_bytes: int

    def send(self, route: Route, connection: socket.socket) -> tuple[int, bytes]:
        """Returns the status, and the body if that is 200. It keeps or closes the connection."""
        client = http.client.HTTPConnection(route.ip, route.port)
        client.sock = _BoundedSocket(connection, self.deadline, self.max_bytes)
        reusable = False
        try:
            client.request("GET", self.target, headers=self.headers)
            with client.getresponse() as response:
                if response.status != 200:
                    return response.status, b""
                body = response.read(self.max_bytes)  # read() allocates what the peer announces.
                if response.length:
                    raise http.client.IncompleteRead(body)
                reusable = not response.will_close
                return 200, body
        finally:
            if reusable:
                POOL.keep(route, connection)
            else:
                connection.close()


class _BoundedSocket(io.RawIOBase):
    """Stands between `http.client` and the socket, and enforces a deadline and a size limit.

    The library's own timeout starts anew with each read, so a trickle would never meet it.
    Bytes are counted on the wire, so that endless headers or chunk framing meet the limit too.
    """

    def __init__(self, connection: socket.socket, deadline: float, max_bytes: int) -> None:
        self._connection, self._deadline, self._bytes_left = connection, deadline, max_bytes

    def sendall(self, data: bytes) -> None:
        self._connection.settimeout(time_left(self._deadline))
        self._connection.sendall(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._connection.settimeout(time_left(self._deadline))
        count = self._connection.recv_into(buffer)
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise TooLargeError
        return count

    def close(self) -> None:
        """Does nothing: the library closes its socket before it has read the last body."""


def time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
