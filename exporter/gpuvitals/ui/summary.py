"""The lines that `run` prints when its command has ended."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuvitals.jobs.model import Job, Rank
from gpuvitals.ui import figures, losses
from gpuvitals.ui.formatters import Json, count, gib, latency
from gpuvitals.ui.report.content import LATENCY_LABELS, last_fault, last_fault_line
from gpuvitals.ui.why import remedy

MAX_JOBS = 4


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
            _heading(job, report),
            *(f"{label.lower()}: {text}" for label, text in figures.time_facts(report)),
            *_details(job),
            where if path else f"no report: {problem}",
        )
        yield from (f"  {line}" for line in lines)


def _findings(report: Json, blame: bool) -> Iterator[str]:
    verdict, cost = report["verdict"], losses.loss_lines(report)
    if not blame and (verdict["state"], verdict["cause"]) == ("failed", "exited"):
        yield "the job was told to end"
    else:
        yield losses.headline(report)
        yield from remedy(verdict, [verdict["summary"], *cost])
    if fault := last_fault(report):
        earlier = fault["verdict"]
        is_listed = any(loss.cause == earlier["cause"] for loss in losses.named_losses(report))
        if earlier["state"] == "hung" or not is_listed:
            cost += [last_fault_line(fault), *remedy(earlier, [earlier["summary"], *cost])]
    yield from cost


def _heading(job: Job, report: Json) -> str:
    here = len(job.ranks)
    ranks = count(here, "rank") if here >= job.world_size else f"{here} of {job.world_size} ranks"
    steps = count(max(rank.state.steps for rank in job.ranks), "step")
    restarts = f" since restart {job.view.attempt}" if job.view.attempt else ""
    name = dict(figures.identity(report)).get("Name")  # Its owner is the reader.
    return f"job {job.job_id}{f' ({name})' if name else ''}, {ranks}, {steps}{restarts}"


def _details(job: Job) -> Iterator[str]:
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
