"""Tells from a glance at its pages whether a healthy job goes on as it did when they were read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from gpuvitals.jobs.model import Job
from gpuvitals.jobs.pages.errors import PageError
from gpuvitals.jobs.pages.metadata import STEP, SeriesKey
from gpuvitals.jobs.pages.reader import RECENT_STEPS
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.jobs.verdicts.state import MAX_COSTS
from gpuvitals.probe.formats.layout import Header

_STEP = SeriesKey(STEP)
_SLOWER = 1.05  # Half of what makes a straggler.
_PAUSE_STEPS, _PAUSE_SECONDS = 1.5, 0.5


def may_rest(job: Job) -> bool:
    """A job on several nodes never does, since they ask each other in every sample."""
    verdict = job.view.verdict
    is_well = verdict.state == "finished" or (verdict.state, verdict.lost_ratio) == ("healthy", 0)
    return is_well and len(job.ranks) == job.world_size


class CalmCheck:
    def __init__(self, job: Job, pages: Sequence[WatchedPage]) -> None:
        """The pages are those of the job's ranks, in the same order."""
        self._first, self._pages = job.ranks[0], pages
        self._last_look: Sequence[int] | None = None
        self._looks = 0

    def holds(self, now: Moment) -> bool:
        self._looks += 1
        try:
            return all(self._goes_on(page, now) for page in self._pages) and self._keeps_pace()
        except PageError:  # Reading the page will say what is wrong with it.
            return False

    @cached_property
    def _usual_step(self) -> float:
        steps = self._first.recent_of(_STEP) if _STEP in self._first.totals else None
        return (steps and steps.sketch.quantile(0.5)) or 0.0

    def _goes_on(self, page: WatchedPage, now: Moment) -> bool:
        header, before = page.header_if_running(now), page.contents.header
        if header is None or not self._usual_step:
            return False
        # What will be unread at the next sample must fit what one reading takes in.
        growth = (self._looks + 1) / self._looks
        pause = max(_PAUSE_STEPS * self._usual_step, _PAUSE_SECONDS)
        return (
            now.age_of(header[Header.PROGRESS_AT]) < pause
            and growth * (header[Header.STEPS] - before[Header.STEPS]) <= MAX_COSTS
            and growth * (header[Header.TIMED_STEPS] - before[Header.TIMED_STEPS]) <= RECENT_STEPS
        )

    def _keeps_pace(self) -> bool:
        """Ranks wait for each other, so the steps of one stand for all."""
        read = self._first.totals[_STEP]
        steps_before, time_before = self._last_look or (read.count, read.nanoseconds)
        steps, time = self._last_look = self._pages[0].count_and_time(_STEP)
        return (time - time_before) / 1e9 <= _SLOWER * self._usual_step * (steps - steps_before)
