"""Listens, and keeps the number of connections bounded without ever turning a scrape away."""

import asyncio
import asyncio.sslproto
import errno
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable

from gpuvitals.http.server import limits
from gpuvitals.http.server.connection import Connection
from gpuvitals.util.addresses import Address
from gpuvitals.util.descriptors import affordable
from gpuvitals.util.errors import UsageError

_log = logging.getLogger(__name__)

_BACKLOG = 512


class AddressInUseError(UsageError):
    """Another process listens there."""


def bind(address: Address) -> socket.socket:
    try:
        if not address.host and socket.has_dualstack_ipv6():
            return socket.create_server(
                address, family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        found = socket.getaddrinfo(address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM)
        family, *_, location = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(location, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "the host name is not known"
        kind = AddressInUseError if number == errno.EADDRINUSE else UsageError
        raise kind(
            f"cannot listen on {address}: {cause.lower()}; set another --web.listen-address"
        ) from None


class Listener:
    def __init__(
        self, serve: Callable[[Connection], Awaitable[None]], context: ssl.SSLContext | None
    ) -> None:
        self._serve = serve
        self._context = context
        self._connections: set[Connection] = set()
        self._max_connections = affordable(limits.MAX_CONNECTIONS, 1)
        if context:  # asyncio would give each connection a 256 KiB buffer before its first byte.
            asyncio.sslproto.SSLProtocol.max_size = limits.MAX_REQUEST_BYTES

    async def accept_from(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listening.setblocking(False)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Clients inherit it.
        while True:
            try:
                client, peer = await loop.sock_accept(listening)
            except OSError:  # The process is most likely out of descriptors.
                self._evict()
                await asyncio.sleep(0.01)
                continue
            if len(self._connections) >= self._max_connections:
                self._evict()
            connection = Connection(client, peer[0], self._context)
            connection.crowded = len(self._connections) >= limits.MAX_CONNECTIONS_TO_KEEP_PEERS
            self._connections.add(connection)
            connection.task = loop.create_task(self._run(connection))
            await asyncio.sleep(0)  # A task that is cancelled before it starts cannot clean up.

    def _evict(self) -> None:
        """Closes the connection that has been quiet for longest."""
        if self._connections:
            quietest = min(self._connections, key=lambda connection: connection.active_at)
            self._connections.discard(quietest)
            quietest.task.cancel()

    async def _run(self, connection: Connection) -> None:
        connection.allow(limits.SECONDS_TO_SEND_REQUEST)
        try:
            await self._serve(connection)
            await connection.finish()
        except OSError as error:
            _log.debug("a connection ended: %s", error)
        except Exception:
            _log.exception("a connection failed")
        finally:
            connection.abort()
            self._connections.discard(connection)
