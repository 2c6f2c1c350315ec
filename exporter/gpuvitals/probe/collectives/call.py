"""One intercepted collective, from its issue to its end."""

from __future__ import annotations

from time import monotonic_ns
from typing import Any

from ..formats.layout import Group as Field
from ..formats.layout import Header, Phase
from ..page import Histogram, PageWriter
from .clocks import HOST, Mark
from .groups import Group
from .operators import Operator

_ENQUEUED, _LAST_OP = int(Field.ENQUEUED), int(Field.LAST_OP)
_LAST_BYTES, _LAST_NUMBER = int(Field.LAST_BYTES), int(Field.LAST_NUMBER)
_PHASE, _PROGRESS_AT = int(Header.PHASE), int(Header.PROGRESS_AT)
_COLLECTIVE = int(Phase.COLLECTIVE)

_EVENT_JITTER = 10_000  # Two events with nothing between them are up to this far apart.
_AT_ONCE = 200_000  # A wait that starts this soon after the call has left nothing time to hide it.


class Call:
    """Counted, but not timed. Subclasses time it."""

    number = 0
    timed = False
    # On the step's clock: when it was issued, and a moment by which it had ended.
    issue_mark: Mark | None = None
    ended_by: Mark | None = None
    _native_before = 0

    def __init__(
        self, page: PageWriter, operator: Operator, group: Group, series: Histogram, size: int
    ) -> None:
        self.page, self.operator, self.group = page, operator, group
        self.series, self.size = series, size
        # Ranks do not all make the same sends and receives, so no group's time includes them.
        self.step_slot = group.slot if operator.numbered else None
        series.count_call(size)
        group.intercepted += 1
        row = group.row
        if operator.numbered:
            # Before the call, which may never return: NCCL's first one waits for all ranks.
            row[_LAST_OP], row[_LAST_BYTES] = operator.op_index, size
            row[_LAST_NUMBER] = row[_ENQUEUED] + 1
        else:
            row[Field.TRANSFERS] += 1
            group.unnumbered_in_progress += 1
            self._native_before = group.native_number() if group.counts_itself else 0

    def refused(self) -> None:
        self.count(issued=False)

    def count(self, issued: bool = True) -> None:
        group = self.group
        if not self.operator.numbered:
            if group.counts_itself:
                group.offset -= group.native_number() - self._native_before
            group.unnumbered_in_progress -= 1
            return
        if issued and not group.counts_itself:
            group.row[_ENQUEUED] += 1
        number = group.refresh()
        if issued:
            self.number = group.row[_LAST_NUMBER] = number
            group.recent.append((number, self.operator.op_index, self.size))

    def wait_began(self) -> None:
        """The job starts to wait for this call."""

    def wait_ended(self, start: Mark, end: Mark | None, succeeded: bool) -> None:
        self.ended_by = self.ended_by or end


class HostCall(Call):
    """Timed by the host's clock, which is right where the host does the work, as with gloo."""

    timed = True
    _phase_before: int | None = None
    _unwatched_since = _awaited_since = 0
    ends_with_wait = True

    def __init__(self, *details: Any, on_cpu: bool) -> None:
        super().__init__(*details)
        self.on_cpu = on_cpu
        self._start = monotonic_ns()
        if self.operator.name == "c10d::monitored_barrier_":  # Only it blocks as it is issued.
            self._block(self._start)

    def refused(self) -> None:
        self._unblock(monotonic_ns())
        super().refused()

    def runs_unwatched(self) -> None:
        """Nothing will tell when it ends, unless the job goes straight on to wait for it.

        torch 2.6 does not say which calls are synchronous, so there each of them comes this way.
        """
        self.ends_with_wait, self._unwatched_since = False, monotonic_ns()

    def wait_began(self) -> None:
        now = self._awaited_since = monotonic_ns()
        self._block(now)
        if not self.operator.numbered:  # A receive may be posted long before it is needed.
            self._start = now

    def wait_ended(self, start: Mark, end: Mark | None, succeeded: bool) -> None:
        if self.ends_with_wait or self._was_awaited_at_once():
            self.end(succeeded)
        self._unblock(monotonic_ns())
        super().wait_ended(start, end, succeeded)

    def end(self, succeeded: bool) -> None:
        now = monotonic_ns()
        self.ends_with_wait, self._unwatched_since = False, 0
        if not succeeded:
            self.group.fail(self.number)
            return
        self.series.record_transfer(now - self._start, self.size)
        if self.number:
            self.group.completed(self.number)
        if self.issue_mark is not None and self.issue_mark.stream == HOST:
            self.ended_by = Mark(now)
        self.page.words[_PROGRESS_AT] = now

    def _was_awaited_at_once(self) -> bool:
        if not self._unwatched_since:
            return False
        unseen = self._awaited_since - self._unwatched_since
        return 0 <= unseen < max(_AT_ONCE, (monotonic_ns() - self._awaited_since) // 10)

    def _block(self, now: int) -> None:
        page = self.page
        if page.words[_PHASE] != _COLLECTIVE:
            self._phase_before = page.words[_PHASE] or Phase.COMPUTE
            page.set_phase(_COLLECTIVE, now)

    def _unblock(self, now: int) -> None:
        page = self.page
        if self._phase_before is not None and page.words[_PHASE] == _COLLECTIVE:
            page.set_phase(self._phase_before, now)
        self._phase_before = None


class DeviceCall(Call):
    """Timed on the GPU, from the moment its input is ready until the job's wait for it ends."""

    timed = True
    bytes_timed: int | None = None  # Where it stands for other calls that were launched with it.
    awaited_from: Mark | None = None  # Set while its time waits to be recorded.

    def wait_ended(self, start: Mark, end: Mark | None, succeeded: bool) -> None:
        if self.ended_by is None and end is not None:
            self.ended_by = end
            self.awaited_from = start if succeeded and self.bytes_timed != 0 else None

    def record(self) -> None:
        """Call once `ended_by` has its time."""
        issue, start, end = self.issue_mark, self.awaited_from, self.ended_by
        self.awaited_from = None
        if issue and start and end and (start.at - issue.at < _AT_ONCE or _stood_still(start, end)):
            self.record_until(end.at)

    def start_time(self, issue: Mark) -> int:
        """A group's collectives run one after another, so this one may have had to queue."""
        return max(issue.at, self.group.last_end) if self.operator.numbered else issue.at

    def record_until(self, end: int) -> None:
        if self.issue_mark is None:
            return
        start = self.start_time(self.issue_mark)
        if end < start:  # It ran on another stream than the one before it.
            start = self.issue_mark.at
        self.series.record_transfer(max(end - start, 0), self.bytes_timed or self.size)
        if self.operator.numbered:
            self.group.last_end = end


def _stood_still(before: Mark, after: Mark) -> bool:
    """Whether the stream really waited, so that `after` is the collective's end.

    If it did not, the collective had ended at some unknown time before. On an idle GPU the two
    marks are as far apart as the host made them, which is no sign of waiting either.
    """
    gap, host_gap = after.at - before.at, after.made_at - before.made_at
    return gap > _EVENT_JITTER and abs(gap - host_gap) > _EVENT_JITTER + host_gap // 2
