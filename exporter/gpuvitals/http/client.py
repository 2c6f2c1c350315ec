"""The HTTP client of `top`, `why` and the peer exchange.

An answer is bounded in size and in total time. No redirect is followed and no proxy is taken
from the environment, so a request goes to the address that was checked and nowhere else.
"""

from __future__ import annotations

import asyncio
import ipaddress
import json
import logging
import math
import os
import ssl
from collections.abc import Awaitable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import h11

from gpuvitals.http.endpoints import Endpoint, IPAddress, peer_objection, resolve
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

if TYPE_CHECKING:
    from gpuvitals.http.client_config import ClientConfig

DEFAULT_TIMEOUT = 5.0
DEFAULT_MAX_BYTES = 16 * 1024 * 1024

Failure = Literal["forbidden", "refused", "unreachable", "timeout", "tls", "status", "garbage"]
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

log = logging.getLogger(__name__)


class FetchError(Exception):
    """No usable answer. The message is one printable line; `kind` suits a metric label."""

    def __init__(self, kind: Failure, message: str, status: int | None = None) -> None:
        super().__init__(printable(message, 500))
        self.kind = kind
        self.status = status


class Client:
    """Reads JSON from exporters, from any thread. A wrong settings file raises UsageError."""

    def __init__(
        self,
        config_file: str | os.PathLike[str] | None = None,
        peers_allow: Iterable[Network] = (),
    ) -> None:
        self._config = _load_config(config_file) if config_file else None
        self._peers_allow = tuple(peers_allow)
        self._reload_problem = ""
        self._system_context: ssl.SSLContext | None = None

    @property
    def scheme(self) -> str:
        """Of an address given without one: https when the settings file has a tls_config."""
        return "https" if self._config and self._config.uses_tls else "http"

    def endpoint(self, url: str) -> Endpoint:
        """Parses a URL that the user typed."""
        try:
            return Endpoint.parse(url.strip(), self.scheme)
        except ValueError as problem:
            raise UsageError(printable(f"--url is not usable: {problem}")) from None

    def get(
        self,
        url: str,
        path: str,
        *,
        given_by_user: bool,
        timeout: float = DEFAULT_TIMEOUT,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> Any:
        """Blocks for the JSON at `url` + `path`. Credentials go only to a URL the user gave."""
        endpoint = self.endpoint(url)

        async def fetch() -> Any:
            routes = [(address, given_by_user) for address in await resolve(endpoint.host)]
            return await self._fetch(endpoint, routes, path, max_bytes)

        return asyncio.run(_bounded(fetch(), endpoint, timeout))

    def get_from_peer(
        self,
        address: str,
        path: str,
        *,
        allow_loopback: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> Any:
        """Blocks for the JSON at `path` of an untrusted `host:port`."""
        try:
            if "/" in address:
                raise ValueError("it must be host:port")
            endpoint = Endpoint.parse(address, self.scheme)
        except ValueError as problem:
            raise FetchError("forbidden", f"a peer's address is not usable: {problem}") from None

        async def fetch() -> Any:
            addresses = await resolve(endpoint.host)
            for ip in addresses:
                if objection := peer_objection(ip, allow_loopback):
                    raise FetchError("forbidden", f"{endpoint.authority} is {objection}")
            routes = [(ip, any(ip in net for net in self._peers_allow)) for ip in addresses]
            return await self._fetch(endpoint, routes, path, max_bytes)

        return asyncio.run(_bounded(fetch(), endpoint, timeout))

    async def _fetch(
        self, endpoint: Endpoint, routes: list[tuple[IPAddress, bool]], path: str, max_bytes: int
    ) -> Any:
        """Asks the first address that accepts. Each comes with whether it may get credentials."""
        self._reload()
        failure = OSError("the name has no address")
        for address, trusted in routes:
            try:
                reader, writer = await self._connect(endpoint, address, trusted)
            except OSError as error:
                failure = error
                continue
            authorization = self._config.authorization if self._config and trusted else ""
            try:
                status, body = await _exchange(
                    reader, writer, _request(endpoint, path, authorization), max_bytes
                )
            finally:
                writer.transport.abort()
            if status != 200:
                raise self._status_error(endpoint, status, trusted)
            return _decode(body)
        raise failure

    async def _connect(
        self, endpoint: Endpoint, address: IPAddress, trusted: bool
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if endpoint.scheme == "http":
            return await asyncio.open_connection(str(address), endpoint.port)
        name = (self._config and self._config.server_name) or endpoint.host
        return await asyncio.open_connection(
            str(address), endpoint.port, ssl=self._tls_context(trusted), server_hostname=name
        )

    def _tls_context(self, trusted: bool) -> ssl.SSLContext:
        if config := self._config:
            context = config.identified_context if trusted else config.anonymous_context
            if context:
                return context
        if self._system_context is None:
            self._system_context = ssl.create_default_context()
        return self._system_context

    def _reload(self) -> None:
        if not self._config or not self._config.changed_on_disk():
            return
        try:
            self._config = _load_config(self._config.files[0])
            self._reload_problem = ""
        except UsageError as error:
            if str(error) != self._reload_problem:
                log.error("keeping the previous client settings: %s", error)
            self._reload_problem = str(error)

    def _status_error(self, endpoint: Endpoint, status: int, trusted: bool) -> FetchError:
        message = f"{endpoint} answered with status {status}"
        if status in (401, 403):
            wanted = "a password" if status == 401 else "a client certificate"
            if not self._config:
                message = f"{endpoint} wants {wanted}: set --client.config.file"
            elif trusted:
                message = f"{endpoint} wants {wanted} other than that of --client.config.file"
            else:
                message = (
                    f"{endpoint} wants {wanted}, which goes only to a --url that you give "
                    "or to peers inside --peers.allow"
                )
        elif 300 <= status < 400:
            message += ", and redirects are not followed"
        return FetchError("status", message, status)


def _load_config(path: str | os.PathLike[str]) -> ClientConfig:
    from gpuvitals.http.client_config import load_client_config  # Imports yaml, which few need.

    return load_client_config(path)


async def _bounded(fetch: Awaitable[Any], endpoint: Endpoint, timeout: float) -> Any:
    try:
        return await asyncio.wait_for(fetch, timeout)
    except (asyncio.TimeoutError, TimeoutError):
        raise FetchError("timeout", f"{endpoint} did not answer within {timeout:g} s") from None
    except ssl.SSLCertVerificationError as error:
        problem = f"the certificate of {endpoint} is not trusted ({error.verify_message})"
        raise FetchError("tls", f"{problem}: see tls_config in --client.config.file") from None
    except ssl.SSLError as error:
        reason = (error.reason or "no reason given").lower().replace("_", " ")
        raise FetchError("tls", f"TLS with {endpoint} failed: {reason}") from None
    except ConnectionRefusedError:
        raise FetchError("refused", f"nothing listens at {endpoint}") from None
    except (ConnectionResetError, BrokenPipeError):
        hint = "it may want https://" if endpoint.scheme == "http" else "check the certificates"
        raise FetchError("unreachable", f"{endpoint} hung up without an answer: {hint}") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise FetchError("unreachable", f"{endpoint} cannot be reached: {reason}") from None
    except (h11.ProtocolError, ValueError) as error:
        flaw = "is not HTTP or was cut short" if isinstance(error, h11.ProtocolError) else error
        raise FetchError("garbage", f"the answer of {endpoint} {flaw}") from None


def _request(endpoint: Endpoint, path: str, authorization: str) -> h11.Request:
    headers = [
        ("Host", endpoint.authority),
        ("User-Agent", "gpuvitals"),
        ("Accept", "application/json"),
        ("Connection", "close"),
    ]
    if authorization:
        headers.append(("Authorization", authorization))
    return h11.Request(method="GET", target=endpoint.prefix + path, headers=headers)


async def _exchange(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: h11.Request, limit: int
) -> tuple[int, bytearray]:
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=16 * 1024)
    writer.write(connection.send(request) + connection.send(h11.EndOfMessage()))
    body, received = bytearray(), 0
    while True:
        event = connection.next_event()
        if event is h11.NEED_DATA:
            data = await reader.read(16 * 1024)
            if not data and not received:
                raise ConnectionResetError
            # Counted on the wire, so that endless headers or chunk framing meet the limit too.
            received += len(data)
            if received > limit:
                raise ValueError(f"is larger than {limit} bytes")
            connection.receive_data(data)
            await asyncio.sleep(0)  # Buffered reads do not yield, and the deadline needs a turn.
        elif isinstance(event, h11.Response) and event.status_code != 200:
            return event.status_code, body
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage):
            return 200, body


def _decode(body: bytearray) -> Any:
    try:
        return json.loads(body, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        raise ValueError("is not JSON") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
