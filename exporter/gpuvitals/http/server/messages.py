"""A request and its response, as routes see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"


@dataclass(frozen=True, slots=True)
class Request:
    method: str  # GET or HEAD: the server refuses the others.
    path: str  # It is percent-decoded.
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)  # Names are in lower case.
    peer: str = ""  # The client's IP address.
    local: str = ""  # The IP address that it connected to.
    client_certificate: Mapping[str, Any] | None = None  # Verified, where TLS asked for one.


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    body: bytes = b""
    content_type: str = TEXT
    headers: Mapping[str, str] = field(default_factory=dict)


def plain(status: int, line: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(status, f"{line}\n".encode(), TEXT, headers or {})
