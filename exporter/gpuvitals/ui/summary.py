"""The lines that `run` prints when its command has ended."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuvitals.jobs.model import Breakdown, Job, Rank
from gpuvitals.jobs.verdicts.wording import rank_list
from gpuvitals.ui.formatters import Json, count, gib, latency, percent
from gpuvitals.ui.report.content import LATENCY_LABELS, PART_LABELS, last_fault, last_fault_line
from gpuvitals.ui.times import span

MAX_JOBS = 4
MAX_LOSSES = 3
_LEAST_LOSS = 0.01


class KeptReport(NamedTuple):
    report: Json
    path: str | None = None
    problem: str = ""  # Why it has no path.


def describe(jobs: list[Job], blame: bool, reports: Mapping[str, KeptReport]) -> Iterator[str]:
    """Without `blame`, the user asked for the end, and so no rank is named for having exited."""
    latest = sorted(jobs, key=lambda job: job.ranks[0].started_at)[-MAX_JOBS:]
    if len(latest) < len(jobs):
        yield f"the last {len(latest)} of {len(jobs)} jobs; `gpuvitals jobs` lists the others:"
    for job in latest:
        report, path, problem = reports[job.job_id]
        lead, *findings = _findings(report, blame)
        where = f"report: `gpuvitals report {job.job_id}`, from {path}"
        yield lead
        lines = (
            *findings,
            _heading(job),
            *_details(job),
            where if path else f"no report: {problem}",
        )
        yield from (f"  {line}" for line in lines)


def _findings(report: Json, blame: bool) -> Iterator[str]:
    verdict = report["verdict"]
    if not blame and (verdict["state"], verdict["cause"]) == ("failed", "exited"):
        yield "the job was told to end"
    else:
        yield verdict["summary"]
        if verdict["advice"]:
            yield verdict["advice"]
    if fault := last_fault(report):
        yield last_fault_line(fault)
    for loss in report["losses"][:MAX_LOSSES]:
        if (loss["ratio"] or 0) >= _LEAST_LOSS:
            whose = f" of {rank_list(loss['ranks'])}" if loss["ranks"] else ""
            share = f"{percent(loss['ratio'])} of its training time ({span(loss['seconds'])})"
            yield f"lost {share} to: {loss['cause']}{whose}"


def _heading(job: Job) -> str:
    here = len(job.ranks)
    ranks = count(here, "rank") if here >= job.world_size else f"{here} of {job.world_size} ranks"
    steps = count(max(rank.state.steps for rank in job.ranks), "step")
    restarts = f" since restart {job.view.attempt}" if job.view.attempt else ""
    return f"job {job.job_id}, {ranks}, {steps}{restarts}"


def _details(job: Job) -> Iterator[str]:
    if shares := Breakdown.merge(rank.breakdown for rank in job.ranks).shares():
        measured = ((label, shares[part]) for part, label in PART_LABELS.items())
        parts = (f"{percent(share)} {label}" for label, share in measured if share is not None)
        yield f"step time: {', '.join(parts)}"
    yield from _quantiles(job)
    if peak := max((m.peak_bytes or 0 for rank in job.ranks for m in rank.memory), default=0):
        yield f"peak GPU memory in tensors: {gib(peak, 2)} GiB"
    if events := sum(rank.state.signals.get("out_of_memory_events", 0) for rank in job.ranks):
        yield count(events, "out-of-memory event")
    yield from _failed_parts(job.ranks)


def _quantiles(job: Job) -> Iterator[str]:
    sketches = {name: totals.sketch for name, totals in job.latencies.items() if totals.sketch}
    if "all_reduce" in sketches and sketches["all_reduce"].count == sketches["collective"].count:
        del sketches["collective"]
    for name, label in LATENCY_LABELS.items():
        if name in sketches:
            quantiles = sketches[name].quantiles((0.5, 0.9, 0.99))
            p50, p90, p99 = (latency(seconds * 1e3, precise=True) for seconds in quantiles)
            samples = count(sketches[name].count, "sample")
            yield f"{label:<14}  p50 {p50:>7}  p90 {p90:>7}  p99 {p99:>7}  ({samples})"


def _failed_parts(ranks: tuple[Rank, ...]) -> Iterator[str]:
    failed = {p.name: p.reason for rank in ranks for p in rank.parts if p.status == "failed"}
    return (f"not measured: {name} ({reason})" for name, reason in failed.items())
