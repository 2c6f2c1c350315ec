"""What each job gets done with its time."""

from collections.abc import Iterable

from msgspec.structs import asdict
from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector, counter, gauge
from gpuvitals.collectors.rank import SignalFamilies, labelled_ranks
from gpuvitals.sampling.snapshot import Snapshot

_ONE_NODE = " Only the exporter that gathers the job has this."

TIME = counter(
    "gpuvitals_job_time_seconds_total",
    "The job's wall time since it imported torch, by activity: startup, training, evaluation, "
    "checkpoint, compile, hung or suspended." + _ONE_NODE,
    ("job_id", "activity"),
)
_GAUGES = {
    key: gauge(f"gpuvitals_job_{key}", text + _ONE_NODE, ("job_id",))
    for key, text in (
        ("goodput_ratio", "Share of the job's wall time so far that went to training."),
        ("samples_per_second", "Samples that the whole job trains on a second, over the window."),
        ("tokens_per_second", "Tokens that the whole job trains on a second, over the window."),
        (
            "tensor_active_ratio",
            "Share of the window in which the tensor cores of the job's GPUs worked. "
            "Needs GPM (Hopper and later).",
        ),
    )
}


class EfficiencyCollector(SnapshotCollector):
    """Time by activity, goodput, the parts of a step, and throughput of each job and rank."""

    name = "efficiency"
    signals = SignalFamilies(name)
    declared = (TIME, *_GAUGES.values(), *signals.declared)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        jobs = {j.job_id: j.view.efficiency for j in snapshot.training.jobs if j.view.gatherer}
        yield TIME.of(
            ((job_id, activity), seconds)
            for job_id, job in jobs.items()
            if job.time_seconds and not job.provisional
            for activity, seconds in asdict(job.time_seconds).items()
        )
        for key, family in _GAUGES.items():
            yield family.of(((job_id,), getattr(job, key)) for job_id, job in jobs.items())
        yield from self.signals.of(labelled_ranks(snapshot.training))
