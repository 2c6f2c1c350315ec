"""A job's name and the figures on how it uses its time, each as a label and a line of text.

An exporter of the first release sends none of the newer keys, so those are all optional.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from gpuvitals.ui.formatters import ABSENT, Json, owner, percent
from gpuvitals.ui.losses import named_losses, total
from gpuvitals.ui.times import span

PART_LABELS = {"compute": "compute", "collective": "collectives", "dataloader": "loader wait"}
_ACTIVITY_LABELS = {
    "startup": "starting up",
    "compile": "compiling",
    "evaluation": "evaluating",
    "checkpoint": "saving checkpoints",
}

Fact = tuple[str, str]


def measured(facts: Iterable[Fact]) -> list[Fact]:
    return [(name, text) for name, text in facts if text and text != ABSENT]


def identity(job: Json) -> list[Fact]:
    """What the job is called and whose it is, as far as that is known."""
    name = (job.get("workload") or {}).get("name", "")
    owners = (each.get("owner") or {} for each in (job, *job["ranks"][:1]))
    who = next(filter(None, (o.get("namespace") or o.get("user") or owner(o) for o in owners)), "")
    return measured([("Name", name * (name != job["job_id"])), ("Owner", who)])


def time_facts(job: Json) -> list[Fact]:
    return measured([("Goodput", _goodput(job)), *_small_losses(job), *step_facts(job)])


def step_facts(job: Json) -> Iterator[Fact]:
    shares = dict(job["breakdown"] or {})
    if job["world_size"] == 1 and not shares.get("collective"):
        shares["collective"] = None  # It has no peer to wait for.
    yield "Step time", _shares(shares, PART_LABELS)
    parts = job.get("step_parts") or {}
    yield "Step parts", _shares(parts, {part: part for part in parts})
    if job["running"] and job["verdict"]["state"] in ("hung", "suspended"):
        return  # The rates are from before it stopped.
    rates = [(job.get(f"{unit}_per_second"), unit) for unit in ("samples", "tokens")]
    counts = " and ".join(f"{rate(number)} {unit}" for number, unit in rates if number)
    yield "Throughput", counts and f"{counts} a second"
    if (active := job.get("tensor_active_ratio")) is not None:
        yield "Tensor cores", f"active for {percent(active)} of the time"


def rate(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.{int(value < 100)}f}"


def _shares(shares: Json, names: Mapping[str, str]) -> str:
    parts = ((shares.get(key), name) for key, name in names.items())
    return ", ".join(f"{percent(share)} {name}" for share, name in parts if share is not None)


def _goodput(job: Json) -> str:
    times = job.get("time_seconds") or {}
    whole = sum(times.values())
    if job.get("goodput_ratio") is None or whole <= 0:
        return ""
    others = ", ".join(
        f"{percent(seconds / whole)} {_ACTIVITY_LABELS.get(activity, activity)} ({span(seconds)})"
        for activity, seconds in sorted(times.items(), key=lambda pair: -pair[1])
        if activity != "training" and seconds / whole >= 0.005
    )
    training = f"{percent(job['goodput_ratio'])} in steps" + ", slow or not" * bool(
        named_losses(job)
    )
    return "; ".join(filter(None, (training, others)))


def _small_losses(job: Json) -> Iterator[Fact]:
    if job.get("losses") and not named_losses(job):
        yield "Lost", total(job)
