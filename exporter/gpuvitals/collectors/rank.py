"""Each rank's identity, latencies and collectives."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, Family, SnapshotCollector
from gpuvitals.jobs.model import Job, Rank, Training
from gpuvitals.jobs.pages.notes import COLLECTIVE, LAUNCH, LOADER_WAIT, STEP
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import OWNER_LABELS

QUANTILES = (0.5, 0.9, 0.99)
RANK_LABELS = ("job_id", "rank")
_COLLECTIVE_LABELS = (*RANK_LABELS, "op", "backend", "group")
_WATCHED = "on one step in gpuvitals_rank_probe_stride_steps, and of every send and receive"

INFO = Family(
    "gpuvitals_rank_info",
    "gauge",
    "A probed process, with its GPU and its owner. Always 1.",
    (*RANK_LABELS, "pid", "world_size", *GPU_LABELS, *OWNER_LABELS),
)
UP = Family(
    "gpuvitals_rank_up",
    "gauge",
    "1 while the rank's process lives. 0 from its end until the job's retention is over.",
    RANK_LABELS,
)
SUMMARIES = {
    STEP: Family(
        "gpuvitals_rank_step_seconds",
        "summary",
        "Host time from one optimizer step to the next.",
        RANK_LABELS,
    ),
    LOADER_WAIT: Family(
        "gpuvitals_rank_dataloader_wait_seconds",
        "summary",
        "Time that the training loop waited for a DataLoader's next batch.",
        RANK_LABELS,
    ),
    COLLECTIVE: Family(
        "gpuvitals_rank_collective_seconds",
        "summary",
        "Duration of the collectives that were timed, including the wait for other ranks.",
        _COLLECTIVE_LABELS,
    ),
    LAUNCH: Family(
        "gpuvitals_rank_cuda_launch_seconds",
        "summary",
        "Host time inside a kernel launch: the job's own (cupti) or an empty one (canary).",
        (*RANK_LABELS, "method"),
    ),
}
STEP_PHASE = Family(
    "gpuvitals_rank_step_phase_seconds_total",
    "counter",
    "Step time by where it went: dataloader, collective, or compute, which is the rest.",
    (*RANK_LABELS, "phase"),
)
COLLECTIVES = Family(
    "gpuvitals_rank_collectives_total",
    "counter",
    "Collectives issued in a process group, timed or not. Excludes sends and receives.",
    (*RANK_LABELS, "group"),
)
CALLS = Family(
    "gpuvitals_rank_collective_calls_total",
    "counter",
    f"Number of the collectives issued {_WATCHED}.",
    _COLLECTIVE_LABELS,
)
BYTES = Family(
    "gpuvitals_rank_collective_bytes_total",
    "counter",
    f"Payload of the collectives issued {_WATCHED}.",
    _COLLECTIVE_LABELS,
)
BUS_BANDWIDTH = Family(
    "gpuvitals_rank_bus_bandwidth_bytes_per_second",
    "gauge",
    "Bus bandwidth over the window, as nccl-tests defines it. Waiting for a late rank lowers it.",
    _COLLECTIVE_LABELS,
)

Labelled = tuple[tuple[str, str], Rank]


def labelled_ranks(training: Training) -> list[Labelled]:
    """Every rank, with its values of RANK_LABELS."""
    return [((job.job_id, str(r.state.rank)), r) for job in training.jobs for r in job.ranks]


def label_value(number: int | None) -> str:
    return "" if number is None else str(number)


class RankCollector(SnapshotCollector):
    """Step time, loader wait, collectives and launch latency of each probed rank."""

    name = "rank"
    declared = (INFO, UP, *SUMMARIES.values(), STEP_PHASE, COLLECTIVES, CALLS, BYTES, BUS_BANDWIDTH)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        jobs, ranks = snapshot.training.jobs, labelled_ranks(snapshot.training)
        yield INFO.of((_info(job, rank), 1) for job in jobs for rank in job.ranks)
        yield UP.of((labels, int(not rank.state.ended)) for labels, rank in ranks)
        for kind, family in SUMMARIES.items():
            yield _summary(family, kind, ranks)
        yield STEP_PHASE.of(
            ((*labels, phase), seconds)
            for labels, rank in ranks
            if rank.state.steps
            for phase, seconds in rank.breakdown._asdict().items()
        )
        yield from _collectives(ranks)


def _info(job: Job, rank: Rank) -> tuple[str, ...]:
    state = rank.state
    process = (job.job_id, str(state.rank), label_value(state.pid), str(job.world_size))
    return (*process, label_value(state.gpu), state.gpu_uuid, *rank.owner.label_values())


def _summary(family: Family, kind: str, ranks: Sequence[Labelled]) -> Metric:
    metric = family.empty()
    for rank_labels, rank in ranks:
        for key, totals in rank.totals.items():
            if key.kind != kind or not totals.count:
                continue
            labels = dict(zip(RANK_LABELS, rank_labels, strict=True))
            labels.update((name, getattr(key, name)) for name in family.labels[len(RANK_LABELS) :])
            quantiles = rank.recent[key].sketch.quantiles(QUANTILES)
            for share, seconds in zip(QUANTILES, quantiles, strict=False):
                metric.add_sample(family.name, {**labels, "quantile": str(share)}, seconds)
            metric.add_sample(f"{family.name}_count", labels, totals.count)
            metric.add_sample(f"{family.name}_sum", labels, totals.seconds)
    return metric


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
