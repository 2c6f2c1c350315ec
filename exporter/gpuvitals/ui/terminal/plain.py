"""What `top` prints into a pipe: one table, and then whatever needs a sentence."""

from __future__ import annotations

from rich.text import Text

from gpuvitals.ui import formatters as fmt
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.terminal import gpus, jobs, node, screens
from gpuvitals.ui.terminal.canvas import Canvas, Cell, Column

_RANK_COLUMNS = (
    Column("Job", "left"),
    *map(Column, ("Rank", "Load", "Comp", "Coll", "Step", "Late/state")),
    Column("Culprit", "left"),
)


def report(canvas: Canvas, snapshot: Json) -> list[Text]:
    devices = snapshot["devices"]
    notes = [*screens.driver_notice(canvas, snapshot), *node.problems(snapshot)]
    notes += gpus.cuda_notes(devices)
    sections = [_table(canvas, snapshot), notes]
    for job in jobs.by_urgency(snapshot["jobs"]):
        verdict = [jobs.title(canvas, job), jobs.summary(job), *map(Text, jobs.diagnosis(job))]
        sections.append([*verdict, jobs.latency_line(job)])
    if not snapshot["jobs"]:
        sections.append(screens.no_job(canvas, snapshot))
    return screens.spaced(sections)


def _table(canvas: Canvas, snapshot: Json) -> list[Text]:
    """A row for each rank, beside its GPU, and one for each GPU that has no rank."""
    by_gpu: dict[str | None, list[list[Cell]]] = {}
    for job in jobs.by_urgency(snapshot["jobs"]):
        for rank in job["ranks"]:
            # A job that has ended no longer holds its GPUs.
            uuid = rank["uuid"] if job["running"] else None
            by_gpu.setdefault(uuid, []).append(_rank_cells(job, rank))
    columns = (*gpus.COLUMNS, *(_RANK_COLUMNS if by_gpu else ()))
    rows: list[list[Cell]] = []
    for gpu in snapshot["devices"]:
        ranks = by_gpu.pop(gpu["uuid"] or "", None) or [[fmt.ABSENT] * len(_RANK_COLUMNS)]
        rows += [[*gpus.row(canvas, gpu, (), {}), *cells] for cells in ranks]
    no_gpu = [fmt.ABSENT] * len(gpus.COLUMNS)
    rows += [[*no_gpu, *cells] for ranks in by_gpu.values() for cells in ranks]
    return canvas.table(columns, rows) if rows else []


def _rank_cells(job: Json, rank: Json) -> list[Cell]:
    blame = (job["verdict"]["cause"] or "yes") if jobs.is_culprit(job, rank) else fmt.ABSENT
    return [job["job_id"], str(rank["rank"]), *jobs.figures(rank), jobs.standing(job, rank), blame]
