"""Fills the records of jobs and ranks from the snapshot."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from gpuvitals.jobs.efficiency.model import Efficiency
from gpuvitals.jobs.model import LATENCIES, Breakdown, Job, Rank, Training, latency_names, merged
from gpuvitals.jobs.pages.metadata import COLLECTIVE
from gpuvitals.jobs.pages.totals import NOTHING, Totals
from gpuvitals.jobs.signals import SIGNALS, RankSignal
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.state import Stack
from gpuvitals.json_api import job_records as records
from gpuvitals.json_api.owners import owner_record, workload_record
from gpuvitals.json_api.records import Json, as_dict, copy_as


def training_json(training: Training) -> Json:
    return as_dict(training_record(training))


def training_record(training: Training) -> records.TrainingJson:
    node = merged(pair for job in training.jobs for pair in job.latencies.items())
    launch, all_reduce, loader = (
        node.get(name, NOTHING).sketch for name in ("cuda_launch", "all_reduce", "dataloader_wait")
    )
    ranks = [rank for job in training.jobs for rank in job.ranks]
    return records.TrainingJson(
        cuda_latency_p50_us=_scaled(launch.quantile(0.5) or 0.0, 1e6),
        cuda_latency_p99_us=_scaled(launch.quantile(0.99) or 0.0, 1e6),
        nccl_allreduce_p50_ms=_scaled(all_reduce.quantile(0.5) or 0.0, 1e3),
        nccl_allreduce_p99_ms=_scaled(all_reduce.quantile(0.99) or 0.0, 1e3),
        dataloader_wait_p50_ms=_scaled(loader.quantile(0.5) or 0.0, 1e3),
        cuda_latency_samples=launch.count,
        cuda_latency_method=_commonest(ranks, "cuda_launch", "method"),
        allreduce_samples=all_reduce.count,
        allreduce_backend=_commonest(ranks, "all_reduce", "backend"),
        dataloader_wait_samples=loader.count,
        jobs=[job_record(job) for job in training.jobs],
    )


def job_record(job: Job) -> records.JobJson:
    """The job with this node's ranks. Its latencies and breakdown merge those ranks only."""
    return records.JobJson(
        job_id=job.job_id,
        workload=workload_record(job.workload),
        world_size=job.world_size,
        running=job.ended_at is None,
        started_at_unix_ms=round(min(rank.started_at for rank in job.ranks) * 1e3),
        ended_at_unix_ms=None if job.ended_at is None else round(job.ended_at * 1e3),
        verdict=verdict_record(job.view.verdict),
        missing=[copy_as(records.GapJson, gap) for gap in job.view.missing],
        breakdown=breakdown_record(Breakdown.merge(rank.recent_breakdown for rank in job.ranks)),
        ranks=[_rank(rank, job.view.lateness.get(rank.state.rank)) for rank in job.ranks],
        losses=[copy_as(records.LossJson, loss) for loss in job.view.losses],
        **efficiency_records(job.view.efficiency),
        **latency_records(job.latencies),
    )


def verdict_record(verdict: Verdict) -> records.VerdictJson:
    stacks = [
        records.StackGroupJson(list(g.ranks), g.count, _frames(g.stack)) for g in verdict.stacks
    ]
    location = verdict.location and copy_as(records.FrameJson, verdict.location)
    return copy_as(
        records.VerdictJson,
        verdict,
        stack=_frames(verdict.stack),
        stacks=stacks,
        location=location,
        advice=verdict.advice or None,
        ended_by=verdict.ended_by or None,
    )


def _frames(stack: Stack) -> list[records.FrameJson]:
    return [copy_as(records.FrameJson, frame) for frame in stack]


def _rank(rank: Rank, lateness: float | None) -> records.RankJson:
    state = rank.state
    signals = {row.key: _signal(row, state.signals.get(row.key)) for row in SIGNALS}
    return copy_as(
        records.RankJson,
        state,
        local_rank=rank.local_rank,
        host=state.node,
        uuid=state.gpu_uuid or None,
        owner=owner_record(rank.owner),
        process_state=state.life,
        cuda_launch_method=_commonest([rank], "cuda_launch", "method"),
        breakdown=breakdown_record(rank.recent_breakdown),
        collectives=[
            records.CollectiveJson(
                *(key.op, key.backend, key.group, totals.calls, totals.bytes),
                bus_bytes_per_second=(speed := rank.bus_bandwidth(key)) and round(speed),
                duration=_latency(rank.recent[key]),
            )
            for key, totals in rank.totals.items()
            if key.kind == COLLECTIVE
        ],
        memory=[copy_as(records.MemoryJson, memory) for memory in rank.memory],
        probe=records.ProbeJson(
            overhead_ratio=rank.overhead_ratio and _scaled(rank.overhead_ratio),
            stride=rank.stride,
            parts=[records.PartJson(p.name, p.status, p.reason or None) for p in rank.parts],
        ),
        lateness_seconds=lateness and round(lateness, 6),
        progress_age_seconds=None if state.ended else round(state.idle_seconds, 3),
        sequence=[copy_as(records.SequenceJson, group, group=group.name) for group in state.groups],
        **latency_records(rank.latencies),
        **signals,
    )


def _signal(row: RankSignal, value: float | None) -> float | None:
    return None if value is None else round(value, None if row.scale == 1 else 9)


def efficiency_records(efficiency: Efficiency) -> Json:
    figures = asdict(efficiency)
    del figures["provisional"]
    return {key: _rounded(value) for key, value in figures.items()}


def _rounded(value: Any) -> Any:
    if isinstance(value, Struct):
        return type(value)(**{key: _rounded(each) for key, each in asdict(value).items()})
    return value and round(value, 4)


def latency_records(latencies: Mapping[str, Totals]) -> Json:
    return {name: _latency(latencies.get(name, NOTHING)) for name in LATENCIES}


def _latency(totals: Totals) -> records.LatencyJson | None:
    if not totals.sketch:
        return None
    p50, p90, p99 = (_scaled(value, 1e3) for value in totals.sketch.quantiles((0.5, 0.9, 0.99)))
    mean = _scaled(totals.seconds / totals.count, 1e3) if totals.count else None
    return records.LatencyJson(totals.sketch.count, p50, p90, p99, mean)


def breakdown_record(breakdown: Breakdown) -> records.BreakdownJson | None:
    if not (shares := breakdown.shares()):
        return None
    return records.BreakdownJson(**{part: s and round(s, 4) for part, s in shares.items()})


def _commonest(ranks: list[Rank], latency: str, label: str) -> str | None:
    """The method or backend behind most of the window's samples."""
    samples: Counter[str] = Counter()
    for rank in ranks:
        for key, totals in rank.recent.items():
            if totals.sketch and latency in latency_names(key):
                samples[getattr(key, label)] += totals.count
    return max(samples, key=samples.__getitem__, default=None)


def _scaled(value: float, factor: float = 1.0) -> float:
    """Keeps six digits, which keeps the JSON short and is far finer than the buckets."""
    return float(f"{value * factor:.6g}")
