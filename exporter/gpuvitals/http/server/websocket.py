"""Pushes each snapshot to WebSocket clients. A slow client misses frames and delays nobody."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuvitals.http.server import limits
from gpuvitals.http.server.connection import Connection
from gpuvitals.http.server.messages import Request, Response, plain

if TYPE_CHECKING:
    from wsproto import WSConnection
    from wsproto.events import Event

# The kernel would otherwise queue megabytes of old snapshots for a client that does not read.
_SEND_BUFFER_BYTES = 128 * 1024
# A transport copies what it cannot send at once, so it gets the shared frame in pieces.
_PIECE_BYTES = 32 * 1024


def from_foreign_origin(request: Request, allowed: Collection[str]) -> bool:
    """Browsers let any site open a WebSocket to any host, and only name the site in Origin."""
    origin = request.headers.get("origin", "").lower()
    if not origin or origin in allowed or request.headers.get("sec-fetch-site") == "same-origin":
        return False
    # A script cannot set X-Forwarded-Host on a WebSocket, so it comes from a reverse proxy.
    hosts = (request.headers.get(name, "").lower() for name in ("host", "x-forwarded-host"))
    return not any(host and origin in (f"http://{host}", f"https://{host}") for host in hosts)


class _Client:
    def __init__(self, connection: Connection, protocol: "WSConnection") -> None:
        self.connection, self.protocol = connection, protocol
        self.sending: asyncio.Task[None] | None = None
        self._in_frame = asyncio.Lock()

    def offer(self, frame: bytes) -> None:
        """Sends it, unless the client still has an earlier one to take."""
        connection, transport = self.connection, self.connection.writer.transport
        if not (self.sending or transport.get_write_buffer_size()):
            connection.allow(None)
            self.sending = asyncio.create_task(self.send(frame))
            self.sending.add_done_callback(lambda _: setattr(self, "sending", None))
        connection.expect_reading(limits.SECONDS_TO_TAKE_RESPONSE)

    async def send(self, frame: bytes) -> None:
        writer = self.connection.writer
        async with self._in_frame:
            with suppress(OSError):  # The connection's own task sees the end too.
                for start in range(0, len(frame), _PIECE_BYTES):
                    if writer.is_closing():
                        return
                    writer.write(frame[start : start + _PIECE_BYTES])
                    self.connection.expect_reading(limits.SECONDS_TO_TAKE_RESPONSE)
                    await writer.drain()

    def send_last(self, frame: bytes) -> None:
        if not self._in_frame.locked():
            self.connection.writer.write(frame)


class SnapshotFeed:
    def __init__(
        self, latest_json: Callable[[], Awaitable[bytes]], allowed_origins: Collection[str]
    ) -> None:
        self._latest_json = latest_json
        self._allowed_origins = allowed_origins
        self.clients: dict[Connection, _Client] = {}
        self._pushing: asyncio.Task[None] | None = None

    def push(self) -> None:
        """Sends the latest snapshot, unless an earlier one is still being rendered."""
        if self.clients and (self._pushing is None or self._pushing.done()):
            self._pushing = asyncio.create_task(self._send_latest(self.clients.values()))

    async def flush(self) -> None:
        """Sends the latest snapshot, and waits until every client has taken it."""
        await self._until_sent()
        await self._send_latest(self.clients.values())
        await self._until_sent()

    async def _until_sent(self) -> None:
        if self._pushing:
            await asyncio.wait([self._pushing])
        if sending := [client.sending for client in self.clients.values() if client.sending]:
            await asyncio.wait(sending)

    async def serve(self, request: Request, connection: Connection) -> Response | None:
        """A refusal, or None once the client has left."""
        from wsproto import ConnectionType, WSConnection, events
        from wsproto.utilities import RemoteProtocolError

        await connection.open_streams()
        if from_foreign_origin(request, self._allowed_origins):
            return plain(403, "this origin is not allowed; see --web.allow-origin")
        if len(self.clients) >= limits.MAX_WEBSOCKETS:
            return plain(503, "too many WebSocket clients", {"Retry-After": "10"})
        protocol = WSConnection(ConnectionType.SERVER)
        headers = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in request.headers.items()]
        try:
            protocol.initiate_upgrade_connection(headers, request.path)
        except (RemoteProtocolError, ValueError):
            return plain(400, "bad WebSocket handshake", {"Sec-WebSocket-Version": "13"})
        list(protocol.events())
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        connection.writer.write(protocol.send(events.AcceptConnection()))
        client = self.clients[connection] = _Client(connection, protocol)
        try:
            await self._send_latest([client])
            await _listen(client)
        except asyncio.CancelledError:
            client.send_last(_frame(events.CloseConnection(code=1001)))
            raise
        finally:
            del self.clients[connection]
            if client.sending:
                client.sending.cancel()
        return None

    async def _send_latest(self, clients: Collection[_Client]) -> None:
        from wsproto.events import TextMessage

        frame = _frame(TextMessage((await self._latest_json()).decode()))
        for client in clients:
            client.offer(frame)


def _frame(event: "Event") -> bytes:
    """A server masks nothing and we offer no extension, so every client gets the same bytes."""
    from wsproto import connection

    return connection.Connection(connection.SERVER).send(event)


async def _listen(client: _Client) -> None:
    """Answers pings and a close. Anything else that a client sends is dropped."""
    from wsproto import events
    from wsproto.connection import ConnectionState

    protocol = client.protocol
    while data := await client.connection.reader.read(limits.MAX_REQUEST_BYTES):
        protocol.receive_data(data)
        for event in protocol.events():
            if isinstance(event, events.CloseConnection):
                if protocol.state is not ConnectionState.CLOSED:
                    await client.send(protocol.send(event.response()))
                return
            if isinstance(event, events.Ping):
                await client.send(protocol.send(event.response()))
        await asyncio.sleep(0)  # No call above yields to others while a client floods us.
