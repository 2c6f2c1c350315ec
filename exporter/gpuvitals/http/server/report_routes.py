"""The routes about lasting reports: /reports and /reports/<job_id>."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from gpuvitals.http.server.messages import JSON, Request, Response, plain
from gpuvitals.json_api.records import encode
from gpuvitals.settings import Settings
from gpuvitals.util.background import in_background

DEADLINE = 4.0
_PATH = "/reports"
_DEFAULT_LIMIT, _MAX_LIMIT = 100, 10_000
_MAX_SKIPPED = 16
_NO_REPORT = plain(404, "no report of that job on this node: /reports lists them")
_NO_ANSWER = plain(503, "the folder of reports is busy or does not answer")


class ReportRoutes:
    """Reads on one thread at a time, so that a hung folder holds one thread and no client."""

    def __init__(self, settings: Settings) -> None:
        self._state_dir = settings.state_dir if settings.keeps_state else None
        self._reading: Future[Response] | None = None

    async def handle(self, request: Request) -> Response | None:
        if request.path == _PATH:
            limit = request.query.get("limit", str(_DEFAULT_LIMIT))
            if not (limit.isdecimal() and len(limit) < 6 and 0 < int(limit) <= _MAX_LIMIT):
                return plain(400, f"limit must be a number from 1 to {_MAX_LIMIT}")
            return await self._read(lambda: self._listing(request.query.get("job"), int(limit)))
        if request.path.startswith(f"{_PATH}/"):
            return await self._read(lambda: self._report(request.path.removeprefix(f"{_PATH}/")))
        return None

    async def _read(self, work: Callable[[], Response]) -> Response:
        try:
            return await asyncio.wait_for(self._in_turn(work), DEADLINE)
        except asyncio.TimeoutError:
            return _NO_ANSWER
        except OSError as error:
            return plain(503, f"the folder of reports cannot be read: {error.strerror}")

    async def _in_turn(self, work: Callable[[], Response]) -> Response:
        while self._reading and not self._reading.done():
            await asyncio.sleep(0.02)
        self._reading = in_background(work)
        return await asyncio.wrap_future(self._reading)

    def _listing(self, wanted: str | None, limit: int) -> Response:
        from gpuvitals.reports.archive import Archive  # Many exporters are only ever scraped.
        from gpuvitals.reports.matching import matching

        jobs, skipped = [], []
        if self._state_dir:
            archive = Archive(self._state_dir)
            if wanted:
                jobs = matching(archive.jobs(keep=lambda job: matching([job], wanted)), wanted)
            else:
                jobs = archive.jobs(newest=limit)
            skipped = archive.skipped[:_MAX_SKIPPED]
        jobs.sort(key=lambda job: -(job.updated_at_unix_ms or 0))
        return Response(200, encode({"jobs": jobs[:limit], "skipped": skipped}), JSON)

    def _report(self, job_id: str) -> Response:
        from gpuvitals.reports.archive import Archive

        report = Archive(self._state_dir).report(job_id) if self._state_dir else None
        return Response(200, encode(report), JSON) if report else _NO_REPORT
