"""The training half of the JSON snapshot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from gpuvitals.jobs.model import LATENCIES, Breakdown, Job, Rank, Training, latency_names, merged
from gpuvitals.jobs.pages.notes import COLLECTIVE
from gpuvitals.jobs.pages.totals import NOTHING, Totals
from gpuvitals.json_api.job_schema import SCHEMA_PROPERTIES

__all__ = ["SCHEMA_PROPERTIES", "job_json", "latency_json", "training_json"]


def training_json(training: Training) -> dict[str, Any]:
    node = merged(pair for job in training.jobs for pair in job.latencies.items())
    launch, all_reduce, loader = (
        node.get(name, NOTHING).sketch for name in ("cuda_launch", "all_reduce", "dataloader_wait")
    )
    ranks = [rank for job in training.jobs for rank in job.ranks]
    # Strictly typed clients read these five, so with no samples they are 0.0 and not null.
    launch_p50, launch_p99 = launch.quantiles((0.5, 0.99)) or (0.0, 0.0)
    all_reduce_p50, all_reduce_p99 = all_reduce.quantiles((0.5, 0.99)) or (0.0, 0.0)
    return {
        "cuda_latency_p50_us": _scaled(launch_p50, 1e6),
        "cuda_latency_p99_us": _scaled(launch_p99, 1e6),
        "nccl_allreduce_p50_ms": _scaled(all_reduce_p50, 1e3),
        "nccl_allreduce_p99_ms": _scaled(all_reduce_p99, 1e3),
        "dataloader_wait_p50_ms": _scaled(loader.quantile(0.5) or 0.0, 1e3),
        "cuda_latency_samples": launch.count,
        "cuda_latency_method": _commonest(ranks, "cuda_launch", "method"),
        "allreduce_samples": all_reduce.count,
        "allreduce_backend": _commonest(ranks, "all_reduce", "backend"),
        "dataloader_wait_samples": loader.count,
        "jobs": [job_json(job) for job in training.jobs],
    }


def job_json(job: Job) -> dict[str, Any]:
    """The job with this node's ranks. Its latencies and breakdown merge those ranks only."""
    return {
        "job_id": job.job_id,
        "world_size": job.world_size,
        "running": job.ended_at is None,
        "started_at_unix_ms": round(min(rank.started_at for rank in job.ranks) * 1e3),
        "ended_at_unix_ms": job.ended_at and round(job.ended_at * 1e3),
        **job.view.job_json(),
        **_latencies_json(job.latencies),
        "breakdown": _shares(Breakdown.merge(rank.recent_breakdown for rank in job.ranks)),
        "ranks": [_rank_json(rank) | job.view.rank_json(rank.state.rank) for rank in job.ranks],
    }


def latency_json(totals: Totals) -> dict[str, Any] | None:
    """None with no samples."""
    if not totals.sketch:
        return None
    p50, p90, p99 = totals.sketch.quantiles((0.5, 0.9, 0.99))
    return {
        "samples": totals.sketch.count,
        "p50_ms": _scaled(p50, 1e3),
        "p90_ms": _scaled(p90, 1e3),
        "p99_ms": _scaled(p99, 1e3),
        "mean_ms": _scaled(totals.seconds / totals.count, 1e3) if totals.count else None,
    }


def _latencies_json(latencies: Mapping[str, Totals]) -> dict[str, Any]:
    return {name: latency_json(latencies.get(name, NOTHING)) for name in LATENCIES}


def _rank_json(rank: Rank) -> dict[str, Any]:
    state = rank.state
    return {
        "rank": state.rank,
        "local_rank": rank.local_rank,
        "pid": state.pid,
        "host": state.node,
        "gpu": state.gpu,
        "uuid": state.gpu_uuid or None,
        "owner": rank.owner.to_json(),
        "process_state": state.life,
        "phase": state.phase,
        "steps": state.steps,
        "batches": state.batches,
        **_latencies_json(rank.latencies),
        "cuda_launch_method": _commonest([rank], "cuda_launch", "method"),
        "breakdown": _shares(rank.recent_breakdown),
        "collectives": [
            {
                "op": key.op,
                "backend": key.backend,
                "group": key.group,
                "calls": totals.calls,
                "bytes": totals.bytes,
                "bus_bytes_per_second": (speed := rank.bus_bandwidth(key)) and round(speed),
                "duration": latency_json(rank.recent[key]),
            }
            for key, totals in rank.totals.items()
            if key.kind == COLLECTIVE
        ],
        "memory": [memory._asdict() for memory in rank.memory],
        "out_of_memory_events": rank.out_of_memory_events,
        "probe": {
            "overhead_ratio": rank.overhead_ratio and _scaled(rank.overhead_ratio),
            "stride": rank.stride,
            "parts": [
                {"part": part.name, "status": part.status, "reason": part.reason or None}
                for part in rank.parts
            ],
        },
    }


def _commonest(ranks: list[Rank], latency: str, label: str) -> str | None:
    """The method or backend behind most of the window's samples."""
    samples: Counter[str] = Counter()
    for rank in ranks:
        for key, totals in rank.recent.items():
            if totals.sketch and latency in latency_names(key):
                samples[getattr(key, label)] += totals.count
    return max(samples, key=samples.__getitem__, default=None)


def _shares(breakdown: Breakdown) -> dict[str, float | None] | None:
    shares = breakdown.shares()
    return shares and {name: share and round(share, 4) for name, share in shares.items()}


def _scaled(value: float, factor: float = 1.0) -> float:
    """Six digits, which keeps the JSON short and is far finer than the buckets."""
    return float(f"{value * factor:.6g}")
