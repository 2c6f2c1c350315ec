"""Values as `top`, `why` and `run` print them. One that was not measured is a dash, not a zero."""

from __future__ import annotations

from typing import Any

from gpuvitals.jobs.verdicts import wording
from gpuvitals.workloads.model import Owner

Json = dict[str, Any]

ABSENT = "-"
# The states of a verdict, most urgent first, each with the level that gives its colour.
LEVELS = {
    "hung": "critical",
    "failed": "critical",
    "straggler": "warning",
    "slow": "warning",
    "unknown": "unknown",
    "suspended": "unknown",
    "healthy": "ok",
    "starting": "unknown",
    "cancelled": "unknown",
    "finished": "ok",
}


def verdict_state(job: Json) -> str:
    """A state that only a newer exporter knows is taken as unknown."""
    return str(job["verdict"]["state"]) if job["verdict"]["state"] in LEVELS else "unknown"


def is_down(job: Json) -> bool:
    return LEVELS[verdict_state(job)] == "critical"


def urgency(job: Json) -> int:
    return list(LEVELS).index(verdict_state(job))


def known(value: object) -> str:
    return ABSENT if value is None else str(value)


def amount(value: float | None, unit: str = "") -> str:
    return ABSENT if value is None else f"{value:.0f}{unit}"


def percent(ratio: float | None) -> str:
    return amount(ratio and ratio * 100, "%")


def gib(size: int | None, decimals: int = 1) -> str:
    return ABSENT if size is None else f"{size / 2**30:.{decimals}f}"


def mib(size: int | None) -> str:
    return amount(size and size / 2**20, "MiB")


def duration(seconds: float | None) -> str:
    """Spells a duration as verdicts do, such as 0.4 ms or 12 min."""
    return ABSENT if seconds is None else wording.duration(seconds)


def latency(*milliseconds: float | None, precise: bool = False) -> str:
    """Spells latencies in one unit: 0.4/48ms for a narrow column, or 41.2 ms if `precise`."""
    values = [value for value in milliseconds if value is not None]
    if len(values) < len(milliseconds):
        return ABSENT
    scale, unit = (1000, "us") if 0 < max(values) < 0.9995 else (1.0, "ms")
    if min(values) >= 999.5:
        scale, unit = 0.001, "s"
    values = [value * scale for value in values]
    if precise:
        return "/".join(f"{v:.3g}" if v < 999.5 else f"{v:.0f}" for v in values) + f" {unit}"
    return "/".join(f"{value:.{int(0 < value < 9.95)}f}" for value in values) + unit


def mean_seconds(rank: Json, latency_key: str) -> float | None:
    """Not the median, which hides a loader that stalls on every fourth batch."""
    milliseconds = (rank.get(latency_key) or {}).get("mean_ms")
    return None if milliseconds is None else float(milliseconds) / 1000


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", ":")) else ".")


def frame(fields: Json) -> str:
    return f"{fields['file']}:{fields['line']} in {fields['function']}"


def owner(fields: Json) -> str:
    names = ("namespace", "pod", "container", "slurm_job_id", "user")
    return str(Owner(**{name: fields.get(name, "") for name in names}))
