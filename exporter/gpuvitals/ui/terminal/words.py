"""Values as people read them. One that was not measured is a dash, never a zero."""

from __future__ import annotations

from typing import Any

from gpuvitals.workloads.model import Owner

Json = dict[str, Any]

ABSENT = "-"


def amount(value: float | None, unit: str = "") -> str:
    return ABSENT if value is None else f"{value:.0f}{unit}"


def percent(ratio: float | None) -> str:
    return amount(None if ratio is None else ratio * 100, "%")


def gib(size: int | None) -> str:
    return ABSENT if size is None else f"{size / 2**30:.1f}"


def mib(size: int | None) -> str:
    return amount(None if size is None else size / 2**20, "MiB")


def duration(*milliseconds: float | None) -> str:
    """One duration, or several in one unit: 0.4/48ms."""
    known = [value for value in milliseconds if value is not None]
    if len(known) < len(milliseconds):
        return ABSENT
    scale, unit = (1000, "us") if 0 < max(known) < 0.9995 else (1.0, "ms")
    if min(known) >= 999.5:
        scale, unit = 0.001, "s"
    scaled = [value * scale for value in known]
    return "/".join(f"{value:.{int(0 < value < 9.95)}f}" for value in scaled) + unit


def age(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", ":")) else ".")


def owner(fields: Json) -> str:
    names = ("namespace", "pod", "container", "slurm_job_id", "user")
    return str(Owner(**{name: fields.get(name, "") for name in names}))
