"""Moments and long durations, as lists and reports spell them."""

from __future__ import annotations

import time

from gpuvitals.ui.formatters import ABSENT, duration

_LAST_SECOND = 253_402_000_000  # This is in the year 9999. A page can claim any start.


def moment(unix_ms: float | None, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    """In the reader's time zone."""
    if unix_ms is None or not 0 <= unix_ms / 1e3 <= _LAST_SECOND:
        return ABSENT
    return time.strftime(form, time.localtime(unix_ms / 1e3))


def span(seconds: float | None) -> str:
    """Such as 42 s, 12 min or 3 h 05 min."""
    if seconds is None or seconds < 5400:
        return duration(seconds and max(seconds, 0))
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"
