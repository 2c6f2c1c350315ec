"""The verdict on Flight Recorder dumps, as lines for a terminal."""

from __future__ import annotations

from gpuvitals.ui.formatters import Json
from gpuvitals.ui.tables import aligned, paragraphs
from gpuvitals.ui.why import MAX_ROWS, diagnosis

_STACKS = "A dump's stack shows where the rank issued its oldest unfinished call."


def explain_dumps(job: Json, all_ranks: bool = False) -> list[str]:
    verdict = job["verdict"]
    cause = f" ({verdict['cause']})" if verdict["cause"] else ""
    subtitle = (
        f"dumps in {job['job_id']}: {verdict['state']}{cause}, "
        f"{len(job['ranks'])} of {job['world_size']} ranks"
    )
    note = [_STACKS] if verdict["stacks"] else []
    return paragraphs(
        [[verdict["summary"], subtitle], *diagnosis(job), note, _table(job, all_ranks)]
    )


def _table(job: Json, all_ranks: bool) -> list[str]:
    culprits = set(job["verdict"]["ranks"])
    ranks = sorted(job["ranks"], key=lambda rank: rank["rank"] not in culprits)
    ranks = sorted(ranks if all_ranks else ranks[:MAX_ROWS], key=lambda rank: rank["rank"])
    rows = [("", "RANK", "STATE", "GROUP:DONE/ISSUED")]
    for rank in ranks:
        groups = (f"{g['group']}:{g['completed']}/{g['enqueued']}" for g in rank["sequence"])
        state = "waiting" if rank["phase"] == "collective" else "not waiting"
        rows.append(("*" * (rank["rank"] in culprits), str(rank["rank"]), state, " ".join(groups)))
    hidden = len(job["ranks"]) - len(ranks)
    return aligned(rows) + [f"and {hidden} more ranks: see --all-ranks"] * (hidden > 0)
