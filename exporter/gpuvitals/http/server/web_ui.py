"""The web UI at `/`, its files under `/static/`, and the `/history` that fills its charts."""

from __future__ import annotations

import os
import time
import zlib
from typing import TYPE_CHECKING

from gpuvitals.http.server.history import History
from gpuvitals.http.server.messages import JSON, Request, Response
from gpuvitals.json_api.records import encode
from gpuvitals.ui import web

if TYPE_CHECKING:
    from collections.abc import Iterable

    from gpuvitals.sampling.sampler import Sampler
    from gpuvitals.sampling.snapshot import Snapshot

_FOLDER = os.path.join(os.path.dirname(web.__file__), "static")
_CONTENT_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
# With trusted types required and none allowed, the browser itself refuses to parse text as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)


class WebUiRoutes:
    def __init__(self, sampler: Sampler, past: Iterable[Snapshot]) -> None:
        self._history = History()
        for snapshot in past:
            self._history.record(snapshot)
        sampler.subscribe(self._history.record)

    async def handle(self, request: Request) -> Response | None:
        if request.path == "/history":
            body = encode(self._history.recent(time.time()))
            return Response(200, body, JSON, {"Cache-Control": "no-store"})
        if request.path == "/":
            return _file(request, "index.html")
        folder, _, name = request.path.rpartition("/")
        if folder == "/static" and name in os.listdir(_FOLDER):
            return _file(request, name)
        return None


def _file(request: Request, name: str) -> Response | None:
    content_type = _CONTENT_TYPES.get(name.rpartition(".")[2])
    if not content_type:
        return None
    # Read each time: these are a few KiB that an exporter nobody looks at should not hold.
    with open(os.path.join(_FOLDER, name), "rb") as file:
        body = file.read()
    headers = {
        "ETag": f'"{zlib.crc32(body):08x}"',
        "Cache-Control": "no-cache",
        "Content-Security-Policy": _POLICY,
        "Referrer-Policy": "no-referrer",
    }
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(304, b"", content_type, headers)
    return Response(200, body, content_type, headers)
