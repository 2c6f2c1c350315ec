"""Each rank's identity, latencies and collectives."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import (
    GPU_LABELS,
    Family,
    Labels,
    SnapshotCollector,
    counter,
    gauge,
    summary,
)
from gpuvitals.jobs.model import Job, Rank, Training
from gpuvitals.jobs.pages.metadata import COLLECTIVE, LAUNCH, LOADER_WAIT, STEP
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import OWNER_LABELS

QUANTILES = (0.5, 0.9, 0.99)
RANK_LABELS = ("job_id", "rank")
_COLLECTIVE_LABELS = (*RANK_LABELS, "op", "backend", "group")
_WATCHED = "on one step in gpuvitals_rank_probe_stride_steps, and of every send and receive"

INFO = gauge(
    "gpuvitals_rank_info",
    "A probed process, with its GPU and its owner. Always 1.",
    (*RANK_LABELS, "pid", "world_size", *GPU_LABELS, *OWNER_LABELS),
)
UP = gauge(
    "gpuvitals_rank_up",
    "1 while the rank's process lives. 0 from its end until the job's retention is over.",
    RANK_LABELS,
)
SUMMARIES = {
    STEP: summary(
        "gpuvitals_rank_step_seconds", "Host time from one optimizer step to the next.", RANK_LABELS
    ),
    LOADER_WAIT: summary(
        "gpuvitals_rank_dataloader_wait_seconds",
        "Time that the training loop waited for a DataLoader's next batch.",
        RANK_LABELS,
    ),
    COLLECTIVE: summary(
        "gpuvitals_rank_collective_seconds",
        "Duration of the collectives that were timed, including the wait for other ranks.",
        _COLLECTIVE_LABELS,
    ),
    LAUNCH: summary(
        "gpuvitals_rank_cuda_launch_seconds",
        "Host time inside a kernel launch: the job's own (cupti) or an empty one (canary).",
        (*RANK_LABELS, "method"),
    ),
}
STEP_PHASE = counter(
    "gpuvitals_rank_step_phase_seconds_total",
    "Step time by where it went: dataloader, collective, or compute, which is the rest.",
    (*RANK_LABELS, "phase"),
)
COLLECTIVES = counter(
    "gpuvitals_rank_collectives_total",
    "Collectives issued in a process group, timed or not. Excludes sends and receives.",
    (*RANK_LABELS, "group"),
)
CALLS = counter(
    "gpuvitals_rank_collective_calls_total",
    f"Number of the collectives issued {_WATCHED}.",
    _COLLECTIVE_LABELS,
)
BYTES = counter(
    "gpuvitals_rank_collective_bytes_total",
    f"Payload of the collectives issued {_WATCHED}.",
    _COLLECTIVE_LABELS,
)
BUS_BANDWIDTH = gauge(
    "gpuvitals_rank_bus_bandwidth_bytes_per_second",
    "Bus bandwidth over the window, as nccl-tests defines it. Waiting for a late rank lowers it.",
    _COLLECTIVE_LABELS,
)

Labelled = tuple[tuple[str, str], Rank]


def labelled_ranks(training: Training) -> list[Labelled]:
    """Returns every rank with its values of RANK_LABELS."""
    return [((job.job_id, str(r.state.rank)), r) for job in training.jobs for r in job.ranks]


def label_value(number: int | None) -> str:
    return "" if number is None else str(number)


class SignalFamilies:
    """Declares a family for each row of `jobs.signals.SIGNALS` that names this collector."""

    def __init__(self, collector: str) -> None:
        self._by_key = {
            signal.key: Family(signal.metric, signal.kind, signal.help, RANK_LABELS)
            for signal in SIGNALS
            if signal.collector == collector
        }
        self.declared = tuple(self._by_key.values())

    def of(self, ranks: Sequence[Labelled]) -> Iterator[Metric]:
        for key, family in self._by_key.items():
            yield family.of((labels, rank.state.signals.get(key)) for labels, rank in ranks)


class RankCollector(SnapshotCollector):
    """Step time, loader wait, collectives and launch latency of each probed rank."""

    name = "rank"
    signals = SignalFamilies(name)
    declared = (
        *(INFO, UP, *SUMMARIES.values(), STEP_PHASE, COLLECTIVES, CALLS, BYTES, BUS_BANDWIDTH),
        *signals.declared,
    )

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        jobs, ranks = snapshot.training.jobs, labelled_ranks(snapshot.training)
        yield INFO.of((_info(job, rank), 1) for job in jobs for rank in job.ranks)
        yield UP.of((labels, int(not rank.state.ended)) for labels, rank in ranks)
        for kind, family in SUMMARIES.items():
            yield family.of(_summary_rows(kind, family.labels[len(RANK_LABELS) :], ranks))
        yield STEP_PHASE.of(
            ((*labels, phase), seconds)
            for labels, rank in ranks
            if rank.state.steps
            for phase, seconds in rank.breakdown._asdict().items()
        )
        yield from _collectives(ranks)
        yield from self.signals.of(ranks)


def _info(job: Job, rank: Rank) -> tuple[str, ...]:
    state = rank.state
    process = (job.job_id, str(state.rank), label_value(state.pid), str(job.world_size))
    return (*process, label_value(state.gpu), state.gpu_uuid, *rank.owner.label_values())


def _summary_rows(
    kind: str, key_labels: Labels, ranks: Sequence[Labelled]
) -> Iterator[tuple[Labels, dict[float, float], int, float]]:
    for rank_labels, rank in ranks:
        for key, totals in rank.totals.items():
            if key.kind == kind and totals.count:
                labels = (*rank_labels, *[getattr(key, name) for name in key_labels])
                recent = rank.recent_of(key).sketch.quantiles(QUANTILES)  # Empty if it was quiet.
                quantiles = dict(zip(QUANTILES, recent, strict=False))
                yield labels, quantiles, totals.count, totals.seconds


def _collectives(ranks: Sequence[Labelled]) -> Iterator[Metric]:
    yield COLLECTIVES.of(
        ((*labels, group), count)
        for labels, rank in ranks
        for group, count in rank.collectives.items()
    )
    rows = [
        ((*labels, key.op, key.backend, key.group), rank, key)
        for labels, rank in ranks
        for key in rank.totals
        if key.kind == COLLECTIVE
    ]
    yield CALLS.of((labels, rank.totals[key].calls) for labels, rank, key in rows)
    yield BYTES.of((labels, rank.totals[key].bytes) for labels, rank, key in rows)
    yield BUS_BANDWIDTH.of((labels, rank.bus_bandwidth(key)) for labels, rank, key in rows)
