"""Network addresses, spelled as in Prometheus."""

from typing import NamedTuple


class Address(NamedTuple):
    """A host and port. An empty host means every interface."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """The address in `host:9477`, `:9477` or `[::1]:9477`."""
    host, colon, port = text.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if bracketed:
        host = host[1:-1]
    well_formed = all(char.isalnum() or char in ".-_%:" for char in host) and host.isascii()
    if not colon or not well_formed or (":" in host) != bracketed:
        raise ValueError(f"{text!r} is not an address such as 127.0.0.1:9477, :9477 or [::1]:9477")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise ValueError(f"{text!r} does not end in a port from 0 to 65535")
    return Address(host, int(port))
