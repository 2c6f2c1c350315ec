"""How each cause of lost time is put into words: what it is, what shows it, and what to try."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.model import Cause
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wording import duration, names


class Words(NamedTuple):
    lost_to: str  # Completes "loses 20% of its time to".
    late_because: str  # Completes "rank 3 is late:".
    advice: str


WORDS: dict[Cause, Words] = {
    "dataloader": Words(
        "slow data loading",
        "waiting for its DataLoader",
        "Give the loader more workers or faster storage, or move its slow work out of training.",
    ),
    "gc": Words(
        "Python's garbage collector",
        "Python's garbage collector pauses it",
        "Call gc.freeze() after set-up, or disable it and collect on all ranks at the same step.",
    ),
    "cpu": Words(
        "a shortage of CPU",
        "it waits for a CPU",
        "Give each rank CPUs of its own, and check that threads and workers do not outnumber them.",
    ),
    "allocator": Words(
        "retries of the CUDA allocator",
        "its CUDA allocator frees its cache and tries again",
        "Use less GPU memory, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    "compile": Words(
        "compiling again",
        "torch.compile keeps compiling",
        "Run with TORCH_LOGS=recompiles to see what changes, then pad it or mark it dynamic.",
    ),
    "compute": Words(
        "a rank that works for longer",
        "it computes for longer than its peers",
        "Remove or share out work that only this rank does. If there is none, swap its node.",
    ),
    "gpu": Words(
        "a slow GPU",
        "its GPU is slow",
        "Move the job off this GPU, and have its cooling and power checked.",
    ),
    "imbalance": Words(
        "ranks taking turns at having more work",
        "it has more work",
        "Even out each step's work across ranks, for example by packing samples by their length.",
    ),
    "stage": Words(
        "one heavy pipeline stage",
        "its stage has more work",
        "Move layers off that stage. The first and last also carry the embedding and the loss.",
    ),
    "slowdown": Words(
        "steps that are longer than they were",
        "it is slower than it was",
        "Check what changed at that step: the data, the batch size, or a list or cache that grows.",
    ),
    "network": Words(
        "slow communication",
        "its communication is slow",
        "Check the links and switches between these nodes, and what else is using them.",
    ),
    "unknown": Words(
        "uneven work",
        "it has more work",
        "Ask again in a while, when more steps have been timed.",
    ),
}

_CPU_LIMITS_LISTED = 3
_FEW_CPUS = 2


def cpu_limits(ranks: Sequence[RankState]) -> Iterator[str]:
    """Why these ranks wait for a CPU: a quota, an affinity or, failing those, contention."""
    reasons: dict[str, list[RankState]] = {}
    for rank in ranks:
        reasons.setdefault(_cpu_limit(rank), []).append(rank)
    for reason, alike in list(reasons.items())[:_CPU_LIMITS_LISTED]:
        yield f"{names(alike)}: {reason}"


def is_held_by_quota(rank: RankState) -> bool:
    signals = rank.signals
    return signals.get("cpu_throttled_seconds", 0) > signals.get("cpu_wait_seconds", 0) / 4


def _cpu_limit(rank: RankState) -> str:
    quota, cpus = rank.signals.get("cpu_quota_cpus"), rank.signals.get("cpu_affinity_cpus")
    if quota is not None and is_held_by_quota(rank):
        withheld = duration(rank.signals["cpu_throttled_seconds"])
        return f"a cgroup's quota of {quota:g} CPUs has withheld {withheld} so far"
    if cpus is None:
        return "other threads are using the same CPUs"
    count = "1 CPU" if cpus == 1 else f"{cpus:g} CPUs"
    if cpus <= _FEW_CPUS:
        return f"the affinity allows only {count}, which other threads are using too"
    return f"other threads are using the {count} that the affinity allows"


def advice(cause: Cause, ranks: Sequence[RankState]) -> str:
    if cause == "cpu" and any(map(is_held_by_quota, ranks)):
        return "Raise or remove the CPU limit of the job's container or cgroup."
    return WORDS[cause].advice
