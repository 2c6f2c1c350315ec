"""Chooses the steps that are timed.

Ranks can be compared only on steps that they all time, and they must agree without talking:

- One step is timed in each block of `stride` steps. Its place in the block looks random, so that a
  periodic fault cannot keep falling between timed steps. Each rank takes its stride from what
  timing has cost it. Ranks whose strides differ share every timed step of the longer one.
- When steps become slower, faster or uneven, which all ranks see at once, a burst of steps in a
  row is timed. A job with a long stride thus learns the reason within seconds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable

# Of the step time. The probe's own measure misses what it does to the job's caches, about a third
# of the cost, so this comes to 0.1%. Bursts add at most three quarters of it.
BUDGET = 0.0007
_SHORT_STEP = 100_000_000  # The hooks of every step cost it more, so it gets half the budget.
MAX_STRIDE = 4096
REVIEW_EVERY = 4  # Steps.

BURST_STEPS = 12  # Enough for a verdict. Every job also starts with one.
# At most so many in each period. A fault and its end take two, and so does a passing disturbance,
# which must not leave the job unwatched for the rest of the period.
BURSTS = 6
BURST_PERIOD = 96  # Strides.
LEAST_CHANGE = 0.07
_CHANGE_OVER_NOISE = 4
# Single steps give earlier signs than the means of reviews do, and more false ones. So they may
# start only so many of a period's bursts.
_EARLY_BURSTS = 4
_SLOW_IN_A_ROW = 3
_SLOW_FOR = 500_000_000  # Two slow steps are enough if they take so long, since noise is shorter.
_LONG_STEP = 1.2  # Times the median.
_UNEVEN_SHARE = 0.08  # Of the time, spent in long steps beyond the median.
_KEPT_STEPS = 48

# A job with few collectives starts with every step timed, so that a short run is seen whole.
FEW_COLLECTIVES = 8
OPENING_STEPS = 64

# A timed step costs about as much as this many collectives besides its own. The figure only
# carries a measured price over to a step with another number of them.
_FIXED_PART = 8


def stride_for(price: float, step_nanoseconds: float) -> int:
    allowance = BUDGET * step_nanoseconds / (2 if step_nanoseconds < _SHORT_STEP else 1)
    stride = 1
    while stride < MAX_STRIDE and price > allowance * stride:
        stride *= 2
    return stride


def is_chosen(step: int, stride: int) -> bool:
    """True for one step in each block of `stride`, which is a power of two.

    Picture a knockout tournament: steps meet in pairs, and a hash of the pair picks the winner.
    The winners then meet in pairs, and so on, with one round for each doubling of the stride.
    """
    return step == _winner(step // stride, stride)


def _winner(block: int, stride: int) -> int:
    """Follows the winners from the final back to the first round."""
    for level in range(stride.bit_length() - 1, 0, -1):
        mixed = (block * 64 + level) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
        coin = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 63
        block = 2 * block + (coin & 1)
    return block


def _next_chosen(step: int, stride: int) -> int:
    """The first chosen step from `step` on."""
    winner = _winner(step // stride, stride)
    return winner if winner >= step else _winner(step // stride + 1, stride)


class Sampling:
    def __init__(self, least_stride: int = 1) -> None:
        self.stride, self.least_stride = 1, least_stride
        self._reviewed: tuple[int, int, int, int] | None = None
        self._timed_steps = 0  # Since the last review that had a price.
        self._issued = 0  # The collectives between the last two reviews.
        self._unpriced = 0
        self._prices: deque[float] = deque(maxlen=3)  # For each collective.
        self._step_times: deque[float] = deque(maxlen=12)  # The mean of each review's steps.
        self._lengths: deque[int] = deque(maxlen=_KEPT_STEPS)  # Of single steps.
        self._slow_above = float("inf")
        self._slow_steps = self._last_end = self._quiet_until = 0
        self._plan = (0, 0)  # A stride, and the next step that it chooses.
        self._burst_until = BURST_STEPS
        self._bursts: deque[int] = deque(maxlen=BURSTS)  # The steps at which they began.

    def times(self, step: int, collectives_so_far: int, now: int, spent_so_far: int) -> bool:
        """Call at the start of every step, with the nanoseconds that timing has cost."""
        length, self._last_end = now - self._last_end, now
        if step < self._quiet_until and length <= self._slow_above:  # Most steps end here.
            self._lengths.append(length)
            return False
        if self._reviewed is None:  # The first step holds the set-up, and says little.
            self._reviewed = (step - 1, collectives_so_far, now, spent_so_far)
        else:
            self._note_length(step, length)
            if step % REVIEW_EVERY == 1:
                steps, collectives, then, spent = self._reviewed
                self._reviewed = (step - 1, collectives_so_far, now, spent_so_far)
                # The count falls when a group that had no room on the page is destroyed.
                if collectives_so_far >= collectives:
                    self._issued = collectives_so_far - collectives
                self._review(step, step - 1 - steps, self._issued, now - then, spent_so_far - spent)
        if self._plan[0] != self.stride or step > self._plan[1]:
            self._plan = (self.stride, _next_chosen(step, self.stride))
        timed = step <= self._burst_until or step == self._plan[1]
        self._timed_steps += timed
        is_calm = step > self._burst_until and not self._slow_steps
        next_review = step + REVIEW_EVERY - (step - 1) % REVIEW_EVERY
        self._quiet_until = min(next_review, self._plan[1]) if is_calm else 0
        return timed

    def _follows_a_burst(self, step: int) -> bool:
        """A burst lengthens its own steps, which must not pass for a change."""
        return bool(self._bursts) and step <= self._burst_until + 1

    def _note_length(self, step: int, length: int) -> None:
        if self._follows_a_burst(step):
            return
        self._lengths.append(length)
        if length <= self._slow_above:
            self._slow_steps = 0
            return
        self._slow_steps += 1
        needed = 2 if 2 * self._slow_above >= _SLOW_FOR else _SLOW_IN_A_ROW
        if needed <= self._slow_steps < BURST_STEPS and self._may_burst(step, _EARLY_BURSTS):
            slow = _median(list(self._lengths)[-needed:])
            self._burst(step, slow / max(_median(self._step_times), 1))

    def _burst(self, step: int, change: float) -> None:
        self._bursts.append(step)
        self._burst_until = step + BURST_STEPS - 1
        # The new pace is now the usual one, and is taken to be as uneven as the old.
        scaled = [time * change for time in list(self._step_times)[:-2]]
        self._step_times = deque(scaled, self._step_times.maxlen)
        self._lengths.clear()
        self._slow_above, self._slow_steps = float("inf"), 0

    def _review(self, step: int, steps: int, collectives: int, elapsed: int, spent: int) -> None:
        units = collectives / steps + _FIXED_PART
        if not self._follows_a_burst(step) or not self._step_times:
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
        if (change := self._change_of_pace()) and self._may_burst(step, BURSTS):
            self._burst(step, change)
        elif self._is_time_to_look_at_lengths(step):
            # The limit is kept up while every step is timed too, since the stride may soon rise.
            usual, margin = _usual(self._lengths)
            self._slow_above = usual + margin
            if self._may_burst(step, _EARLY_BURSTS) and self._is_uneven(usual):
                self._burst(step, 1)

    def _is_time_to_look_at_lengths(self, step: int) -> bool:
        """Sorting them is the dearest part of a review, and they change slowly once many."""
        count = len(self._lengths)
        return count >= 2 * REVIEW_EVERY and (count < _KEPT_STEPS or step % (_KEPT_STEPS // 2) == 1)

    def _is_uneven(self, usual: float) -> bool:
        """Only timing can say who is late on the long steps. One or two are no pattern yet."""
        extra = [length - usual for length in self._lengths if length > _LONG_STEP * usual]
        return len(extra) >= _SLOW_IN_A_ROW and sum(extra) > _UNEVEN_SHARE * sum(self._lengths)

    def _change_of_pace(self) -> float | None:
        """The new step time over the old. Two reviews must agree, so a checkpoint is no change.

        This uses nothing but step times, which all ranks share, so that they decide alike.
        """
        if len(self._step_times) <= 3:
            return None
        *earlier, before_last, last = self._step_times
        if min(earlier) * (1 + LEAST_CHANGE) > last > max(earlier) * (1 - LEAST_CHANGE):
            return None
        usual, margin = _usual(earlier)
        changed = min(before_last, last) > usual + margin or max(before_last, last) < usual - margin
        return last / usual if changed and usual else None

    def _may_burst(self, step: int, limit: int) -> bool:
        period = BURST_PERIOD * self.stride
        earlier = sum(began // period == step // period for began in self._bursts)
        return self.stride > 1 and earlier < min(limit, BURSTS)


def _usual(times: Collection[float]) -> tuple[float, float]:
    """The usual time, and by how much another must differ from it to be a change."""
    usual = _median(times)
    noise = _median(abs(time - usual) for time in times)
    return usual, max(LEAST_CHANGE * usual, _CHANGE_OVER_NOISE * noise)


def _median(values: Iterable[float]) -> float:
    """The lower of the middle two. Importing `statistics` would slow the job's start."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]
