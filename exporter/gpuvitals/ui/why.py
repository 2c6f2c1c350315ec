"""A job's JSON as lines for a terminal: the verdict, its evidence and a table of ranks."""

from __future__ import annotations

from collections.abc import Iterator

from gpuvitals.jobs.verdicts.wording import rank_list
from gpuvitals.ui.formatters import Json, duration, frame, known, percent
from gpuvitals.ui.report.content import ending, last_fault, last_fault_line
from gpuvitals.ui.tables import paragraphs
from gpuvitals.util.text import printable

MAX_ROWS = 32
_MAX_FRAMES = 12
_OUTERMOST = 4
_HEADINGS = (
    *("", "RANK", "NODE", "GPU", "STATE", "STEPS", "STEP", "LOADER", "IN COLL.", "LATE", "IDLE"),
    "COLL. DONE/ISSUED",
)


def explain(job: Json, all_ranks: bool = False) -> list[str]:
    heading = [job["verdict"]["summary"], _subtitle(job)]
    if "report_version" in job:
        heading.append(f"from its report: {ending(job)}")
    return paragraphs([heading, *diagnosis(job), _table(job, all_ranks)])


def diagnosis(job: Json) -> list[list[str]]:
    """The paragraphs that back the verdict up, with those of a fault that the job's end hid."""
    sections = _findings(job["verdict"])
    if fault := last_fault(job):
        sections += [[last_fault_line(fault)], *_findings(fault["verdict"])]
    return [*sections, list(_gaps(job["missing"]))]


def _findings(verdict: Json) -> list[list[str]]:
    return [
        [f"  {line}" for line in verdict["evidence"]],
        [verdict["advice"]] if verdict.get("advice") else [],
        *(_grouped_stacks(verdict) or [list(_stack(verdict))]),
    ]


def _subtitle(job: Json) -> str:
    verdict = job["verdict"]
    cause = f" ({verdict['cause']})" if verdict["cause"] else ""
    parts = [
        f"{'SIMULATED ' if job.get('simulated') else ''}job {job['job_id']}: "
        f"{verdict['state']}{cause}",
        f"{len(job['ranks'])} of {job['world_size']} ranks in sight",
    ]
    if verdict["lost_ratio"]:
        parts.append(f"losing {percent(verdict['lost_ratio'])} of its GPU time")
    return ", ".join(parts)


def _stack(verdict: Json) -> Iterator[str]:
    frames = verdict["stack"]
    if frames:
        whose = f"rank {verdict['ranks'][0]}" if verdict["ranks"] else "one of the ranks"
        yield f"Stack of {whose}, innermost first:"
    yield from (f"  {frame(each)}" for each in frames[:_MAX_FRAMES])


def _grouped_stacks(verdict: Json) -> list[list[str]]:
    sections = []
    for group in verdict.get("stacks", ()):
        unlisted = group["count"] - len(group["ranks"])
        whose = rank_list(group["ranks"]) + f", and of {unlisted} others" * (unlisted > 0)
        lines = [f"  {frame(each)}" for each in group["stack"]]
        # Deep in a library, the job's own script is still of interest.
        if (hidden := len(lines) - _MAX_FRAMES) > 1:
            lines[_MAX_FRAMES - _OUTERMOST : -_OUTERMOST] = [f"  ... {hidden} more frames"]
        sections.append([f"Stack of {whose}, innermost first:", *lines])
    return sections


def _gaps(gaps: list[Json]) -> Iterator[str]:
    for index, gap in enumerate(gaps):
        where = f" at {gap['address']}" if gap["address"] else ""
        yield f"Missing {rank_list(gap['ranks'])}{where}: {gap['reason']}"
        if all(later["remedy"] != gap["remedy"] for later in gaps[index + 1 :]):
            yield f"  To fix it, {gap['remedy']}."


def _table(job: Json, all_ranks: bool) -> list[str]:
    culprits = set(job["verdict"]["ranks"])
    ranks = job["ranks"]
    if not all_ranks:
        by_interest = sorted(
            ranks, key=lambda r: (r["rank"] not in culprits, -(r.get("lateness_seconds") or 0))
        )
        ranks = sorted(by_interest[:MAX_ROWS], key=lambda rank: rank["rank"])
    rows: list[tuple[str, ...]] = [_HEADINGS]
    rows += [tuple(printable(cell, 60) for cell in _row(r, r["rank"] in culprits)) for r in ranks]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if hidden := len(job["ranks"]) - len(ranks):
        lines.append(f"and {hidden} ranks that are no later than these: see --all-ranks")
    return lines


def _row(rank: Json, culprit: bool) -> tuple[str, ...]:
    def median(name: str) -> str:
        milliseconds = (rank.get(name) or {}).get("p50_ms")
        return duration(milliseconds and milliseconds / 1000)

    state = rank.get("process_state")
    groups = rank.get("sequence", ())
    return (
        "*" if culprit else "",
        str(rank["rank"]),
        known(rank.get("host")),
        known(rank.get("gpu")),
        known(rank.get("phase") if state == "running" else state),
        known(rank.get("steps")),
        median("step"),
        median("dataloader_wait"),
        percent((rank.get("breakdown") or {}).get("collective")),
        duration(rank.get("lateness_seconds")),
        duration(rank.get("progress_age_seconds")),
        " ".join(f"{known(g.get('completed'))}/{known(g.get('enqueued'))}" for g in groups),
    )
