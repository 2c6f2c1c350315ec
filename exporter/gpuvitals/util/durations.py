"""Durations, such as `500ms` or `1m30s`."""

import re

_SECONDS = {"y": 31536000, "w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3}
# Flags are spelled as in Prometheus: whole numbers, with the largest unit first.
PROMETHEUS = re.compile("".join(f"(?:[0-9]{{1,9}}{unit})?" for unit in _SECONDS))
# The web configuration is spelled as in Go: fractions, any order, and units from ns to h.
GO = re.compile(r"0|(?:[0-9]{1,18}(?:\.[0-9]{1,18})?(?:[nuµm]?s|m|h))+")
_SECONDS |= {"us": 1e-6, "µs": 1e-6, "ns": 1e-9}


def parse_duration(text: str, syntax: re.Pattern[str] = PROMETHEUS) -> float:
    """Returns seconds, or raises ValueError."""
    if not text or not syntax.fullmatch(text):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 1s or 1m30s")
    parts = re.findall(r"([0-9.]+)([^0-9.]+)", text)
    return sum((float(count) * _SECONDS[unit] for count, unit in parts), 0.0)
