"""The gatherer's account of one job: what it is losing now, and what it has lost so far."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpuvitals.jobs.verdicts.losses.delay import HOST_CAUSES
from gpuvitals.jobs.verdicts.losses.recent import WINDOWS, ongoing
from gpuvitals.jobs.verdicts.losses.slices import Slice, Slicer
from gpuvitals.jobs.verdicts.losses.slowdown import Slowdown, SlowdownDetector
from gpuvitals.jobs.verdicts.losses.tally import Tally, summed
from gpuvitals.jobs.verdicts.model import MAX_CULPRITS, Cause, Loss, Verdict
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState

_WORTH_NAMING = 0.01  # Of the time.
_WORTH_LISTING = 0.001
_CALM_RATIO, _CALM_SLICES = 0.05, 8
_ENOUGH_DELAYS = 24
_NETWORK_FIRST_SECONDS = 30.0
_BOOK_EVERY = 3  # Slices.
_MAX_UNBOOKED = 30  # Slices wait so long for it to become clear who was late in them.
_STALE_SECONDS, _STALE_SLICES = 30.0, 10
_NOT_TRAINING = ("hung", "suspended")  # That time is counted as an activity of its own.

Booking = tuple[Cause, tuple[int, ...] | None, float]  # The cause, the ranks and the seconds.


class CurrentLoss(NamedTuple):
    cause: Cause
    ranks: tuple[int, ...] | None  # Empty if all alike, and None if it is too early to say.
    ratio: float
    steps: int  # Over which it was measured,
    seconds: float  # and how long they took.
    slowdown: Slowdown | None = None


class CurrentLosses(NamedTuple):
    found: Sequence[CurrentLoss] = ()  # The largest first.
    early_ratio: float = 0.0  # What seems lost in a young job, where no pattern may show yet.


NO_LOSSES = CurrentLosses()


class Ledger:
    def __init__(self, rules: Rules) -> None:
        self._now = NO_LOSSES
        self._slicer, self._detector = Slicer(rules.warm_up_steps), SlowdownDetector(rules)
        self._slices: deque[Slice] = deque(maxlen=WINDOWS[-1])
        self._unbooked = self._unassessed = self._slowdown_booked_through = self._size = 0
        self._seconds = 0.0
        self._lost: defaultdict[Cause, Tally] = defaultdict(Tally)
        self._blamed: defaultdict[Cause, Counter[int]] = defaultdict(Counter)
        self._verdict = Verdict()

    def update(self, ranks: Sequence[RankState], verdict: Verdict, now: float) -> None:
        """`ranks` is the whole job, in order, and `verdict` is the last one."""
        self._size, self._verdict = len(ranks), verdict
        if verdict.state in _NOT_TRAINING:
            self._slicer.skip_through(max(rank.steps for rank in ranks) + 2)
        new = list(self._slicer.update(ranks, now))
        for part in new:
            self._add(part)
        has_ended = all(rank.ended for rank in ranks)
        if (new and self._unbooked >= _BOOK_EVERY) or (has_ended and self._unbooked):
            self._book_work(has_ended or self._unbooked > _MAX_UNBOOKED)
        self._unassessed += len(new)
        if new and (self._unassessed >= _CALM_SLICES or not self._is_calm(new)):
            self._now, self._unassessed = self._current(), 0

    def current(self, now: float) -> CurrentLosses:
        """Nothing once the steps are old, since no verdict may rest on those."""
        if self._slices:
            last = self._slices[-1]
            if now - last.ended_at > max(_STALE_SECONDS, _STALE_SLICES * last.seconds):
                return NO_LOSSES
        return self._now

    def carry_on(self, losses: Sequence[Loss]) -> None:
        """Takes over the totals of another gatherer, or of this exporter before its restart."""
        for loss in losses:
            own = self._lost[loss.cause]
            if loss.seconds > own.seconds:
                own.seconds = loss.seconds
                share = loss.seconds / max(len(loss.ranks), 1)
                self._blamed[loss.cause] = Counter(dict.fromkeys(loss.ranks, share))
            if loss.ratio:
                self._seconds = max(self._seconds, loss.seconds / loss.ratio)

    def losses(self) -> tuple[Loss, ...]:
        """Since the start, the largest first. A cause stays once it is listed, like a counter."""
        found = [
            Loss(cause, self._ranks_so_far(cause), tally.seconds, self._ratio(tally.seconds))
            for cause, tally in self._lost.items()
            if tally.seconds >= _WORTH_LISTING
        ]
        return tuple(sorted(found, key=lambda loss: -loss.seconds))

    def _is_calm(self, new: list[Slice]) -> bool:
        """A job that loses next to nothing is assessed less often, which saves most of the cost."""
        known = sum(loss.ratio for loss in self._now.found) + self._now.early_ratio
        earlier = self._slices[-min(WINDOWS[1], len(self._slices))]
        is_as_fast = new[-1].plain_step < earlier.plain_step * (1 + _CALM_RATIO)
        return is_as_fast and max(known, 1 - _plain_share(new)) < _CALM_RATIO

    def _ratio(self, seconds: float) -> float:
        return seconds / max(self._seconds, seconds)

    def _ranks_so_far(self, cause: Cause) -> tuple[int, ...]:
        tally, blamed = self._lost[cause], self._blamed[cause]
        if blamed.total() < tally.seconds / 2:
            return (self._size and tally.culprits(self._size)) or ()
        worst = blamed.most_common(MAX_CULPRITS)
        return tuple(rank for rank, seconds in worst if seconds >= worst[0][1] / 4)

    def _add(self, part: Slice) -> None:
        verdict = self._verdict
        if "stage" in part.lost and self._is_named_stage(part.lost["stage"]):
            # That stage was not always heavy, so its whole growth is its own ranks' fault.
            del part.lost["stage"]
            grown = (verdict.lost_ratio or 0.0) * part.seconds
            part.lost["compute"].seconds += grown
            part.lost["compute"].blame(dict.fromkeys(verdict.ranks, grown * 1e6))
        self._slices.append(part)
        self._detector.add(part)
        self._seconds += part.seconds
        self._unbooked = min(self._unbooked + 1, len(self._slices))
        for cause in HOST_CAUSES:
            if cause in part.lost:
                self._lost[cause].add(part.lost[cause])
                self._lost[cause].trim()
        if verdict.cause == "network" and verdict.state == "straggler":
            self._book("network", (verdict.lost_ratio or 0.0) * part.seconds)
            self._slowdown_booked_through = part.last_step

    def _is_named_stage(self, tally: Tally) -> bool:
        named, stages = self._late_ranks(), self._slicer.stages
        if not named:
            return False
        heaviest = (
            tally.by_rank or summed(s.lost.get("stage") for s in self._last(WINDOWS[0])).by_rank
        )
        return any(set(named).issuperset(stages[stage]) for stage, _ in heaviest.most_common(1))

    def _late_ranks(self) -> tuple[int, ...]:
        verdict = self._verdict
        is_late = verdict.state == "straggler" and verdict.cause in ("compute", "gpu")
        return verdict.ranks if is_late else ()

    def _book(self, cause: Cause, seconds: float, ranks: Sequence[int] = ()) -> None:
        self._lost[cause].seconds += seconds
        self._blamed[cause].update(dict.fromkeys(ranks, seconds / max(len(ranks), 1)))

    def _book_work(self, must: bool) -> None:
        """Counters cannot be taken back, so uneven work waits until its kind is clear."""
        parts = self._last(self._unbooked)
        losses = [*self._work_losses(parts, must), *self._stage_losses(parts)]
        if must or all(ranks is not None for _, ranks, _ in losses):
            self._unbooked = 0
            for cause, ranks, seconds in losses:
                self._book(cause, seconds, ranks or ())

    def _last(self, count: int) -> list[Slice]:
        return list(self._slices)[-count:]

    def _evidence(self, cause: Cause, slices: int) -> Tally:
        """Looks further back than so many slices while they say too little about who was late."""
        slices, tally, newest_first = max(slices, WINDOWS[0]), Tally(), reversed(self._slices)
        taken = steps = timed_steps = 0
        while True:
            for part in islice(newest_first, slices - taken):
                steps, timed_steps = steps + part.steps, timed_steps + part.timed_steps
                if cause in part.lost:
                    tally.add(part.lost[cause])
            is_enough = tally.delays >= _ENOUGH_DELAYS
            if is_enough and cause == "compute":  # The timed steps may have missed every long one.
                is_enough = tally.blamed / 1e6 / max(timed_steps, 1) >= tally.seconds / steps / 2
            if is_enough or slices >= len(self._slices):
                return tally
            taken, slices = slices, 2 * slices

    def _culprits(self, cause: Cause, slices: int) -> tuple[int, ...] | None:
        named = self._verdict.ranks if cause == self._verdict.cause else ()
        return self._evidence(cause, slices).culprits(self._size, named)

    def _work_losses(self, parts: list[Slice], must_say: bool = False) -> Iterator[Booking]:
        excess = sum(part.lost_to("compute") for part in parts)
        imbalance = sum(part.imbalance for part in parts)
        if not excess:
            return
        tally, named = self._evidence("compute", len(parts)), self._late_ranks()
        ranks = tally.culprits(self._contenders(parts), named, must_say)
        # Medians name a steady straggler, with its group, amid uneven work where totals cannot.
        if named and self._verdict.group is not None:
            ranks = named
        share = tally.share_of(ranks or ())
        if ranks:
            is_gpu = self._verdict.cause == "gpu" and ranks[0] in named
            yield "gpu" if is_gpu else "compute", ranks, excess * share
        yield "imbalance", None if ranks is None else (), imbalance * (1 - share)

    def _contenders(self, parts: list[Slice]) -> int:
        """How many ranks could be the latest. Beside a heavy stage, only its own ranks can."""
        per_stage = self._size // max(len(self._slicer.stages), 1)
        lost, seconds = (sum(p.lost_to("stage") for p in parts), sum(p.seconds for p in parts))
        return per_stage if per_stage > 1 and lost > _WORTH_NAMING * seconds else self._size

    def _stage_losses(self, parts: list[Slice]) -> Iterator[Booking]:
        if seconds := sum(part.lost_to("stage") for part in parts):
            stages = self._slicer.stages
            heavy = self._evidence("stage", len(parts)).culprits(len(stages))
            ranks = [rank for stage in heavy or () if stage < len(stages) for rank in stages[stage]]
            yield ("stage", tuple(ranks), seconds) if ranks else ("imbalance", heavy, seconds)

    def _current(self) -> CurrentLosses:
        slices = list(self._slices)
        seconds = [part.seconds for part in slices]
        early_ratio = _early_ratio(slices)
        if len(slices) < WINDOWS[0]:
            return CurrentLosses((), early_ratio)
        found: dict[Cause, CurrentLoss] = {}
        for kind in (*HOST_CAUSES, "compute", "stage"):
            lost = [part.lost_to(kind) for part in slices]
            is_named = self._verdict.cause == kind or (
                kind == "compute" and self._verdict.cause in ("imbalance", "gpu", "unknown")
            )
            window = ongoing(lost, seconds, is_named) if any(lost) else None
            if window is not None and window.ratio >= _WORTH_NAMING:
                for loss in self._in_window(kind, slices[-window.slices :]):
                    earlier = found[loss.cause].ratio if loss.cause in found else 0.0
                    found[loss.cause] = loss._replace(ratio=loss.ratio + earlier)
        losses = [*found.values(), *self._slowdown(slices)]
        return CurrentLosses(sorted(losses, key=lambda loss: -loss.ratio), early_ratio)

    def _in_window(self, kind: Cause, parts: list[Slice]) -> Iterator[CurrentLoss]:
        if kind == "compute":
            losses = list(self._work_losses(parts))
        elif kind == "stage":
            losses = list(self._stage_losses(parts))
        else:
            lost = sum(part.lost_to(kind) for part in parts)
            losses = [(kind, self._culprits(kind, len(parts)), lost)]
        steps, seconds = sum(part.steps for part in parts), sum(part.seconds for part in parts)
        for cause, ranks, lost in losses:
            yield CurrentLoss(cause, ranks, min(lost / seconds, 1.0), steps, seconds)

    def _slowdown(self, slices: list[Slice]) -> Iterator[CurrentLoss]:
        if self._verdict.cause == "network" or not (found := self._detector.slowdown()):
            return
        # Slow communication may soon be traced to a group, which says more.
        is_communication = found.communication_grown > (found.now - found.before) / 2
        if is_communication and found.seconds < _NETWORK_FIRST_SECONDS:
            return
        grown, parts = found.now - found.before, slices[-WINDOWS[0] :]
        steps, seconds = sum(part.steps for part in parts), sum(part.seconds for part in parts)
        # Other losses are estimates in part, and their errors must not pass for a slowdown.
        uneven = sum(part.lost_to("compute") for part in parts) / steps
        if grown < max((seconds / steps - found.now) / 4, uneven):
            return
        since = max(found.since_step, self._slowdown_booked_through + 1)
        self._book("slowdown", grown * sum(p.steps for p in slices if p.last_step >= since))
        self._slowdown_booked_through = slices[-1].last_step
        yield CurrentLoss(
            "slowdown", (), grown / found.now * _plain_share(parts), steps, seconds, found
        )


def _early_ratio(slices: list[Slice]) -> float:
    """Once there are a few slices, the worst is left out, so that one checkpoint means nothing."""
    if len(slices) >= WINDOWS[3]:
        return 0.0
    by_loss = sorted(slices, key=lambda part: part.seconds - part.plain_step * part.steps)
    return 1 - _plain_share(by_loss[:-1] if len(slices) > _BOOK_EVERY else by_loss)


def _plain_share(parts: Sequence[Slice]) -> float:
    plain = sum(part.plain_step * part.steps for part in parts)
    return min(max(plain / sum(part.seconds for part in parts), 0.0), 1.0)
