"""Durations, spelled as in Prometheus."""

import re

_UNITS = {"y": 31536000, "w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION = re.compile("".join(f"(?:([0-9]{{1,9}}){unit})?" for unit in _UNITS))


def parse_duration(text: str) -> float:
    """The seconds in `500ms`, `1s` or `1m30s`."""
    match = _DURATION.fullmatch(text)
    if not text or not match:
        raise ValueError(f"{text!r} is not a duration such as 500ms, 1s or 1m30s")
    counts = zip(match.groups(), _UNITS.values(), strict=True)
    return float(sum(int(count) * seconds for count, seconds in counts if count))
