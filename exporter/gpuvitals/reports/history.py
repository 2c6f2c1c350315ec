"""Follows one job from sample to sample, and makes its report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from gpuvitals.devices.model import Device
from gpuvitals.jobs.model import Breakdown, Job
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.json_api.job_records import JobJson, RankJson
from gpuvitals.json_api.jobs import job_record, verdict_record
from gpuvitals.json_api.records import OMITTED, Json, encode
from gpuvitals.json_api.report_records import REPORT_VERSION, ReportJson
from gpuvitals.reports.folder import MAX_REPORT_BYTES
from gpuvitals.reports.gpus import GpuUse
from gpuvitals.reports.timeline import END_STATES, Timeline

MAX_REMOTE_RANKS = 1024
_UNHEARD = Verdict("unknown", "the ranks on this node have ended; the others are out of sight")
_NO_KEYS = dict.fromkeys(RankJson.__struct_fields__, OMITTED)


class JobHistory:
    """`earlier` is what an exporter wrote about the job before this one started."""

    def __init__(self, job: Job, earlier: ReportJson | None, max_gap: float) -> None:
        """Samples further apart than `max_gap` seconds leave a gap in the timeline."""
        self._job, self._max_gap = job, max_gap
        self._started_at_ms = round(_started_at(job) * 1e3)
        self._timeline, self._gpus = Timeline(), GpuUse()
        self._remote: dict[int, RankJson] = {}
        self._verdict, self._missing = verdict_record(job.view.verdict), job.view.missing
        self._seen_at = self._judged_at = 0.0
        self._was_running = False
        self._earlier: ReportJson | None = None  # Only if it is of this attempt.
        if earlier:
            self._carry_on(earlier)

    def _carry_on(self, earlier: ReportJson) -> None:
        self._started_at_ms = min(self._started_at_ms, earlier.started_at_unix_ms)
        self._timeline = Timeline(earlier.timeline, earlier.timeline_omitted)
        self._seen_at = self._judged_at = earlier.updated_at_unix_ms / 1e3
        if not is_same_attempt(self._job, earlier):
            self._gpus = GpuUse([replace(g, energy_counter_joules=None) for g in earlier.gpus])
            return
        self._gpus, self._verdict = GpuUse(earlier.gpus), earlier.verdict
        self._remote = {row.rank: _placement(row) for row in earlier.ranks}
        self._earlier = earlier

    @property
    def is_final(self) -> bool:
        """Whether the earlier report has the job's end. Its writer knew more, so it stands."""
        earlier = self._earlier
        return bool(earlier and not earlier.running and earlier.verdict.state in END_STATES)

    def note(self, job: Job, devices: Sequence[Device], now: float) -> bool:
        """Takes in one sample. Returns whether it brought news that should be written at once."""
        if self._earlier and not is_same_attempt(job, self._earlier):
            self._earlier = None
        if self.is_final:
            return False
        before, self._job = self._job, job
        has_news = self._gpus.note(job, devices, now, self._was_running)
        has_news |= self._note_verdict(job, now)
        has_news |= (job.ended_at is None) != (before.ended_at is None)
        if job.view.attempt != before.view.attempt:
            self._remote = {}
        if job.view.remote and len(job.view.remote) != len(before.view.remote):
            has_news = True
        if len(job.view.remote) < len(before.view.remote):
            self._remote |= {row.rank: _placement(row) for row in _remote_rows(before)}
        self._seen_at, self._was_running = now, job.ended_at is None
        return has_news

    def _note_verdict(self, job: Job, now: float) -> bool:
        view, periods = job.view, self._timeline.periods
        is_unheard = job.ended_at is not None and view.verdict.state == "starting"
        verdict = verdict_record(_UNHEARD if is_unheard else view.verdict)
        if periods and periods[-1].attempt == view.attempt and self._knows_less(job, verdict.state):
            return False
        is_reworded = verdict.state in END_STATES and verdict.summary != self._verdict.summary
        # A stuck rank's stack can come after the verdict, and just before everything is killed.
        is_reworded |= verdict.location is not None and self._verdict.location is None
        self._verdict, self._missing = verdict, view.missing
        at = job.ended_at if job.ended_at and verdict.state in END_STATES else now
        is_new = not periods
        if is_new and verdict.state == "starting" and now - _started_at(job) <= self._max_gap:
            self._timeline.note(verdict, view.attempt, self._started_at_ms, continuous=True)
            self._judged_at = now
        continuous, self._judged_at = now - self._judged_at <= self._max_gap, now
        began = self._timeline.note(verdict, view.attempt, round(at * 1e3), continuous)
        return is_new or began or is_reworded

    def _knows_less(self, job: Job, state: str) -> bool:
        """Whether the verdict has changed only because an exporter has started or left."""
        last = self._timeline.periods[-1].verdict.state
        if last in END_STATES and job.ended_at is not None:
            unseen = [sum(len(g.ranks) for g in gaps) for gaps in (job.view.missing, self._missing)]
            return state not in END_STATES or unseen[0] > unseen[1]
        return state == "starting" and last not in ("starting", "unknown", *END_STATES)

    def report(self, simulated: bool = False) -> ReportJson:
        if self._earlier and self.is_final:
            return self._earlier
        job = self._job
        view = dataclasses.replace(job.view, missing=self._missing)
        own = job_record(_over_its_life(dataclasses.replace(job, view=view)))
        if self._earlier:
            own = _completed_by(own, self._earlier)
        rows = self._remote | {row.rank: row for row in (*_remote_rows(job), *own.ranks)}
        own = replace(
            own,
            started_at_unix_ms=self._started_at_ms,
            verdict=self._verdict,
            ranks=[rows[rank] for rank in sorted(rows)],
        )
        return ReportJson(
            **asdict(own),
            report_version=REPORT_VERSION,
            updated_at_unix_ms=round(self._seen_at * 1e3),
            host=job.ranks[0].state.node,
            uid=job.ranks[0].uid,
            owner=rows[job.ranks[0].state.rank].owner,
            attempt=job.view.attempt,
            gatherer=job.view.gatherer,
            timeline=list(self._timeline.periods),
            timeline_omitted=self._timeline.omitted,
            gpus=sorted(self._gpus.gpus.values(), key=lambda gpu: gpu.index),
            simulated=simulated,
        )


