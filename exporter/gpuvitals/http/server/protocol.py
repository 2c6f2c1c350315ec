"""HTTP/1.1 on one connection. h11 does the parsing."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

import h11

from gpuvitals.http.server import limits
from gpuvitals.http.server.connection import Connection
from gpuvitals.http.server.messages import Request, Response, plain
from gpuvitals.http.server.websocket import SnapshotFeed

if TYPE_CHECKING:
    from gpuvitals.http.server.security import WebSecurity

_log = logging.getLogger(__name__)

_ALWAYS = {"Server": "gpuvitals", "X-Content-Type-Options": "nosniff"}


class HttpServer:
    def __init__(
        self,
        route: Callable[[Request], Awaitable[Response]],
        feed: SnapshotFeed,
        security: "WebSecurity | None",
    ) -> None:
        self._route = route
        self._feed = feed
        self._security = security

    async def serve(self, connection: Connection) -> None:
        try:
            unread = await self._exchange(connection, b"")
            while unread is not None:
                connection.allow(limits.SECONDS_IDLE)
                await asyncio.sleep(0)  # Pipelined requests would never yield to other clients.
                unread = await self._exchange(connection, unread)
        except h11.RemoteProtocolError as error:
            await self._send(connection, plain(error.error_status_hint, "bad request"), last=True)
            await connection.discard_input()

    async def _exchange(self, connection: Connection, unread: bytes) -> bytes | None:
        """Answers one request. Returns the bytes after it, or None if no other may follow."""
        event, unread = await _read_head(connection, unread)
        if event is None:
            return None
        connection.allow(limits.SECONDS_TO_TAKE_RESPONSE)
        request = _request(event, connection)
        last = True
        if request.method not in ("GET", "HEAD"):
            response = plain(405, "read-only", {"Allow": "GET, HEAD"})
        elif _has_body(request):
            response = plain(400, "a request must have no body")
        elif answer := await self._answer(request, connection):
            options = request.headers.get("connection", "") + answer.headers.get("Connection", "")
            response, last = answer, "close" in options.lower() or event.http_version < b"1.1"
            last |= connection.crowded and request.headers.get("user-agent") == "gpuvitals"
        else:
            return None
        await self._send(connection, response, last, with_body=request.method != "HEAD")
        if _has_body(request):
            await connection.discard_input()
        return None if last else unread

    async def _answer(self, request: Request, connection: Connection) -> Response | None:
        """Returns None after a WebSocket has taken the connection over."""
        if self._security and (refusal := await self._security.refusal(request)):
            return refusal
        upgrade = request.headers.get("upgrade", "").lower() == "websocket"
        if upgrade and request.method == "GET" and request.path in ("/", "/ws"):
            return await self._feed.serve(request, connection)
        try:
            return await self._route(request)
        except Exception:
            _log.exception("could not answer %s", request.path)
            return plain(500, "internal error; the exporter's log has the cause")

    async def _send(
        self, connection: Connection, response: Response, last: bool, with_body: bool = True
    ) -> None:
        headers = {
            **_ALWAYS,
            "Content-Type": response.content_type,
            **response.headers,
            **(self._security.response_headers if self._security else {}),
            "Content-Length": str(len(response.body)),
        }
        if last:
            headers["Connection"] = "close"
        head = _head(response.status, tuple(headers.items()))
        await connection.write(head, response.body if with_body else b"")


async def _read_head(connection: Connection, unread: bytes) -> tuple[h11.Request | None, bytes]:
    """A request's line and headers, unless the client has left, and the bytes after them."""
    parser = h11.Connection(h11.SERVER, limits.MAX_REQUEST_BYTES)
    event: object = h11.NEED_DATA
    received = 0
    while event is h11.NEED_DATA:
        data, unread = unread or await connection.read(), b""
        received += len(data)
        parser.receive_data(data)
        event = parser.next_event()
    unread = parser.trailing_data[0]
    if received - len(unread) > limits.MAX_REQUEST_BYTES:  # h11 limits only unfinished ones.
        raise h11.RemoteProtocolError("too long", 431)
    return event if isinstance(event, h11.Request) else None, unread


@functools.lru_cache(maxsize=16)
def _head(status: int, headers: tuple[tuple[str, str], ...]) -> bytes:
    """Encodes a head. It is cached, since h11 takes as long for that as to parse a request."""
    head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=list(headers))
    return h11.Connection(h11.SERVER).send(head)


def _has_body(request: Request) -> bool:
    headers = request.headers
    return "transfer-encoding" in headers or bool(headers.get("content-length", "").strip("0"))


def _request(event: h11.Request, connection: Connection) -> Request:
    target = event.target.decode("latin-1")
    if target.startswith("/"):
        path, _, query = target.partition("?")
    else:
        try:
            _, _, path, query, _ = urlsplit(target)
        except ValueError:
            raise h11.RemoteProtocolError("bad target") from None
    headers: dict[str, str] = {}
    for raw_name, raw_value in event.headers:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return Request(
        event.method.decode("latin-1"),
        unquote(path),
        dict(parse_qsl(query)) if query else {},
        headers,
        peer=_host(connection.peer),
        local=_host(connection.socket.getsockname()[0]),
        client_certificate=connection.certificate,
    )


def _host(host: str) -> str:
    """A dual-stack socket reports IPv4 addresses as ::ffff:a.b.c.d."""
    return host.removeprefix("::ffff:") if "." in host else host
