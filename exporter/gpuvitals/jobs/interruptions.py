"""What was done to a rank from outside: how long it was stopped, and when it was told to end."""

from __future__ import annotations

import signal

from msgspec.structs import replace

from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Header

_DYING_SECONDS = 0.5
_NAMES = {int(number): number.name for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)}


class InterruptionTracker:
    def __init__(self, page: WatchedPage) -> None:
        self._page = page
        self._stop: tuple[float, float] | None = None  # The latest, from when and until when.
        self._is_stopped = False
        self._earlier_stops = 0.0

    def add_to(self, state: RankState, now: Moment) -> RankState:
        """Called at each sample. Once a rank is resumed, its stop is no part of any wait."""
        self._follow_stops(state, now)
        state = self._with_end_signal(state, now)
        if self._stop is None:
            return state
        began, ended = self._stop
        state = replace(state, stopped_seconds=self._earlier_stops + ended - began)
        if self._is_stopped or state.ended:
            return state
        since = now.monotonic - ended
        return replace(
            state,
            resumed_seconds=since,
            idle_seconds=_without(state.idle_seconds, since, ended - began),
            blocked_seconds=_without(state.blocked_seconds, since, ended - began),
            heartbeat_seconds=min(state.heartbeat_seconds, since),
        )

    def _follow_stops(self, state: RankState, now: Moment) -> None:
        was_stopped, self._is_stopped = self._is_stopped, state.life == "stopped"
        if was_stopped and self._stop:
            self._stop = self._stop[0], now.monotonic
        elif self._is_stopped:
            began = now.monotonic - state.heartbeat_seconds
            if self._stop:
                self._earlier_stops += self._stop[1] - self._stop[0]
                began = max(began, self._stop[1])
            self._stop = began, now.monotonic

    def _with_end_signal(self, state: RankState, now: Moment) -> RankState:
        contents = self._page.contents
        if contents.sigterm_at_unix is not None:
            name, age = "SIGTERM", max(now.unix - contents.sigterm_at_unix, 0.0)
            # Only a container's first process survives a SIGTERM that it has no handler for.
            if state.life == "killed" and state.heartbeat_seconds > age - _DYING_SECONDS:
                ended = min(age, state.ended_seconds or 0.0)
                state = replace(state, error=state.error or name, ended_seconds=ended)
        elif name := _NAMES.get(contents.slots.get(layout.END_SIGNAL, 0), ""):
            noted_at = contents.slots.get(layout.END_SIGNAL_AT, 0)
            # A signal that is noted on the way out came before the end.
            age = now.age_of(min(noted_at, contents.header[Header.EXITED_AT] or noted_at))
        else:
            return state
        return replace(state, end_signal=name, end_signal_seconds=min(age, 1e9))


def _without(wait: float, since_resumed: float, stop: float) -> float:
    return wait if wait <= since_resumed else max(wait - stop, since_resumed)
