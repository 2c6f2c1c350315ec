"""Jobs and their ranks. Each row of the table of rank signals is a key of a rank.

Ranks also arrive from peers of other releases, so nearly every key of a rank has a default.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from gpuvitals.jobs.efficiency.model import StepParts, TimeSeconds
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.jobs.verdicts.model import CAUSES, STATES
from gpuvitals.jobs.verdicts.state import LIVES
from gpuvitals.json_api.owners import OwnerJson, WorkloadJson
from gpuvitals.json_api.records import OMITTED, doc, one_of, with_keys

_Share = Annotated[float | None, Meta(extra_json_schema={"minimum": 0, "maximum": 1})]
_GpuIndex = Annotated[int | None, doc("NVML's index of the GPU.")]
_WINDOW = "over the window. Null with no samples."
_RECENT = "over the window, or over the whole of a job that has ended. Null if not known."
_NODE = "over the window and all ranks on this node. 0.0 with no samples."


class LatencyJson(Struct):
    samples: int = OMITTED
    p50_ms: float = OMITTED
    p90_ms: float = OMITTED
    p99_ms: float = OMITTED
    mean_ms: float | None = None


class BreakdownJson(Struct):
    """Shares of the window's step time. An unmeasured one is null."""

    dataloader: _Share = None
    collective: _Share = None
    compute: _Share = None


class CollectiveJson(Struct):
    op: str = OMITTED
    backend: str = OMITTED
    group: str = OMITTED
    calls: Annotated[int, doc("Since the start, on the steps that were watched.")] = OMITTED
    bytes: Annotated[int, doc("The payload of those calls.")] = OMITTED
    bus_bytes_per_second: Annotated[int | float | None, doc("Over the window.")] = None
    duration: Annotated[LatencyJson | None, doc(f"Duration, {_WINDOW}")] = None


class MemoryJson(Struct):
    """What torch's allocator holds on one GPU."""

    uuid: str = OMITTED
    gpu: _GpuIndex = None
    allocated_bytes: Annotated[int | None, doc("In tensors.")] = None
    reserved_bytes: Annotated[int | None, doc("In tensors and in the allocator's cache.")] = None
    peak_bytes: Annotated[int | None, doc("The most that was allocated.")] = None


class PartJson(Struct):
    part: str = OMITTED
    status: Annotated[str, one_of(("on", "off", "failed"))] = OMITTED
    reason: str | None = None


class ProbeJson(Struct):
    overhead_ratio: Annotated[float | None, doc("Its estimated share of the run time.")] = None
    stride: Annotated[int, doc("Collectives are watched on one step in this many.")] = OMITTED
    parts: Annotated[list[PartJson], doc("What the probe measures, and why not.")] = OMITTED


class SequenceJson(Struct):
    """The number of the last collective at each stage, in one process group."""

    group: str = OMITTED
    enqueued: int | None = None
    started: int | None = None
    completed: int | None = None


_LATENCY_KEYS = {
    key: Annotated[LatencyJson | None, doc(f"{what}, {_WINDOW}")]
    for key, what in (
        ("step", "Time from one optimizer step to the next"),
        ("dataloader_wait", "Time spent waiting for a batch"),
        ("collective", "Duration of collectives of every kind"),
        ("all_reduce", "Duration of all-reduces"),
        ("cuda_launch", "Host time inside a kernel launch"),
    )
}
_SIGNAL_KEYS = {
    row.key: Annotated[(int if row.scale == 1 else float) | None, doc(row.help)] for row in SIGNALS
}
del _SIGNAL_KEYS["out_of_memory_events"]  # Every page has it, and it was released as never null.


@with_keys(_LATENCY_KEYS | _SIGNAL_KEYS, None)
class RankJson(Struct):
    rank: Annotated[int, doc("The global rank.")]
    local_rank: Annotated[int | None, doc("The rank within its launcher.")] = None
    pid: Annotated[int | None, doc("As the exporter's procfs shows it.")] = None
    host: Annotated[str, doc("Its exporter's NODE_NAME, else the rank's host name.")] = OMITTED
    gpu: _GpuIndex = None
    uuid: Annotated[str | None, doc("The UUID of the rank's GPU.")] = None
    owner: OwnerJson = OMITTED
    process_state: Annotated[str, one_of(LIVES)] = OMITTED
    phase: Annotated[str, doc("What the rank is doing, or was doing when it ended.")] = OMITTED
    steps: Annotated[int, doc("Steps since the start.")] = OMITTED
    batches: Annotated[int, doc("Batches since the start.")] = OMITTED
    out_of_memory_events: Annotated[int, doc("Allocations that torch refused.")] = OMITTED
    cuda_launch_method: Annotated[str | None, doc("How launch latency was measured.")] = None
    breakdown: BreakdownJson | None = None
    collectives: Annotated[list[CollectiveJson], doc("By operation and process group.")] = OMITTED
    memory: list[MemoryJson] = OMITTED
    probe: ProbeJson = OMITTED
    lateness_seconds: Annotated[float | None, doc("How long its peers wait for it a step.")] = None
    progress_age_seconds: Annotated[
        float | None, doc("Since the last step, batch or collective. Null once the rank has ended.")
    ] = None
    sequence: list[SequenceJson] = OMITTED


