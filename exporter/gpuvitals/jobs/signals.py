"""The numbers that each rank reports, one row each.

A row gives a metric, a key of the rank in the JSON, a value in the report to peers, and an entry
in the reference. The probe writes the number into the page's slot of the same name, so a signal
that an older probe lacks is absent.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

_NANOSECONDS = 1e-9


class RankSignal(NamedTuple):
    key: str  # In the JSON and in `RankState.signals`.
    slot: str  # In the page, which holds integers.
    metric: str
    kind: Literal["counter", "gauge"]
    help: str
    scale: float = 1  # From the slot's unit to the metric's. With 1, the JSON has an integer.
    collector: str = "rank"


def _seconds_in(slot: str, help_text: str) -> RankSignal:
    metric = f"gpuvitals_rank_{slot}_seconds_total"
    return RankSignal(
        f"{slot}_seconds", slot, metric, "counter", help_text, _NANOSECONDS, "efficiency"
    )


_FROM_MARKED_STEPS = " It is scaled up from at most two steps a second, on the GPU's clock if any."

SIGNALS = (
    RankSignal(
        "gc_seconds",
        "gc",
        "gpuvitals_rank_gc_seconds_total",
        "counter",
        "Time for which Python's garbage collector has paused the rank.",
        _NANOSECONDS,
    ),
    RankSignal(
        "cpu_wait_seconds",
        "cpu_wait",
        "gpuvitals_rank_cpu_wait_seconds_total",
        "counter",
        "Time for which the training thread was ready to run and had no CPU.",
        _NANOSECONDS,
    ),
    RankSignal(
        "cpu_affinity_cpus",
        "cpu_affinity",
        "gpuvitals_rank_cpu_affinity_cpus",
        "gauge",
        "CPUs on which the training thread may run.",
    ),
    RankSignal(
        "cpu_quota_cpus",
        "cpu_quota",
        "gpuvitals_rank_cpu_quota_cpus",
        "gauge",
        "The tightest CPU quota of the rank's cgroups. Absent if there is none.",
        0.001,
    ),
    RankSignal(
        "cpu_throttled_seconds",
        "cpu_throttled",
        "gpuvitals_rank_cpu_throttled_seconds_total",
        "counter",
        "CPU time that this quota has withheld from the cgroup, which ranks may share.",
        _NANOSECONDS,
    ),
    RankSignal(
        "allocator_retries",
        "allocator_retries",
        "gpuvitals_rank_allocator_retries_total",
        "counter",
        "Times that torch's CUDA allocator ran short, freed its cache and tried again.",
        collector="rank_memory",
    ),
    RankSignal(
        "paused_work_seconds",
        "paused_work",
        "gpuvitals_rank_paused_work_seconds_total",
        "counter",
        "Time in which the rank made no step, batch or collective, and was seen to work.",
        _NANOSECONDS,
    ),
    RankSignal(
        "longest_pause_seconds",
        "longest_pause",
        "gpuvitals_rank_longest_pause_seconds",
        "gauge",
        "The longest time with neither progress nor work that the rank has come out of.",
        _NANOSECONDS,
    ),
    RankSignal(
        "out_of_memory_events",
        "out_of_memory",
        "gpuvitals_rank_out_of_memory_total",
        "counter",
        "Allocations that torch refused for lack of GPU memory, including any that the job caught.",
        collector="rank_memory",
    ),
    RankSignal(
        "probe_overhead_seconds",
        "own_cost",
        "gpuvitals_rank_probe_overhead_seconds_total",
        "counter",
        "The probe's estimate of the time that it has taken from the job.",
        _NANOSECONDS,
        collector="probe",
    ),
    RankSignal(
        "probe_stride_steps",
        "stride",
        "gpuvitals_rank_probe_stride_steps",
        "gauge",
        "Collectives are watched on one step in this many. It is above 1 where timing is costly.",
        collector="probe",
    ),
    RankSignal(
        "probe_dropped",
        "dropped",
        "gpuvitals_rank_probe_dropped_total",
        "counter",
        "Observations, process groups and series that a limit of the probe kept out.",
        collector="probe",
    ),
    _seconds_in("startup", "Time from `import torch` to the first step's end, less pauses."),
    _seconds_in("training", "Time since the first step, less pauses. It includes any hang."),
    _seconds_in("evaluation", "Time for which the model in training has been in evaluation mode."),
    _seconds_in("checkpoint", "Time that the training thread has spent saving checkpoints."),
    _seconds_in(
        "compile", "Time for which torch.compile has held the rank up, in recompiling too."
    ),
    _seconds_in(
        "forward", "Step time before backward passes, less the loader." + _FROM_MARKED_STEPS
    ),
    _seconds_in("backward", "Step time in backward passes." + _FROM_MARKED_STEPS),
    _seconds_in("optimizer", "Step time from there to the optimizer's end." + _FROM_MARKED_STEPS),
    RankSignal(
        "first_step_seconds",
        "first_step",
        "gpuvitals_rank_first_step_seconds",
        "gauge",
        "Time from `import torch` to the end of the first step, compilation included.",
        _NANOSECONDS,
        collector="efficiency",
    ),
    RankSignal(
        "samples",
        "samples",
        "gpuvitals_rank_samples_total",
        "counter",
        "Samples in the rank's training batches, or as given to gpuvitals.step().",
        collector="efficiency",
    ),
    RankSignal(
        "tokens",
        "tokens",
        "gpuvitals_rank_tokens_total",
        "counter",
        "Elements of those batches' input_ids, padding included, or as given to gpuvitals.step().",
        collector="efficiency",
    ),
    RankSignal(
        "data_parallel_size",
        "data_parallel",
        "gpuvitals_rank_data_parallel_replicas",
        "gauge",
        "How many different batches the job's ranks take at a time.",
        collector="efficiency",
    ),
)


def read_signals(slots: Mapping[str, int]) -> dict[str, float]:
    """By key. A slot that the page lacks, or that holds no measurement yet, is left out."""
    return {
        signal.key: slots[signal.slot] * signal.scale
        for signal in SIGNALS
        if slots.get(signal.slot, -1) >= 0
    }
