"""Keeps a rank's latest stack samples, and adds them up when a verdict needs them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.state import MAX_PLACES, Frame, Place, Profile, Samples, Tally
from gpuvitals.probe.formats.profile import Activity, is_library

_KEPT_BATCHES = 60  # Two minutes of the training thread's.
_RECENT_SECONDS = 20.0
_RECENT_STEPS = 10  # Where steps are long, a fault on one in five is then still in the window.
_SAME_PACE = 1.03


class Site(NamedTuple):
    activity: Activity
    frames: tuple[Frame, ...]  # The innermost is first.


class Batch(NamedTuple):
    """About two seconds of one thread's samples."""

    at: float  # Monotonic.
    of_worker: bool
    steps: int
    samples: int
    sites: tuple[Site, ...]
    counts: tuple[int, ...]  # For each site.


Windows = tuple[Sequence[Batch], Sequence[Batch], Sequence[Batch]]  # As the fields of `Samples`.
RECENT, LONG, EARLIER = range(3)
Key = tuple[str, str, int | None]  # A file, a function, and a line unless it is the whole function.


class ProfileTracker:
    def __init__(self, warm_up_steps: float) -> None:
        self._warm_up_steps = warm_up_steps
        self._thread: deque[Batch] = deque(maxlen=_KEPT_BATCHES)
        self._workers: deque[Batch] = deque(maxlen=2 * _KEPT_BATCHES)
        self._recent: Sequence[Batch] = ()
        self._earlier: Sequence[Batch] = ()
        self._quickest_step = float("inf")
        self._steps = self._since_verdict = 0
        self._was_asked = False
        self._profile: Profile | None = None

    def add(self, batches: Iterable[Batch]) -> None:
        """Call at each sample, and then `profile` if the verdict needs it."""
        was_asked, self._was_asked = self._was_asked, False
        for batch in batches:
            self._profile = None
            if batch.of_worker:
                self._workers.append(batch)
                continue
            if self._steps >= self._warm_up_steps:  # So none of it is from the job's start-up.
                self._thread.append(batch)
                self._move_windows(batch)
            self._steps = batch.steps
            self._since_verdict = self._since_verdict + batch.samples if was_asked else 0

    def profile(self) -> Profile | None:
        self._was_asked = True
        if self._profile is None and self._recent:
            thread = (self._recent, self._thread, self._earlier)
            since = self._recent[0].at
            workers = ([batch for batch in self._workers if batch.at >= since], self._workers, ())
            doing = _by_activity(self._recent)
            self._profile = Profile(
                thread=_tally(thread, *Activity),
                loader=_tally(thread, Activity.LOADING),
                workers=_tally(workers, Activity.LOADING),
                waiting_for_gpu=doing[Activity.WAITING_FOR_GPU],
                waiting_for_workers=doing[Activity.WAITING_FOR_WORKERS],
                since_verdict=self._since_verdict,
            )
        return self._profile

    def _move_windows(self, last: Batch) -> None:
        """The earlier window stays where the rank's steps were last at their quickest."""
        recent = []
        for first in reversed(self._thread):
            recent.append(first)
            seconds, steps = last.at - first.at, last.steps - first.steps
            if seconds >= _RECENT_SECONDS and steps >= _RECENT_STEPS:
                break
        self._recent = recent[::-1]
        if steps >= _RECENT_STEPS:
            # The window's ends cut through steps, so its count may be one too low or too high.
            if seconds / steps <= _SAME_PACE * self._quickest_step:
                self._earlier = self._recent
            self._quickest_step = min(self._quickest_step, seconds / (steps - 1))


class _Entry:
    """The samples that were in one function or at one line, or in what that calls."""

    def __init__(self) -> None:
        self.samples = [0, 0, 0]
        self.depths = 0
        self.activities: Counter[Activity] = Counter()
        self.frames: Counter[tuple[Frame, Frame | None]] = Counter()

    def add(self, site: Site, depth: int, window: int, count: int) -> None:
        self.samples[window] += count
        if window == RECENT:
            self.depths += depth * count
            self.activities[site.activity] += count
            frame, *outer = site.frames[depth:]
            own = (caller for caller in outer if not is_library(caller.file))
            self.frames[frame, next(own, None)] += count

    def place(self, key: Key) -> Place:
        file, function, line = key
        commonest = self.frames.most_common(1)
        frame, caller = commonest[0][0] if commonest else (Frame(file, line or 0, function), None)
        depth = round(self.depths / max(self.samples[RECENT], 1), 2)
        doing = self.activities
        others = doing[Activity.WAITING_FOR_PEERS] + doing[Activity.WAITING_FOR_WORKERS]
        waits = (doing[Activity.WAITING_FOR_GPU], others)
        return Place(frame, line is None, caller, depth, Samples(*self.samples), *waits)


def _tally(windows: Windows, *activities: Activity) -> Tally:
    entries: defaultdict[Key, _Entry] = defaultdict(_Entry)
    for window, batches in enumerate(windows):
        for site, count in _by_site(batches).items():
            if site.activity in activities:
                # A function that calls itself counts once, at its innermost frame.
                depths = {
                    (frame.file, frame.function, line): depth
                    for depth, frame in reversed(list(enumerate(site.frames)))
                    for line in (frame.line, None)
                }
                for key, depth in depths.items():
                    entries[key].add(site, depth, window, count)
    totals = Samples(*(sum(batch.samples for batch in batches) for batches in windows))

    def largest_share(key: Key) -> float:
        return max(n / max(total, 1) for n, total in zip(entries[key].samples, totals, strict=True))

    kept = sorted(entries, key=largest_share, reverse=True)[:MAX_PLACES]
    return Tally(totals, tuple(entries[key].place(key) for key in kept))


def _by_site(batches: Iterable[Batch]) -> Counter[Site]:
    counts: Counter[Site] = Counter()
    for batch in batches:
        for site, count in zip(batch.sites, batch.counts, strict=True):
            counts[site] += count
    return counts


def _by_activity(batches: Iterable[Batch]) -> Counter[Activity]:
    counts: Counter[Activity] = Counter()
    for site, count in _by_site(batches).items():
        counts[site.activity] += count
    return counts
