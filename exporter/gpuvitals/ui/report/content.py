"""What a report says, as plain text in facts and tables. The terminal and the page lay it out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.wording import rank_list
from gpuvitals.reports.timeline import END_STATES, FAULT_STATES
from gpuvitals.ui.figures import measured, step_facts
from gpuvitals.ui.formatters import ABSENT, Json, count, gib, known, latency, owner, percent
from gpuvitals.ui.times import moment, span

LATENCY_LABELS = {
    "step": "step",
    "dataloader_wait": "loader wait",
    "all_reduce": "all-reduce",
    "collective": "any collective",
    "cuda_launch": "kernel launch",
}


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: list[tuple[str, ...]]


def last_fault(report: Json) -> Json | None:
    """The period of the fault that the job had just before a verdict which names nobody."""
    if report["verdict"]["ranks"] or report["verdict"]["state"] not in (*END_STATES, "unknown"):
        return None
    for period in reversed(report.get("timeline", [])[:-1]):
        state = period["verdict"]["state"]
        if state == "healthy" or period["attempt"] != report["timeline"][-1]["attempt"]:
            return None
        if state in FAULT_STATES and state not in END_STATES:
            return dict(period)
    return None


def last_fault_line(period: Json) -> str:
    verdict = period["verdict"]
    return f"before that, {verdict['state']} for {span(seconds_of(period))}: {verdict['summary']}"


def seconds_of(period: Json) -> float:
    return float(period["until_unix_ms"] - period["from_unix_ms"]) / 1e3


def wall_seconds(report: Json) -> float:
    end = report["ended_at_unix_ms"] or report["updated_at_unix_ms"]
    return float(max(end - report["started_at_unix_ms"], 0)) / 1e3


def steps(report: Json) -> int | None:
    return max((rank["steps"] for rank in report["ranks"] if "steps" in rank), default=None)


def energy_joules(report: Json) -> float | None:
    joules = [gpu["energy_joules"] for gpu in report["gpus"] if gpu["energy_joules"] is not None]
    return sum(joules) if joules else None


def peak_tensor_bytes(ranks: Sequence[Json]) -> int | None:
    peaks = (memory["peak_bytes"] for rank in ranks for memory in rank.get("memory", ()))
    return max(filter(None, peaks), default=None)


def energy(joules: float | None) -> str:
    if joules is None:
        return ABSENT
    return f"{joules / 3600:.3g} Wh" if joules < 999.5 * 3600 else f"{joules / 3.6e6:,.1f} kWh"


def memory(size: float | None) -> str:
    return ABSENT if size is None else f"{gib(round(size), 2)} GiB"


def ending(report: Json) -> str:
    updated, took = moment(report["updated_at_unix_ms"]), span(wall_seconds(report))
    if report["running"]:
        return f"still running at {updated}, after {took}"
    if report["ended_at_unix_ms"] is None:
        return f"last seen at {updated}, after {took}; no exporter saw its end"
    return f"ended at {moment(report['ended_at_unix_ms'])}, after {took}"


def facts(report: Json) -> list[tuple[str, str]]:
    """One that was not measured is left out."""
    return measured(_facts(report))


def _facts(report: Json) -> Iterator[tuple[str, str]]:
    workload = report["workload"] or {}
    yield "Name", workload.get("name", "")
    yield "Scheduler", " ".join(filter(None, (workload.get("kind"), workload.get("id"))))
    yield "Owner", owner(report["owner"])
    yield "Account", workload.get("account", "")
    yield "Started", moment(report["started_at_unix_ms"])
    yield "Status", ending(report)
    yield "Ranks", str(report["world_size"])
    if (made := steps(report)) is not None:
        yield "Steps", f"{made:,}" + f" since restart {report['attempt']}" * (report["attempt"] > 0)
    yield "Goodput", percent(report["goodput_ratio"])
    yield from step_facts(report)
    if peak := peak_tensor_bytes(report["ranks"]):
        yield "Peak memory", f"{memory(peak)} in tensors"
    if (joules := energy_joules(report)) is not None:
        metered = sum(gpu["energy_joules"] is not None for gpu in report["gpus"])
        has_all = sum("probe" in rank for rank in report["ranks"]) >= report["world_size"]
        rest = "" if has_all else "; other nodes have their own reports"
        yield "Energy", f"{energy(joules)} on {count(metered, 'GPU')}{rest}"
    if events := sum(rank.get("out_of_memory_events", 0) for rank in report["ranks"]):
        yield "Out of memory", count(events, "time")


def tables(report: Json, with_losses: bool = True) -> list[Table]:
    """Those with no rows are left out."""
    every = (*[_losses] * with_losses, _activities, _quantiles, _gpu_faults, _gpus)
    return [table for make in every if (table := make(report)).rows]


def _losses(report: Json) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            loss["cause"],
            span(loss["seconds"]),
            percent(loss["ratio"]),
            rank_list(loss["ranks"]) if loss["ranks"] else "no one rank",
        )
        for loss in report["losses"]
        if loss["ratio"] is None or loss["ratio"] >= 0.005
    ]
    return Table("Losses", ("Cause", "Lost", "Of training", "Caused by"), rows)


def _activities(report: Json) -> Table:
    times = {name: spent for name, spent in (report["time_seconds"] or {}).items() if spent}
    whole = sum(times.values())
    rows: list[tuple[str, ...]] = [
        (name, span(spent), percent(spent / whole)) for name, spent in times.items()
    ]
    return Table("Time by activity", ("Activity", "Time", "Share"), rows)


def _quantiles(report: Json) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            label,
            *(latency(report[name].get(f"p{n}_ms"), precise=True) for n in (50, 90, 99)),
            f"{report[name].get('samples', 0):,}",
        )
        for name, label in LATENCY_LABELS.items()
        if report[name] and not (name == "collective" and report[name] == report["all_reduce"])
    ]
    is_one_node = all(rank.get("host") == report["host"] for rank in report["ranks"])
    has_all = is_one_node and len(report["ranks"]) >= report["world_size"]
    title = "Quantiles" if has_all else f"Quantiles of the ranks on {report['host']}"
    return Table(title, ("Measure", "p50", "p90", "p99", "Samples"), rows)


def _gpu_faults(report: Json) -> Table:
    rows: list[tuple[str, ...]] = [
        (moment(f["at_unix_ms"]), gpu["host"], str(gpu["index"]), f["code"], f["detail"])
        for gpu in report["gpus"]
        for f in gpu["faults"]
    ]
    return Table("GPU faults meanwhile", ("At", "Node", "GPU", "Fault", "Meaning"), sorted(rows))


def _gpus(report: Json) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            *(gpu["host"], str(gpu["index"]), gpu["name"]),
            *(memory(gpu["peak_memory_bytes"]), energy(gpu["energy_joules"]), gpu["uuid"]),
        )
        for gpu in report["gpus"]
    ]
    return Table("GPUs", ("Node", "GPU", "Model", "Peak memory", "Energy", "UUID"), rows)


def rank_table(report: Json, limit: int | None = None) -> Table:
    """A culprit's row begins with a star, and is the last to be left out."""
    culprits = set((last_fault(report) or report)["verdict"]["ranks"])
    shown = sorted(report["ranks"], key=lambda rank: rank["rank"] not in culprits)[:limit]
    rows: list[tuple[str, ...]] = [
        (
            "*" * (rank["rank"] in culprits),
            *(known(rank.get(key)) for key in ("rank", "host", "gpu", "process_state", "steps")),
            *(_mean(rank, name) for name in ("step", "dataloader_wait")),
            memory(peak_tensor_bytes([rank])),
        )
        for rank in sorted(shown, key=lambda rank: rank["rank"])
    ]
    part = f": {len(rows)} of {report['world_size']}" * (len(rows) < report["world_size"])
    headings = ("", "Rank", "Node", "GPU", "State", "Steps", "Step", "Loader", "Peak memory")
    return Table(f"Ranks{part}", headings, rows)


def _mean(rank: Json, name: str) -> str:
    return latency((rank.get(name) or {}).get("mean_ms"), precise=True)


def timeline_table(report: Json) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            moment(period["from_unix_ms"], "%m-%d %H:%M:%S"),
            "" if period["verdict"]["state"] in END_STATES else span(seconds_of(period)),
            period["verdict"]["state"],
            f"after restart {period['attempt']}: " * (period["attempt"] > 0)
            + period["verdict"]["summary"],
        )
        for period in report["timeline"]
    ]
    omitted = report["timeline_omitted"]
    title = f"Timeline, without {count(omitted, 'period')} of its middle" if omitted else "Timeline"
    return Table(title, ("From", "For", "State", "Verdict"), rows)
