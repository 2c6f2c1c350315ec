"""The address at which other nodes reach this node's exporter."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping

from ..formats.roster import is_address
from .identity import digest
from .target import join_address

DEFAULT_PORT = 9477
_SIOCGIFADDR = 0x8915


def exporter_address(environ: Mapping[str, str], toward_master: str | None) -> str:
    """The advertised address, else the listen address, else the interface to the master."""
    for name in ("GPUVITALS_ADVERTISE_ADDRESS", "GPUVITALS_WEB_ADVERTISE_ADDRESS"):
        if environ.get(name):
            return _address(name, environ[name], environ, toward_master)
    name = "GPUVITALS_WEB_LISTEN_ADDRESS"
    listening = environ.get(name, "").replace(",", " ").split()
    if not listening:
        return join_address(toward_master or _own_host(environ), DEFAULT_PORT)
    return min((_address(name, t, environ, toward_master) for t in listening), key=is_loopback)


def _address(
    variable: str, text: str, environ: Mapping[str, str], toward_master: str | None
) -> str:
    host, _, port = text.strip().rpartition(":")
    if ":" not in text or text.endswith("]") or (":" in host and not host.startswith("[")):
        host, port = text.strip(), str(DEFAULT_PORT)
    host = host.strip("[]")
    if host in ("", "0.0.0.0", "::"):
        # The master's own name often resolves to its loopback, which is no use to the others.
        usable = toward_master and not _is_loopback_host(toward_master)
        host = toward_master if toward_master and usable else _own_host(environ)
    address = join_address(host, int(port) if port.isdecimal() and len(port) < 6 else 0)
    if not is_address(address):
        raise ValueError(f"{variable} is {text[:100]!r}, not HOST:PORT")
    return address


def _own_host(environ: Mapping[str, str]) -> str:
    return next((host for host in _own_hosts(environ) if not _is_loopback_host(host)), "127.0.0.1")


def _own_hosts(environ: Mapping[str, str]) -> Iterator[str]:
    """In the order that gloo and NCCL go by: a named interface, the host's name, any interface."""
    interfaces = [name for _, name in socket.if_nameindex()]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        prefixes = tuple(filter(None, environ.get(variable, "").lstrip("=").split(",")))
        yield from _hosts_of([name for name in interfaces if name.startswith(prefixes)])
    with contextlib.suppress(OSError):
        yield own_address_of(socket.gethostname())
    yield from _hosts_of(sorted(interfaces, key=lambda name: name.startswith("docker")))


def _hosts_of(interfaces: list[str]) -> Iterator[str]:
    for name in interfaces:
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as handle:
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
        except OSError:
            continue
        yield socket.inet_ntoa(answer[20:24])


def own_address_of(host: str) -> str:
    """The address that a name stands for. Raises OSError unless it is one of this host's."""
    family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as trial:
        trial.bind(address)
    return str(address[0]).partition("%")[0]


def is_loopback(address: str) -> bool:
    return _is_loopback_host(address.rpartition(":")[0].strip("[]"))


def _is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def network_id() -> str:
    """The same for exactly the processes that share a loopback interface. Empty if unknown."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return digest(file.read(), os.readlink("/proc/self/ns/net"))
    except OSError:
        return ""
