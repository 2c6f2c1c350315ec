"""The JSON Schema of what `jobs.document` writes."""

from __future__ import annotations

from typing import Any, get_args

from gpuvitals.jobs.peers.model import JOB_SCHEMA_PROPERTIES, RANK_SCHEMA_PROPERTIES
from gpuvitals.jobs.verdicts.state import Life
from gpuvitals.workloads.model import OWNER_SCHEMA

Schema = dict[str, Any]


def _value(kind: str, description: str, *, nullable: bool = False) -> Schema:
    return {"type": [kind, "null"] if nullable else kind, "description": description}


def _maybe(kind: str, description: str) -> Schema:
    return _value(kind, description, nullable=True)


def _list(description: str, **properties: Schema) -> Schema:
    return _value("array", description) | {"items": {"type": "object", "properties": properties}}


def _latency(what: str) -> Schema:
    return _maybe("object", f"{what}, over the window. Null with no samples.") | {
        "properties": {
            "samples": {"type": "integer"},
            **{name: {"type": "number"} for name in ("p50_ms", "p90_ms", "p99_ms")},
            "mean_ms": {"type": ["number", "null"]},
        }
    }


_LATENCIES = {
    "step": _latency("Time from one optimizer step to the next"),
    "dataloader_wait": _latency("Time spent waiting for a batch"),
    "collective": _latency("Duration of collectives of every kind"),
    "all_reduce": _latency("Duration of all-reduces"),
    "cuda_launch": _latency("Host time inside a kernel launch"),
}
_SHARE = {"type": ["number", "null"], "minimum": 0, "maximum": 1}
_BREAKDOWN = _maybe("object", "Shares of the window's step time. An unmeasured one is null.") | {
    "properties": {"dataloader": _SHARE, "collective": _SHARE, "compute": _SHARE}
}
_GPU = _maybe("integer", "NVML's index of the GPU.")

_RANKS = _list(
    "The ranks on this node.",
    rank=_value("integer", "The global rank."),
    local_rank=_maybe("integer", "The rank within its launcher."),
    pid=_maybe("integer", "As the exporter's procfs shows it."),
    host=_value("string", "The NODE_NAME of its exporter, else the host name that the rank sees."),
    gpu=_GPU,
    uuid=_maybe("string", "The UUID of the rank's GPU."),
    owner=OWNER_SCHEMA,
    process_state={"enum": list(get_args(Life))},
    phase=_value("string", "What the rank is doing, or was doing when it ended."),
    steps=_value("integer", "Steps since the start."),
    batches=_value("integer", "Batches since the start."),
    **_LATENCIES,
    cuda_launch_method=_maybe("string", "How launch latency was measured."),
    breakdown=_BREAKDOWN,
    collectives=_list(
        "By operation and process group.",
        op={"type": "string"},
        backend={"type": "string"},
        group={"type": "string"},
        calls=_value("integer", "Since the start, on the steps that were watched."),
        bytes=_value("integer", "The payload of those calls."),
        bus_bytes_per_second=_maybe("number", "Bus bandwidth over the window."),
        duration=_latency("Duration"),
    ),
    memory=_list(
        "What torch's allocator holds, by GPU.",
        uuid={"type": "string"},
        gpu=_GPU,
        allocated_bytes=_maybe("integer", "In tensors."),
        reserved_bytes=_maybe("integer", "In tensors and in the allocator's cache."),
        peak_bytes=_maybe("integer", "The most that was allocated."),
    ),
    out_of_memory_events=_value("integer", "Since the start."),
    probe={
        "type": "object",
        "properties": {
            "overhead_ratio": _maybe("number", "The probe's estimate of its share of run time."),
            "stride": _value("integer", "Collectives are watched on one step in this many."),
            "parts": _list(
                "What the probe measures, and why not.",
                part={"type": "string"},
                status={"enum": ["on", "off", "failed"]},
                reason={"type": ["string", "null"]},
            ),
        },
    },
    **RANK_SCHEMA_PROPERTIES,
)

_JOBS = _list(
    "Probed jobs with a rank on this node, including those that ended within the retention.",
    job_id=_value("string", "The same on every node."),
    world_size=_value("integer", "Ranks over all nodes."),
    running=_value("boolean", "Whether any rank on this node still runs."),
    started_at_unix_ms=_value("integer", "When the first rank here began to report."),
    ended_at_unix_ms=_maybe("integer", "When the last rank here ended."),
    **JOB_SCHEMA_PROPERTIES,
    **_LATENCIES,
    breakdown=_BREAKDOWN,
    ranks=_RANKS,
)

_OVER_THE_NODE = "over the window and all ranks on this node. 0.0 with no samples."
SCHEMA_PROPERTIES: Schema = {
    "cuda_latency_p50_us": _value("number", f"Median kernel launch latency {_OVER_THE_NODE}"),
    "cuda_latency_p99_us": _value("number", f"99th percentile of the same, {_OVER_THE_NODE}"),
    "nccl_allreduce_p50_ms": _value("number", f"Median all-reduce duration {_OVER_THE_NODE}"),
    "nccl_allreduce_p99_ms": _value("number", f"99th percentile of the same, {_OVER_THE_NODE}"),
    "dataloader_wait_p50_ms": _value("number", f"Median wait for a batch {_OVER_THE_NODE}"),
    "cuda_latency_samples": _value("integer", "Launches behind the launch latencies."),
    "cuda_latency_method": _maybe("string", "How most of them were measured: canary or cupti."),
    "allreduce_samples": _value("integer", "All-reduces behind the all-reduce durations."),
    "allreduce_backend": _maybe("string", "The backend of most of them, such as nccl or gloo."),
    "dataloader_wait_samples": _value("integer", "Batches behind the wait."),
    "jobs": _JOBS,
}
