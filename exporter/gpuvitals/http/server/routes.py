"""What each path answers. All routes are read-only."""

import asyncio
from collections.abc import Iterable

from gpuvitals.http.server.job_routes import JobRoutes
from gpuvitals.http.server.messages import JSON, Request, Response, plain
from gpuvitals.http.server.negotiation import accepts_gzip, metrics_format
from gpuvitals.http.server.rendering import Renderings
from gpuvitals.http.server.report_routes import ReportRoutes
from gpuvitals.http.server.web_ui import WebUiRoutes
from gpuvitals.json_api.records import encode
from gpuvitals.sampling.jobs_stage import PATIENCE
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings

_SHOWING_JOBS = ("/metrics", "/json", "/jobs/", "/peer")


async def catch_up(sampler: Sampler) -> None:
    """Has calm jobs read, if the last sample left them out. It waits only briefly for that."""
    if reading := sampler.catch_up():
        await asyncio.wait([asyncio.wrap_future(reading)], timeout=PATIENCE)


class Routes:
    def __init__(
        self,
        settings: Settings,
        sampler: Sampler,
        renderings: Renderings,
        past: Iterable[Snapshot] = (),
    ) -> None:
        self._sampler = sampler
        self._renderings = renderings
        self._jobs = JobRoutes(settings, lambda: sampler.latest)
        self._reports = ReportRoutes(settings)
        self._web_ui = WebUiRoutes(sampler, past)

    async def handle(self, request: Request) -> Response:
        if request.path.startswith(_SHOWING_JOBS):
            await catch_up(self._sampler)
        match request.path:
            case "/metrics":
                return await self._snapshot(
                    request, metrics_format(request.headers.get("accept", ""))
                )
            case "/json":
                return await self._snapshot(request, JSON)
            case "/health":
                return plain(200, "ok")
            case "/ready":
                return plain(200, "ready") if self._sampler.ready else plain(503, "starting")
            case "/schema.json":
                from gpuvitals.json_api.schema import SNAPSHOT_SCHEMA

                return Response(200, encode(SNAPSHOT_SCHEMA), JSON)
            case "/ws":
                return plain(426, "this is a WebSocket", {"Upgrade": "websocket"})
        response = (
            await self._jobs.handle(request)
            or await self._reports.handle(request)
            or await self._web_ui.handle(request)
        )
        return response or plain(404, "not found; try /metrics, /json or /")

    async def _snapshot(self, request: Request, content_type: str) -> Response:
        gzip = accepts_gzip(request.headers.get("accept-encoding", ""))
        headers = {"Cache-Control": "no-store", "Vary": "Accept, Accept-Encoding"}
        if gzip:
            headers["Content-Encoding"] = "gzip"
        body = await self._renderings.served_body(content_type, gzip)
        return Response(200, body, content_type, headers)
