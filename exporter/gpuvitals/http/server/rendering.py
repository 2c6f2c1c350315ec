"""The latest snapshot in each format: rendered when first asked for, and only once."""

import asyncio
import zlib
from collections.abc import Callable

from gpuvitals.collectors.encoder import OPENMETRICS
from gpuvitals.collectors.scrape import Scraper, enabled_collectors
from gpuvitals.http.server.messages import JSON
from gpuvitals.json_api import snapshot_record
from gpuvitals.json_api.records import encode
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.background import in_background
from gpuvitals.util.long_work import long_work
from gpuvitals.util.memory import return_large_blocks

_GZIP_CONTAINER = 31
# Jobs with no more series than this take a few milliseconds, which is not worth a thread.
_MAX_SERIES_ON_THE_LOOP = 2000


class Renderings:
    def __init__(self, settings: Settings, latest: Callable[[], Snapshot]) -> None:
        self._settings = settings
        self._latest = latest
        self._scraper = Scraper(settings, enabled_collectors(settings))
        self._snapshot: Snapshot | None = None
        self._bodies: dict[tuple[str, bool], bytes] = {}
        self._turn = asyncio.Lock()  # The collectors and the cache serve one rendering at a time.

    async def served_body(self, content_type: str, gzip: bool = False) -> bytes:
        """Like `body`, but the event loop goes on while a large snapshot is rendered."""
        snapshot = self._latest()
        if snapshot.training.series <= _MAX_SERIES_ON_THE_LOOP and not self._turn.locked():
            return self._body(snapshot, content_type, gzip)
        return_large_blocks()
        # A client that leaves must not pass the turn on while the thread still renders.
        return await asyncio.shield(self._in_turn(snapshot, content_type, gzip))

    def body(self, content_type: str, gzip: bool = False) -> bytes:
        return self._body(self._latest(), content_type, gzip)

    async def _in_turn(self, asked_for: Snapshot, content_type: str, gzip: bool) -> bytes:
        """Those who waited together share one rendering, or the queue could grow for ever."""
        key, before = (content_type, gzip), self._snapshot
        async with self._turn:
            cached = self._snapshot
            if cached is None or (cached is before and cached is not asked_for):
                cached = self._latest()
            if cached is self._snapshot and key in self._bodies:
                return self._bodies[key]
            render = long_work()(lambda: self._body(cached, *key))
            return await asyncio.wrap_future(in_background(render))

    def _body(self, snapshot: Snapshot, content_type: str, gzip: bool) -> bytes:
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
