"""One client's socket, and how long it may be kept."""

import asyncio
import socket
import ssl
from contextlib import suppress

from gpuvitals.http.server import limits


class Connection:
    """A connection that is closed when its latest timeout passes.

    Setting up asyncio's streams costs more than a whole scrape from the cache. So a plain socket
    is used directly until it would block.
    """

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    task: "asyncio.Task[None]"
    crowded = False  # The server had many connections when it accepted this one.

    def __init__(self, client: socket.socket, peer: str, context: ssl.SSLContext | None) -> None:
        self.socket, self.peer = client, peer
        self.active_at = asyncio.get_running_loop().time()
        self._context = context
        self._handed_over = self._streaming = False
        self._timer: asyncio.TimerHandle | None = None

    def allow(self, seconds: float | None) -> None:
        loop = asyncio.get_running_loop()
        self.active_at = loop.time()
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else loop.call_later(seconds, self.task.cancel)

    def expect_reading(self, seconds: float) -> None:
        """Closes the connection if output is unsent after `seconds`, whatever is written since."""
        if self._timer is None and self.writer.transport.get_write_buffer_size():
            self._timer = asyncio.get_running_loop().call_later(seconds, self._close_if_behind)

    def _close_if_behind(self) -> None:
        self._timer = None
        if self.writer.transport.get_write_buffer_size():
            self.task.cancel()

    async def open_streams(self) -> None:
        """Provides `reader` and `writer`, after the TLS handshake if there is one."""
        if self._streaming:
            return
        loop = asyncio.get_running_loop()
        self.reader = asyncio.StreamReader(limits.MAX_REQUEST_BYTES)
        protocol = asyncio.StreamReaderProtocol(self.reader)
        self._handed_over = True
        transport, _ = await loop.connect_accepted_socket(
            lambda: protocol, self.socket, ssl=self._context
        )
        self.writer = asyncio.StreamWriter(transport, protocol, self.reader, loop)
        self._streaming = True

    @property
    def certificate(self) -> dict[str, object] | None:
        return self.writer.get_extra_info("peercert") if self._context else None

    async def read(self) -> bytes:
        if not (self._streaming or self._context):
            with suppress(BlockingIOError):
                return self.socket.recv(limits.MAX_REQUEST_BYTES)
        await self.open_streams()
        return await self.reader.read(limits.MAX_REQUEST_BYTES)

    async def write(self, *parts: bytes) -> None:
        sent = 0
        if not (self._streaming or self._context):
            with suppress(BlockingIOError):
                sent = self.socket.sendmsg(parts)
            if sent == sum(map(len, parts)):
                return
        await self.open_streams()
        self.writer.write(b"".join(parts)[sent:])
        await self.writer.drain()

    async def discard_input(self) -> None:
        """Drops unread input, which would reset the connection and could lose the answer."""
        self.allow(limits.SECONDS_TO_DISCARD)
        await self.open_streams()
        if self.writer.can_write_eof():
            self.writer.write_eof()
        while await self.read():
            pass

    async def finish(self) -> None:
        """Waits until the client has what was written."""
        if self._streaming:
            self.allow(limits.SECONDS_TO_TAKE_RESPONSE)
            self.writer.close()
            await self.writer.wait_closed()

    def abort(self) -> None:
        if not self._handed_over:
            self.socket.close()
        elif not self._streaming:  # A transport that we never got to see will close it.
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        elif self.socket.fileno() >= 0:  # Aborting a transport that has closed can raise.
            self.writer.transport.abort()
        self.allow(None)
