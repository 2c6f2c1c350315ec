"""The verdict on a job that makes progress: its largest loss, if it loses much."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuvitals.jobs.verdicts.causes import WORDS, advice, cpu_limits
from gpuvitals.jobs.verdicts.losses.ledger import CurrentLoss
from gpuvitals.jobs.verdicts.losses.slowdown import Slowdown
from gpuvitals.jobs.verdicts.model import Cause, Verdict
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wording import also, duration, names, rank_list, who

_HEAD_START = 1.25  # Another cause takes over only once it costs this much more.
_WORTH_A_LINE = 0.05
_PATIENCE = 30.0  # Seconds for which a new loss may wait to show whose it is.


def largest_loss(
    steady: Verdict | None,
    losses: Sequence[CurrentLoss],
    ranks: Sequence[RankState],
    rules: Rules,
    previous: Verdict,
) -> Verdict | None:
    """`steady` names a steady straggler or the network, which medians find sooner than totals."""

    def weight(cause: Cause | None, ratio: float) -> float:
        return ratio * (_HEAD_START if cause == previous.cause else 1)

    # The median step hides most of a fault that comes in bursts, though it may show a little.
    if steady is not None and any(_outweighs(loss, steady) for loss in losses):
        steady = None
    others = [loss for loss in losses if steady is None or not _is_told_by(steady, loss)]
    largest = max(others, key=lambda loss: weight(loss.cause, loss.ratio), default=None)
    if steady is not None:
        own = steady.lost_ratio or 0.0
        if largest is None or weight(steady.cause, own) >= weight(largest.cause, largest.ratio):
            return _with_others(steady, others, _total_beside(steady, losses))
    if largest is None:
        return None
    total, rest = sum(loss.ratio for loss in losses), [x for x in losses if x is not largest]
    if largest.ranks is None and (previous.state, previous.cause) == ("slow", largest.cause):
        largest = largest._replace(ranks=())  # It was spread, until a rank is shown to be at fault.
    is_slow = total >= rules.slow_share * (rules.still_slow if previous.state == "slow" else 1)
    if largest.ranks and largest.cause != "stage":
        share = rules.still_late if largest.ranks[0] in previous.ranks else 1
        each_step = largest.ratio * largest.seconds / largest.steps
        is_late = largest.ratio >= rules.late_share * share or is_slow
        if not is_late or each_step < rules.late_seconds * share:
            return None
    elif not is_slow:
        return None
    verdict = _with_others(_verdict(largest, ranks), rest, total)
    if largest.ranks is None and largest.seconds < _PATIENCE and previous.state != "slow":
        summary = f"{verdict.summary}; it is too early to say whether one rank is to blame"
        return Verdict("unknown", summary, lost_ratio=verdict.lost_ratio)
    return verdict


def mean_delays(verdict: Verdict, losses: Sequence[CurrentLoss]) -> dict[int, float]:
    """By rank, what a straggler that only the totals name adds to a step. Medians may miss it."""
    if verdict.state != "straggler" or verdict.group is not None:
        return {}
    return {
        rank: loss.ratio * loss.seconds / loss.steps / len(verdict.ranks)
        for loss in losses
        if loss.cause == verdict.cause and _is_on_culprit(verdict, loss)
        for rank in verdict.ranks
    }


def _outweighs(loss: CurrentLoss, steady: Verdict) -> bool:
    is_same = loss.cause == steady.cause and _is_on_culprit(steady, loss)
    return is_same and loss.ratio > _HEAD_START * (steady.lost_ratio or 0.0)


def _total_beside(steady: Verdict, losses: Sequence[CurrentLoss]) -> float:
    """Totals take longer than medians to find a fault, and they never find the network.

    Once they have found it they count, since a median overstates a fault that spares some steps.
    """
    total = sum(loss.ratio for loss in losses)
    is_found = any(x.ratio for x in losses if _is_told_by(steady, x) or _is_on_culprit(steady, x))
    return total if is_found else total + (steady.lost_ratio or 0.0)


def _is_on_culprit(steady: Verdict, loss: CurrentLoss) -> bool:
    return any(rank in steady.ranks for rank in (loss.ranks or ())[:1])


def _is_told_by(steady: Verdict, loss: CurrentLoss) -> bool:
    """Whether totals have found the same fault, perhaps under a name that fits it less well."""
    if loss.cause in ("slowdown", "stage") or loss.ranks is None:
        return loss.cause != "slowdown" or steady.cause == "network"
    return _is_on_culprit(steady, loss) and loss.cause in (steady.cause, "compute", "gpu")


def _with_others(verdict: Verdict, others: Sequence[CurrentLoss], total: float) -> Verdict:
    lines = [
        f"another {loss.ratio:.0%} goes to {WORDS[loss.cause].lost_to}"
        + (f", on {rank_list(loss.ranks)}" if loss.ranks else "")
        for loss in others
        if loss.ratio >= _WORTH_A_LINE
    ]
    return replace(verdict, evidence=(*verdict.evidence, *lines), lost_ratio=min(total, 1.0))


def _verdict(loss: CurrentLoss, ranks: Sequence[RankState]) -> Verdict:
    by_number = {rank.rank: rank for rank in ranks}
    culprits = [by_number[number] for number in loss.ranks or () if number in by_number]
    cause = "unknown" if loss.ranks is None and loss.cause == "imbalance" else loss.cause
    is_straggler = bool(culprits) and cause != "stage"
    summary = f"loses {loss.ratio:.0%} of its time to {WORDS[cause].lost_to}"
    if is_straggler:
        summary = (
            f"{who(culprits[0])} costs the job {loss.ratio:.0%} of its time: "
            f"{WORDS[cause].late_because}{also(culprits)}"
        )
    elif culprits:
        summary += f": {names(culprits)}"
    elif loss.slowdown is not None:
        summary += f", since step {loss.slowdown.since_step}"
    return Verdict(
        "straggler" if is_straggler else "slow",
        summary,
        tuple(rank.rank for rank in culprits),
        cause,
        tuple(_evidence(loss, culprits or ranks)),
        lost_ratio=loss.ratio,
        advice=advice(cause, culprits or ranks),
    )


def _evidence(loss: CurrentLoss, ranks: Sequence[RankState]) -> Iterator[str]:
    step = loss.seconds / loss.steps
    if loss.slowdown is None:
        yield (
            f"the last {loss.steps} steps took {duration(step)} on average, and would take "
            f"{duration(step * (1 - loss.ratio))} without it"
        )
    else:
        yield from _growth(loss.slowdown, ranks)
    if loss.ranks is None:
        yield "too few steps have shown it so far to say whether it is always the same rank"
    if loss.cause == "cpu":
        yield from cpu_limits(ranks)


def _growth(slowdown: Slowdown, ranks: Sequence[RankState]) -> Iterator[str]:
    grown = slowdown.now - slowdown.before
    yield (
        f"a step takes {duration(slowdown.now)}, and took {duration(slowdown.before)} until "
        f"{duration(slowdown.seconds)} ago, other losses aside"
    )
    communication = min(max(slowdown.communication_grown, 0.0), grown)
    if len(ranks) == 1:
        yield "its own work has grown, and not its wait for batches"
    else:
        yield (
            f"the ranks' own work has grown by {duration(grown - communication)}, and "
            f"communication by {duration(communication)}"
        )
    if throttled := [rank for rank in ranks if rank.gpu_throttle]:
        yield f"GPUs are throttled ({throttled[0].gpu_throttle}) on {names(throttled)}"
