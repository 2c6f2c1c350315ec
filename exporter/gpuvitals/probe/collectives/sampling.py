"""Chooses the steps that are timed.

Ranks can be compared only on steps that they all time, and they must agree without talking:

- Step n is timed when n is a multiple of the stride. Each rank takes its stride from what timing
  has cost it. Strides are powers of two, so ranks that differ share every step of the longer one.
- When steps become slower or faster, which all ranks see at once, a burst of steps in a row is
  timed. A job with a long stride thus learns the reason within seconds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

BUDGET = 0.00125  # Of the step time. Bursts add at most three quarters of it.
MAX_STRIDE = 4096
REVIEW_EVERY = 4  # Steps.

BURST_STEPS = 12  # Enough for a verdict. Every job also starts with one.
# At most so many in each period. A fault and its end take two, and so does a passing disturbance,
# which must not leave the job unwatched for the rest of the period.
BURSTS = 6
BURST_PERIOD = 96  # Strides.
LEAST_CHANGE = 0.07
_CHANGE_OVER_NOISE = 4

# A job with few collectives starts with every step timed, so that a short run is seen whole.
FEW_COLLECTIVES = 8
OPENING_STEPS = 64

# A timed step costs about as much as this many collectives besides its own. The figure only
# carries a measured price over to a step with another number of them.
_FIXED_PART = 8


def stride_for(price: float, step_nanoseconds: float) -> int:
    stride = 1
    while stride < MAX_STRIDE and price > BUDGET * step_nanoseconds * stride:
        stride *= 2
    return stride


class Sampling:
    def __init__(self, least_stride: int = 1) -> None:
        self.stride, self.least_stride = 1, least_stride
        self._reviewed: tuple[int, int, int, int] | None = None
        self._timed_steps = 0  # Since the last review that had a price.
        self._unpriced = 0
        self._prices: deque[float] = deque(maxlen=3)  # For each collective.
        self._step_times: deque[float] = deque(maxlen=12)  # The mean of each review's steps.
        self._burst_until = BURST_STEPS
        self._bursts: deque[int] = deque(maxlen=BURSTS)  # The steps at which they began.

    def times(self, step: int, collectives_so_far: int, now: int, spent_so_far: int) -> bool:
        """Call at the start of every step, with the nanoseconds that timing has cost."""
        totals = (step - 1, collectives_so_far, now, spent_so_far)
        if self._reviewed is None:  # The first step holds the set-up, and says little.
            self._reviewed = totals
        elif totals[0] % REVIEW_EVERY == 0:
            self._review(step, *(new - old for new, old in zip(totals, self._reviewed)))
            self._reviewed = totals
        timed = step <= self._burst_until or step % self.stride == 0
        self._timed_steps += timed
        return timed

    def _review(self, step: int, steps: int, collectives: int, elapsed: int, spent: int) -> None:
        units = collectives / steps + _FIXED_PART
        # A burst lengthens its own steps, which must not pass for a change.
        if not (self._bursts and step <= self._burst_until + 1):
            self._step_times.append(elapsed / steps)
        self._unpriced += spent  # A step's events are read some steps later.
        if self._timed_steps:
            self._prices.append(self._unpriced / self._timed_steps / units)
            self._timed_steps = self._unpriced = 0
        if step <= OPENING_STEPS and collectives <= FEW_COLLECTIVES * steps:
            self.stride = self.least_stride
        elif self._prices:
            stride = stride_for(_median(self._prices) * units, _median(self._step_times))
            self.stride = max(stride, self.least_stride)
        if (change := self._change_of_pace()) and self._may_burst(step):
            self._bursts.append(step)
            self._burst_until = step + BURST_STEPS - 1
            # The new pace is now the usual one, and is taken to be as uneven as the old.
            scaled = [time * change for time in list(self._step_times)[:-2]]
            self._step_times = deque(scaled, self._step_times.maxlen)

    def _change_of_pace(self) -> float | None:
        """The new step time over the old. Two reviews must agree, so a checkpoint is no change.

        This uses nothing but step times, which all ranks share, so that they decide alike.
        """
        if len(self._step_times) <= 3:
            return None
        *earlier, before_last, last = self._step_times
        usual = _median(earlier)
        noise = _median(abs(time - usual) for time in earlier)
        margin = max(LEAST_CHANGE * usual, _CHANGE_OVER_NOISE * noise)
        changed = min(before_last, last) > usual + margin or max(before_last, last) < usual - margin
        return last / usual if changed and usual else None

    def _may_burst(self, step: int) -> bool:
        period = BURST_PERIOD * self.stride
        earlier = sum(began // period == step // period for began in self._bursts)
        return self.stride > 1 and earlier < BURSTS


def _median(values: Iterable[float]) -> float:
    """The lower of the middle two. Importing `statistics` would slow the job's start."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]
