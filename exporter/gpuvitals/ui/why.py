"""A job's JSON as lines for a terminal: the verdict, its cost, its evidence and the ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpuvitals.jobs.verdicts.wording import rank_list
from gpuvitals.ui import figures, losses
from gpuvitals.ui.formatters import (
    ABSENT,
    Json,
    duration,
    frame,
    is_down,
    known,
    mean_seconds,
    percent,
)
from gpuvitals.ui.report.content import ending, last_fault, last_fault_line
from gpuvitals.ui.tables import aligned, paragraphs
from gpuvitals.util.text import printable

MAX_ROWS = 32
_MAX_FRAMES = 12
_OUTERMOST = 4
_HEADINGS = ("", "RANK", "NODE", "GPU", "STATE", "STEPS", "STEP", "LOADER", "IN COLL.", "LATE")
_STALL_HEADINGS = ("IDLE", "COLL. DONE/ISSUED")
_MOVING_STATES = ("healthy", "straggler", "slow", "finished")


def explain(job: Json, all_ranks: bool = False) -> list[str]:
    heading = [losses.headline(job), _subtitle(job)]
    if "report_version" in job:
        heading.append(f"from its report: {ending(job)}")
    facts = [*figures.identity(job), *figures.time_facts(job)]
    return paragraphs([heading, *diagnosis(job), aligned(facts), _table(job, all_ranks)])


def diagnosis(job: Json) -> list[list[str]]:
    """The paragraphs that back the verdict up, with those of a fault that the job's end hid.

    Lost time leads, except for a job that is stuck or dead, where it matters less than why.
    """
    cost, said = losses.loss_lines(job), [job["verdict"]["summary"]]
    sections = _findings(job, job["verdict"], [*said, *cost])
    if fault := last_fault(job):
        before = last_fault_line(fault)
        sections += _findings(job, fault["verdict"], [*said, *cost, before], before)
    sections = [*sections, cost] if is_down(job) else [cost, *sections]
    return [*sections, list(_gaps(job["missing"]))]


def remedy(verdict: Json, said: Iterable[str]) -> list[str]:
    """The place in the code and the advice, less what the lines in `said` have already."""
    text, location, advice = "\n".join(said), verdict.get("location"), verdict.get("advice")
    lines = [f"Where: {frame(location)}"] if location and losses.place(location) not in text else []
    return [*lines, advice] if advice and advice not in text else lines


def _findings(job: Json, verdict: Json, said: list[str], title: str = "") -> list[list[str]]:
    evidence = [f"  {line}" for line in losses.evidence(job, verdict)]
    if title:
        return [[title, *evidence], remedy(verdict, said), *stacks(verdict)]
    return [remedy(verdict, said), evidence and ["Evidence:", *evidence], *stacks(verdict)]


def stacks(verdict: Json) -> list[list[str]]:
    """A paragraph for each group of ranks that have the same stack."""
    return _grouped_stacks(verdict) or [list(_stack(verdict))]


def state_and_cause(verdict: Json) -> str:
    """The cause of a cancelled job is that of its slowness, and would read as that of its end."""
    has_cause = verdict["cause"] and verdict["state"] != "cancelled"
    return f"{verdict['state']} ({verdict['cause']})" if has_cause else str(verdict["state"])


def _subtitle(job: Json) -> str:
    verdict = job["verdict"]
    parts = [
        f"{'SIMULATED ' if job.get('simulated') else ''}job {job['job_id']}: "
        f"{state_and_cause(verdict)}",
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
    headings = _HEADINGS + _STALL_HEADINGS * (
        all_ranks or job["verdict"]["state"] not in _MOVING_STATES
    )
    rows = [[printable(cell, 60) for cell in _row(r, r["rank"] in culprits)] for r in ranks]
    # A column with no value is left out, such as the loader's in a job that has none.
    columns = zip(headings, *rows, strict=False)
    kept = [column for column in columns if not column[0] or set(column[1:]) - {ABSENT, ""}]
    lines = aligned(zip(*kept, strict=True)) if rows else []
    if hidden := len(job["ranks"]) - len(ranks):
        lines.append(f"and {hidden} ranks that are no later than these: see --all-ranks")
    return lines


def _row(rank: Json, culprit: bool) -> tuple[str, ...]:
    state = rank.get("process_state")
    groups = rank.get("sequence", ())
    return (
        "*" if culprit else "",
        str(rank["rank"]),
        known(rank.get("host")),
        known(rank.get("gpu")),
        known(rank.get("phase") if state == "running" else state),
        known(rank.get("steps")),
        duration(mean_seconds(rank, "step")),
        duration(mean_seconds(rank, "dataloader_wait")),
        percent((rank.get("breakdown") or {}).get("collective")),
        duration(rank.get("lateness_seconds")),
        duration(rank.get("progress_age_seconds")),
        " ".join(f"{known(g.get('completed'))}/{known(g.get('enqueued'))}" for g in groups),
    )