def is_same_attempt(job: Job, report: ReportJson) -> bool:
    """Is False after the launcher's restart, and for a later job that came by the same id."""
    if job.view.attempt != report.attempt:
        return False
    return _started_at(job) * 1e3 <= (report.ended_at_unix_ms or report.updated_at_unix_ms) + 1


def bounded(report: ReportJson) -> bytes:
    """Encodes the report. One that is too large gives up its least useful parts first."""
    data = encode(report)
    if len(data) > MAX_REPORT_BYTES:
        ranks = [replace(row, collectives=OMITTED, sequence=OMITTED) for row in report.ranks]
        data = encode(report := replace(report, ranks=ranks))
    while len(data) > MAX_REPORT_BYTES and (report.timeline or report.ranks):
        data = encode(report := _halved(report))
    return data


def _halved(report: ReportJson) -> ReportJson:
    periods = report.timeline
    if len(encode(periods)) > len(encode(report.ranks)) or not report.ranks:
        ends = len(periods) // 4
        kept = [*periods[:ends], *periods[len(periods) - ends :]]
        omitted = report.timeline_omitted + len(periods) - len(kept)
        return replace(report, timeline=kept, timeline_omitted=omitted)
    culprits = set(report.verdict.ranks)
    rows = sorted(report.ranks, key=lambda row: row.rank not in culprits)[: len(report.ranks) // 2]
    return replace(report, ranks=sorted(rows, key=lambda row: row.rank))


def _completed_by(own: JobJson, earlier: ReportJson) -> JobJson:
    """Adds what only an exporter that saw the job alive can know."""
    before = {row.rank: row for row in earlier.ranks if row.owner is not OMITTED}
    ranks = [
        replace(row, gpu=old.gpu, uuid=old.uuid, owner=old.owner)
        if (old := before.get(row.rank)) and not own.running
        else row
        for row in own.ranks
    ]
    losses = max(own.losses, earlier.losses, key=lambda each: sum(loss.seconds for loss in each))
    workload = (own.running and own.workload) or earlier.workload or own.workload
    own = replace(own, ranks=ranks, losses=losses, workload=workload)
    if _standstill(earlier) > _standstill(own):  # No page knows of past hangs.
        return replace(own, time_seconds=earlier.time_seconds, goodput_ratio=earlier.goodput_ratio)
    return own


def _standstill(job: JobJson) -> float:
    return job.time_seconds.hung + job.time_seconds.suspended if job.time_seconds else 0.0


def _started_at(job: Job) -> float:
    return min(rank.started_at for rank in job.ranks)


def _over_its_life(job: Job) -> Job:
    ranks = (
        dataclasses.replace(rank, totals_before_window={}, breakdown_before_window=Breakdown())
        for rank in job.ranks
    )
    return dataclasses.replace(job, ranks=tuple(ranks))


def _remote_rows(job: Job) -> list[RankJson]:
    culprits = set(job.view.verdict.ranks)
    states = sorted(job.view.remote, key=lambda state: (state.rank not in culprits, state.rank))
    return [_remote_row(s, job.view.lateness.get(s.rank)) for s in states[:MAX_REMOTE_RANKS]]


def _remote_row(state: RankState, lateness: float | None) -> RankJson:
    known: Json = {
        "rank": state.rank,
        "host": state.node,
        "gpu": state.gpu,
        "uuid": state.gpu_uuid or None,
        "process_state": state.life,
        "phase": state.phase,
        "steps": state.steps,
        "lateness_seconds": lateness and round(lateness, 6),
    }
    return RankJson(**_NO_KEYS | known)


def _placement(row: RankJson) -> RankJson:
    """What stays true of a rank that is no longer in sight."""
    known = {key: getattr(row, key) for key in ("rank", "host", "gpu", "uuid")}
    return RankJson(**_NO_KEYS | known)
