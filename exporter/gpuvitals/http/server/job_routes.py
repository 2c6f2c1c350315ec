"""The routes about jobs: /jobs/<job_id>, /sd, and /peer, which other exporters read."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from gpuvitals.http.server.messages import JSON, Request, Response, plain
from gpuvitals.json_api.records import encode
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.addresses import Address, parse_address

if TYPE_CHECKING:
    from gpuvitals.http.client import Client
    from gpuvitals.jobs.model import Job

_JOBS = "/jobs/"
_NO_SUCH_JOB = plain(404, "no such job on this node: /json lists the jobs")


def _json(value: Any) -> Response:
    return Response(200, encode(value), JSON)


class JobRoutes:
    def __init__(self, settings: Settings, latest: Callable[[], Snapshot]) -> None:
        self._settings, self._latest = settings, latest
        self._client: Client | None = None
        self._gathering: dict[str, asyncio.Future[Response]] = {}

    async def handle(self, request: Request) -> Response | None:
        if request.path == "/sd":
            return await self._discovery(request)
        if request.path == "/peer":
            job = self._job(request.query.get("job", ""))
            return peer_response(job, request) if job else _NO_SUCH_JOB
        if request.path.startswith(_JOBS):
            job = self._job(request.path.removeprefix(_JOBS))
            return await self._whole(job) if job else _NO_SUCH_JOB
        return None

    def _job(self, job_id: str) -> Job | None:
        return next((job for job in self._latest().training.jobs if job.job_id == job_id), None)

    async def _whole(self, job: Job) -> Response:
        """However many ask, the other nodes are asked about once in a sample."""
        if job.job_id not in self._gathering:
            loop = asyncio.get_running_loop()
            future = self._gathering[job.job_id] = loop.run_in_executor(None, self._gatherer(job))
            keep = self._settings.sample_interval / 2
            future.add_done_callback(
                lambda _: loop.call_later(keep, self._gathering.pop, job.job_id)
            )
        return await asyncio.shield(self._gathering[job.job_id])

    def _gatherer(self, job: Job) -> Callable[[], Response]:
        from gpuvitals.jobs.peers.fetcher import client_for
        from gpuvitals.json_api.whole_job import whole_job

        client = self._client = self._client or client_for(self._settings)
        simulated = self._latest().simulated
        return lambda: _json(asdict(whole_job(job, client)) | {"simulated": simulated})

    async def _discovery(self, request: Request) -> Response:
        if not self._settings.enable_sd:
            return plain(404, "/sd is off, since it lets jobs name scrape targets: --web.enable-sd")
        from gpuvitals.jobs.peers.discovery import target_groups

        try:
            reached_at = parse_address(request.headers.get("host", ""))
        except ValueError:
            reached_at = Address(request.local, self._settings.listen_addresses[0].port)
        advertised = self._settings.advertise_address
        jobs = self._latest().training.jobs
        own = str(advertised) if advertised else None
        return _json(await target_groups(jobs, own, str(reached_at), request.peer))


def peer_response(job: Job, request: Request) -> Response:
    from gpuvitals.jobs.peers import relayed, report

    view = job.view
    text = request.query.get("rank", "")
    asker = int(text) if text.isdecimal() and len(text) < 10 else None
    asking = next((node.ranks for node in view.nodes if asker in node.ranks), ())
    for_section = False
    if "section" in request.query:
        if section := next((s for s in view.sections if asker in s.relay.ranks), None):
            asking, for_section = tuple(section.ranks), view.gatherer
    elif view.relays_verdict:
        own = view.local[0].rank
        for_section = any(own in s.relay.ranks and asker in s.ranks for s in view.sections)
    age = max(time.monotonic() - view.made_at, 0.0)
    value = report.encode(job.job_id, view, age, asking[: report.MAX_RANKS])
    value["for_section"] = for_section
    if "section" in request.query and view.member_reports:
        stands_still = view.verdict.state in ("hung", "failed")
        value[relayed.KEY] = list(relayed.encode(view.member_reports(), stands_still))
    if "detail" in request.query:
        from gpuvitals.json_api.whole_job import detail_for_peer

        value["detail"] = detail_for_peer(job)
    return _json(value)
