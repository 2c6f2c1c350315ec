"""Where the HTTP client may go: URL parsing, name lookup, and the rules for untrusted peers."""

from __future__ import annotations

import asyncio
import ipaddress
import re
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from gpuvitals.settings import DEFAULT_PORT
from gpuvitals.util.addresses import Address

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

MAX_ADDRESSES_PER_NAME = 4
MAX_LOOKUPS_IN_FLIGHT = 64

_HOST_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63}){0,15}\.?", re.ASCII)
# Cloud metadata services that lie outside the link-local ranges.
_METADATA = {"fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16"}
_lookup_slots = threading.BoundedSemaphore(MAX_LOOKUPS_IN_FLIGHT)


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    host: str
    port: int
    prefix: str = ""

    @classmethod
    def parse(cls, url: str, default_scheme: str = "http") -> Endpoint:
        """Parses a URL or a `host:port`. A ValueError says what is wrong."""
        if len(url) > 2048 or not url.isprintable() or " " in url:
            raise ValueError("it is too long or holds a space or a control character")
        parts = urlsplit(url if "://" in url else f"{default_scheme}://{url}")
        if parts.scheme not in ("http", "https"):
            raise ValueError("it must start with http:// or https://")
        if "@" in parts.netloc:
            raise ValueError("a user and password belong in --client.config.file")
        if parts.query or parts.fragment:
            raise ValueError("it must have no ? or # part")
        host = parts.hostname or ""
        if not _HOST_NAME.fullmatch(host) and _literal(host) is None:
            raise ValueError("it names no valid host")
        try:
            port = parts.port
        except ValueError:
            port = 0
        if port == 0:
            raise ValueError("its port must be a number from 1 to 65535")
        default_port = DEFAULT_PORT if "://" not in url else 443 if parts.scheme == "https" else 80
        prefix = quote(parts.path.rstrip("/"), safe="/%:@")
        return cls(parts.scheme, host, port or default_port, prefix)

    @property
    def authority(self) -> str:
        return str(Address(self.host, self.port))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"


def peer_objection(address: IPAddress, allow_loopback: bool) -> str | None:
    """Why no request may go to an address that a job supplied, or None when one may."""
    if address.is_loopback:
        return None if allow_loopback else "a loopback address of another host"
    if address.is_link_local:
        return "a link-local address"
    if str(address).partition("%")[0] in _METADATA:
        return "a cloud metadata address"
    is_this_network = address.version == 4 and address.packed[0] == 0
    if address.is_multicast or address.is_reserved or address.is_unspecified or is_this_network:
        return "not the address of one host"
    return None


async def resolve(host: str) -> list[IPAddress]:
    return await asyncio.wrap_future(look_up(host))


def look_up(host: str) -> Future[list[IPAddress]]:
    """A lookup cannot be cancelled, so it runs on a daemon thread that the caller may abandon."""
    answer: Future[list[IPAddress]] = Future()
    answer.set_running_or_notify_cancel()
    if (address := _literal(host)) is not None:
        answer.set_result([address])
    elif _lookup_slots.acquire(blocking=False):
        threading.Thread(target=_look_up, args=(host, answer), name="lookup", daemon=True).start()
    else:
        raise OSError("too many name lookups are waiting")
    return answer


def _look_up(host: str, answer: Future[list[IPAddress]]) -> None:
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        found = dict.fromkeys(_literal(str(record[4][0])) for record in records)
        answer.set_result([ip for ip in found if ip is not None][:MAX_ADDRESSES_PER_NAME])
    except (OSError, UnicodeError):
        answer.set_exception(OSError("the name is not known"))
    finally:
        _lookup_slots.release()


def _literal(host: str) -> IPAddress | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address
