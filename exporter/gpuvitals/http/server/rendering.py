"""The latest snapshot in each format: rendered when first asked for, and only once."""

import zlib
from collections.abc import Callable

from gpuvitals.collectors.encoder import OPENMETRICS
from gpuvitals.collectors.scrape import Scraper, enabled_collectors
from gpuvitals.http.server.messages import JSON
from gpuvitals.json_api import snapshot_record
from gpuvitals.json_api.records import encode
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings

_GZIP_CONTAINER = 31


class Renderings:
    def __init__(self, settings: Settings, latest: Callable[[], Snapshot]) -> None:
        self._settings = settings
        self._latest = latest
        self._scraper = Scraper(settings, enabled_collectors(settings))
        self._snapshot: Snapshot | None = None
        self._bodies: dict[tuple[str, bool], bytes] = {}

    def body(self, content_type: str, gzip: bool = False) -> bytes:
        snapshot = self._latest()
        if snapshot is not self._snapshot:
            self._snapshot, self._bodies = snapshot, {}
        bodies = self._bodies
        if (content_type, False) not in bodies:
            bodies[content_type, False] = self._render(snapshot, content_type)
        if (content_type, gzip) not in bodies:
            packer = zlib.compressobj(1, wbits=_GZIP_CONTAINER)
            bodies[content_type, True] = (
                packer.compress(bodies[content_type, False]) + packer.flush()
            )
        return bodies[content_type, gzip]

    def _render(self, snapshot: Snapshot, content_type: str) -> bytes:
        if content_type == JSON:
            return encode(snapshot_record(snapshot, self._settings))
        return self._scraper.render(snapshot, openmetrics=content_type == OPENMETRICS)