class FrameJson(Struct):
    file: str
    line: int
    function: str


class StackGroupJson(Struct):
    """Ranks that have the same stack."""

    ranks: Annotated[list[int], doc("The lowest 1,024 of them.")]
    count: Annotated[int, doc("How many there are.")]
    stack: Annotated[list[FrameJson], doc("Innermost first.")]


class VerdictJson(Struct):
    state: Annotated[str, one_of(STATES)]
    ranks: Annotated[list[int], doc("The culprits, worst first.")]
    cause: Annotated[str | None, one_of((*CAUSES, None))]
    summary: Annotated[str, doc("The verdict in one line.")]
    evidence: list[str]
    group: Annotated[str | None, doc("The process group in which the fault shows.")] = None
    stack: Annotated[Sequence[FrameJson], doc("The first culprit's, innermost first.")] = ()
    lost_ratio: Annotated[_Share, doc("The share of GPU time that the fault costs now.")] = None
    location: Annotated[
        FrameJson | None, doc("Where in the job's own code the time goes, or the rank is stuck.")
    ] = None
    advice: Annotated[str | None, doc("What to try, in one sentence.")] = None
    ended_by: Annotated[str | None, doc("The signal that ended the job from outside.")] = None
    stacks: Annotated[
        Sequence[StackGroupJson],
        doc("In a hang or a failure: up to 16 different stacks, with the culprits' first."),
    ] = ()


class LossJson(Struct):
    cause: Annotated[str, one_of(CAUSES)]
    ranks: Annotated[list[int], doc("The ranks that caused it. Empty if no rank stands out.")]
    seconds: Annotated[float, doc("Wall time that the job has lost to it.")]
    ratio: Annotated[_Share, doc("Those seconds over the job's time in training steps.")]


class GapJson(Struct):
    ranks: list[int]
    address: Annotated[str | None, doc("Their exporter's, if it is known.")]
    reason: str
    remedy: str


@with_keys(_LATENCY_KEYS)
class JobJson(Struct):
    job_id: Annotated[str, doc("The same on every node.")]
    world_size: Annotated[int, doc("Ranks over all nodes.")]
    running: Annotated[bool, doc("Whether any rank on this node still runs.")]
    started_at_unix_ms: Annotated[int, doc("When the first rank here began to report.")]
    ended_at_unix_ms: Annotated[int | None, doc("When the last rank here ended.")]
    verdict: VerdictJson
    missing: Annotated[list[GapJson], doc("The ranks that the verdict lacks, and why.")]
    breakdown: BreakdownJson | None
    ranks: Annotated[list[RankJson], doc("The ranks on this node.")]
    losses: Annotated[Sequence[LossJson], doc("Since the start, largest first.")] = ()
    time_seconds: Annotated[TimeSeconds | None, doc("Null with an older probe.")] = None
    goodput_ratio: Annotated[_Share, doc("Training's share of that. Null with no steps.")] = None
    step_parts: Annotated[StepParts | None, doc(f"For the mean rank, {_RECENT}")] = None
    samples_per_second: Annotated[float | None, doc(f"Over all ranks, {_RECENT}")] = None
    tokens_per_second: Annotated[float | None, doc(f"Over all ranks, {_RECENT}")] = None
    tensor_active_ratio: Annotated[
        _Share, doc(f"The share of time in which its GPUs' tensor cores worked, {_RECENT}")
    ] = None
    workload: Annotated[WorkloadJson | None, doc("Null for a job with no scheduler.")] = None


class TrainingJson(Struct):
    # Strictly typed clients read the first five, so with no samples they are 0.0 and not null.
    cuda_latency_p50_us: Annotated[float, doc(f"Median kernel launch latency {_NODE}")]
    cuda_latency_p99_us: Annotated[float, doc(f"99th percentile of the same, {_NODE}")]
    nccl_allreduce_p50_ms: Annotated[float, doc(f"Median all-reduce duration {_NODE}")]
    nccl_allreduce_p99_ms: Annotated[float, doc(f"99th percentile of the same, {_NODE}")]
    dataloader_wait_p50_ms: Annotated[float, doc(f"Median wait for a batch {_NODE}")]
    cuda_latency_samples: Annotated[int, doc("Launches behind the launch latencies.")]
    cuda_latency_method: Annotated[str | None, doc("How most were measured: canary or cupti.")]
    allreduce_samples: Annotated[int, doc("All-reduces behind the all-reduce durations.")]
    allreduce_backend: Annotated[str | None, doc("The backend of most, such as nccl or gloo.")]
    dataloader_wait_samples: Annotated[int, doc("Batches behind the wait.")]
    jobs: Annotated[
        list[JobJson], doc("Probed jobs with a rank on this node, running or within the retention.")
    ]
