"""Verdicts on training jobs, and the per-rank signals behind them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector, counter, gauge
from gpuvitals.collectors.rank import SignalFamilies, labelled_ranks
from gpuvitals.jobs.verdicts.model import STATES
from gpuvitals.sampling.snapshot import Snapshot

if TYPE_CHECKING:
    from gpuvitals.jobs.peers.model import JobView

_STAGES = ("enqueued", "started", "completed")

MAX_CULPRITS = 16
_ONE_NODE = " Only the exporter that gathers the job has this."

STATE = gauge(
    "gpuvitals_job_state",
    "1 for the job's state and 0 for the others." + _ONE_NODE,
    ("job_id", "state"),
)
CULPRIT = gauge(
    "gpuvitals_job_culprit_info",
    f"A rank that the verdict blames; the worst {MAX_CULPRITS} at most." + _ONE_NODE,
    ("job_id", "rank", "cause", "node", "gpu"),
)
CULPRITS_OMITTED = gauge(
    "gpuvitals_job_culprits_omitted",
    "Blamed ranks with no series of their own. The JSON lists them all." + _ONE_NODE,
    ("job_id",),
)
CAUSE = gauge(
    "gpuvitals_job_cause_info",
    "The verdict's cause, also where it blames no rank." + _ONE_NODE,
    ("job_id", "cause"),
)
MISSING = gauge(
    "gpuvitals_job_missing_ranks",
    "Ranks that the verdict was made without. `gpuvitals why` says why." + _ONE_NODE,
    ("job_id",),
)
LOST_RATIO = gauge(
    "gpuvitals_job_lost_ratio",
    "Share of the job's GPU time that the faults in its verdict cost now." + _ONE_NODE,
    ("job_id",),
)
START = gauge(
    "gpuvitals_job_start_timestamp_seconds",
    "When the job's first rank on this node began to report.",
    ("job_id",),
)
END = gauge(
    "gpuvitals_job_end_timestamp_seconds",
    "When the job's last rank on this node ended. Absent until then.",
    ("job_id",),
)
LOSSES = counter(
    "gpuvitals_job_loss_seconds_total",
    "Wall time that the job's steps would not have taken without this cause." + _ONE_NODE,
    ("job_id", "cause"),
)
LOST_SECONDS = counter(
    "gpuvitals_job_lost_gpu_seconds_total",
    "Time that the job's GPUs on this node lost to the faults that verdicts named. "
    "A rank without a GPU counts as one.",
    ("job_id",),
)
DROPPED = counter(
    "gpuvitals_job_peer_dropped_total",
    "Garbage that was dropped: rendezvous entries (store), answers of other exporters (peer), "
    "and peer addresses that may not be asked (address).",
    ("job_id", "source"),
)
LATENESS = gauge(
    "gpuvitals_rank_lateness_seconds",
    "How much less than its peers the rank waits in collectives each step, in the process group "
    "where that is most: the time that it keeps them waiting. For a straggler that is late only "
    "on some steps, its mean delay.",
    ("job_id", "rank"),
)
SEQUENCE = gauge(
    "gpuvitals_rank_collective_sequence",
    "Number of the last collective that the rank enqueued, started or completed in the group.",
    ("job_id", "rank", "group", "stage"),
)
PROGRESS_AGE = gauge(
    "gpuvitals_rank_progress_age_seconds",
    "Time since the rank's last step, batch or collective. Absent once it has ended.",
    ("job_id", "rank"),
)

Views = list[tuple[str, "JobView"]]


class VerdictCollector(SnapshotCollector):
    """Which rank of a training job is slow, stuck or dead, and why."""

    name = "verdict"
    signals = SignalFamilies(name)
    declared = (
        *(STATE, CULPRIT, CULPRITS_OMITTED, CAUSE, MISSING, LOST_RATIO, LOST_SECONDS, DROPPED),
        *(START, END, LOSSES, LATENESS, SEQUENCE, PROGRESS_AGE, *signals.declared),
    )

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        views = [(job.job_id, job.view) for job in snapshot.training.jobs]
        yield from _verdicts([(job_id, view) for job_id, view in views if view.gatherer])
        yield from _this_node(views)
        jobs = snapshot.training.jobs
        starts = ((j.job_id, min(r.started_at for r in j.ranks)) for j in jobs if j.ranks)
        yield START.of(((job_id,), round(at, 3)) for job_id, at in starts)
        yield END.of(((j.job_id,), j.ended_at and round(j.ended_at, 3)) for j in jobs)
        yield from self.signals.of(labelled_ranks(snapshot.training))


def _verdicts(views: Views) -> Iterator[Metric]:
    yield STATE.of(
        ((job_id, state), float(state == view.verdict.state))
        for job_id, view in views
        for state in STATES
    )
    yield CULPRIT.of(((job_id, *labels), 1) for job_id, view in views for labels in _culprits(view))
    yield CULPRITS_OMITTED.of(
        ((job_id,), len(view.verdict.ranks[MAX_CULPRITS:])) for job_id, view in views
    )
    yield CAUSE.of(((job_id, cause), 1) for job_id, view in views if (cause := view.verdict.cause))
    yield MISSING.of(
        ((job_id,), sum(len(gap.ranks) for gap in view.missing)) for job_id, view in views
    )
    yield LOST_RATIO.of(((job_id,), view.verdict.lost_ratio) for job_id, view in views)
    yield LOSSES.of(
        ((job_id, loss.cause), loss.seconds) for job_id, view in views for loss in view.losses
    )


def _culprits(view: JobView) -> Iterator[tuple[str, str, str, str]]:
    numbers = dict.fromkeys(view.verdict.ranks[:MAX_CULPRITS])
    states = {rank.rank: rank for rank in (*view.local, *view.remote) if rank.rank in numbers}
    for number in numbers:
        rank = states.get(number)
        gpu = "" if rank is None or rank.gpu is None else str(rank.gpu)
        yield str(number), view.verdict.cause or "unknown", rank.node if rank else "", gpu


def _this_node(views: Views) -> Iterator[Metric]:
    yield LOST_SECONDS.of(((job_id,), view.lost_gpu_seconds) for job_id, view in views)
    yield DROPPED.of(
        ((job_id, source), n) for job_id, view in views for source, n in view.dropped.items()
    )
    ranks = [((job_id, str(r.rank)), r, view) for job_id, view in views for r in view.local]
    yield LATENESS.of((labels, view.lateness.get(rank.rank)) for labels, rank, view in ranks)
    yield PROGRESS_AGE.of(
        (labels, rank.idle_seconds) for labels, rank, _ in ranks if not rank.ended
    )
    yield SEQUENCE.of(
        ((*labels, group.name, stage), getattr(group, stage))
        for labels, rank, _ in ranks
        for group in rank.groups
        for stage in _STAGES
    )
