"""The HTTP client of `top`, `why` and the peer exchange.

An answer is bounded in size and in total time. No redirect is followed and no proxy is taken
from the environment, so a request goes to the address that was checked and nowhere else.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import ipaddress
import logging
import os
import ssl
import threading
from collections.abc import Callable, Iterable
from http.client import HTTPException
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from gpuvitals.http.connections import POOL, Exchange, Route, TooLargeError
from gpuvitals.http.endpoints import Endpoint, IPAddress, look_up, peer_objection
from gpuvitals.util.errors import UsageError
from gpuvitals.util.files import FileWatch
from gpuvitals.util.text import printable

if TYPE_CHECKING:
    from gpuvitals.http.client_config import ClientConfig

DEFAULT_TIMEOUT = 5.0
DEFAULT_MAX_BYTES = 16 * 1024 * 1024
_HEADERS = {"User-Agent": "gpuvitals", "Accept": "application/json"}

Failure = Literal["forbidden", "refused", "unreachable", "timeout", "tls", "status", "garbage"]
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

log = logging.getLogger(__name__)


class FetchError(Exception):
    """A request failed. The message is one printable line, and `kind` suits a metric label."""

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
        self._watch = FileWatch(config_file) if config_file else None
        self._config = _load_config(self._watch) if self._watch else None
        self._peers_allow = tuple(peers_allow)
        self._reload_problem, self._reloading = "", threading.Lock()
        self._system_context = functools.cache(ssl.create_default_context)

    @property
    def scheme(self) -> str:
        """The default scheme, which is https when the settings file has a tls_config."""
        return "https" if self._config and self._config.contexts else "http"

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
        return self._fetch(self.endpoint(url), path, lambda _: given_by_user, timeout, max_bytes)

    def get_from_peer(
        self,
        address: str,
        path: str,
        *,
        allow_loopback: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        max_bytes: int = DEFAULT_MAX_BYTES,
        parse: Callable[[bytes], Any] = msgspec.json.decode,
    ) -> Any:
        """Blocks for the JSON at `path` of an untrusted `host:port`."""
        try:
            if "/" in address:
                raise ValueError("it must be host:port")
            endpoint = Endpoint.parse(address, self.scheme)
        except ValueError as problem:
            raise FetchError("forbidden", f"a peer's address is not usable: {problem}") from None

        def vet(ip: IPAddress) -> bool:
            if objection := peer_objection(ip, allow_loopback):
                raise FetchError("forbidden", f"{endpoint.authority} is {objection}")
            return any(ip in network for network in self._peers_allow)

        return self._fetch(endpoint, path, vet, timeout, max_bytes, parse)

    def _fetch(
        self,
        endpoint: Endpoint,
        path: str,
        vet: Callable[[IPAddress], bool],
        timeout: float,
        max_bytes: int,
        parse: Callable[[bytes], Any] = msgspec.json.decode,
    ) -> Any:
        """`vet` tells whether an address may get credentials, and raises if it may get nothing."""
        exchange = Exchange(endpoint.prefix + path, timeout, max_bytes)
        with self._reloading:
            self._reload()
        try:
            trust = {ip: vet(ip) for ip in look_up(endpoint.host).result(timeout)}
            status, body, trusted = self._ask_first(endpoint, trust, exchange)
            if status != 200:
                raise self._status_error(endpoint, status, trusted)
            return parse(body)
        except (TimeoutError, concurrent.futures.TimeoutError):
            raise FetchError("timeout", f"{endpoint} did not answer within {timeout:g} s") from None
        except OSError as error:
            raise _connection_error(endpoint, error) from None
        except TooLargeError:
            flaw = f"is larger than {max_bytes} bytes"
        except HTTPException:
            flaw = "is not HTTP or was cut short"
        except (msgspec.DecodeError, ValueError, RecursionError):
            flaw = "is not JSON"
        raise FetchError("garbage", f"the answer of {endpoint} {flaw}")

    def _ask_first(
        self, endpoint: Endpoint, trust: dict[IPAddress, bool], exchange: Exchange
    ) -> tuple[int, bytes, bool]:
        """Asks the first address that accepts. Returns the status, the body and its trust."""
        failure = OSError("the name has no address")
        config = self._config
        for ip, trusted in trust.items():
            context = None
            if endpoint.scheme == "https":
                context = (config and config.contexts.get(trusted)) or self._system_context()
            name = (config and config.server_name) or endpoint.host
            route = Route(str(ip), endpoint.port, context, name)
            headers = {"Host": endpoint.authority, **_HEADERS}
            if trusted and config and config.authorization:
                headers["Authorization"] = config.authorization
            if kept := POOL.take(route):
                with contextlib.suppress(OSError):  # If it is stale, a new one gets one try.
                    return *exchange.get(route, kept, headers), trusted
            try:
                connection = exchange.connect(route)
            except OSError as error:
                failure = error
            else:
                return *exchange.get(route, connection, headers), trusted
        raise failure

    def _reload(self) -> None:
        if self._watch and (self._watch.changed() or self._reload_problem):
            try:
                self._config, self._reload_problem = _load_config(self._watch), ""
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


def _load_config(watch: FileWatch) -> ClientConfig:
    from gpuvitals.http.client_config import load_client_config  # It imports yaml.

    return load_client_config(watch.path, watch)


def _connection_error(endpoint: Endpoint, error: OSError) -> FetchError:
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = f"the certificate of {endpoint} is not trusted ({error.verify_message})"
        return FetchError("tls", f"{problem}: see tls_config in --client.config.file")
    if isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError):
        hint = "it may want https://" if endpoint.scheme == "http" else "check the certificates"
        return FetchError("unreachable", f"{endpoint} hung up without an answer: {hint}")
    if isinstance(error, ssl.SSLError):
        reason = (error.reason or "no reason given").lower().replace("_", " ")
        return FetchError("tls", f"TLS with {endpoint} failed: {reason}")
    if isinstance(error, ConnectionRefusedError):
        return FetchError("refused", f"nothing listens at {endpoint}")
    return FetchError("unreachable", f"{endpoint} cannot be reached: {error.strerror or error}")
