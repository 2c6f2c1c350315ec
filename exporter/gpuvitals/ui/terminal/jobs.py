"""A job: its verdict, where each rank's step goes, and its latencies."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from rich.text import Text

from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.ui import figures as job_figures
from gpuvitals.ui import formatters as fmt
from gpuvitals.ui import losses, why
from gpuvitals.ui.formatters import Json, verdict_state
from gpuvitals.ui.terminal.canvas import COLOURS, Canvas, Cell, Column

# The JSON's key, a name, a colour, and a Unicode and an ASCII mark that differ without colour.
_PARTS = (
    ("dataloader", "loader", "yellow", "▒", "L"),
    ("compute", "compute", "blue", "▇", "#"),
    ("collective", "collectives", "default", "·", "."),
)
_PART_KEYS = tuple(part[0] for part in _PARTS)
_MAX_OTHERS = 2
_LATENCIES = {
    "step": "step",
    "dataloader_wait": "loader",
    "all_reduce": "all-reduce",
    "collective": "collective",
    "cuda_launch": "launch",
}


def by_urgency(jobs: Sequence[Json]) -> list[Json]:
    return sorted(jobs, key=lambda job: (not _is_current(job), fmt.urgency(job)))


def _is_current(job: Json) -> bool:
    """A job that has just failed is news for as long as the exporter keeps it."""
    return bool(job["running"]) or verdict_state(job) == "failed"


def is_culprit(job: Json, rank: Json) -> bool:
    return rank["rank"] in job["verdict"]["ranks"]


def culprit_gpus(jobs: Sequence[Json]) -> dict[str, str]:
    """Levels by UUID. A job that has ended no longer holds its GPUs."""
    return {
        rank["uuid"]: fmt.LEVELS[verdict_state(job)]
        for job in jobs
        for rank in job["ranks"]
        if job["running"] and rank["uuid"] and is_culprit(job, rank)
    }


def _colour(job: Json) -> str:
    return COLOURS[fmt.LEVELS[verdict_state(job)]]


def title(canvas: Canvas, job: Json) -> Text:
    facts = [fmt.count(job["world_size"], "rank")]
    if len(job["ranks"]) < job["world_size"]:
        facts.append(f"{len(job['ranks'])} here")
    if not job["running"]:
        facts.append("ended")
    if (job["verdict"]["lost_ratio"] or 0) >= 0.005:
        facts.append(f"losing {fmt.percent(job['verdict']['lost_ratio'])} of its GPU time")
    left, right = _badge(canvas, job), Text(f" {', '.join(facts)}")
    name = ", ".join(text for _, text in job_figures.identity(job))
    if name and left.cell_len + len(name) + right.cell_len + 4 <= canvas.width:
        left.append(f"({name}) ")
    return canvas.between(left, right, canvas.glyphs("─", "-"))


def _badge(canvas: Canvas, job: Json) -> Text:
    state = verdict_state(job).upper() if canvas.plain else f" {verdict_state(job).upper()} "
    return Text.assemble((state, f"bold reverse {_colour(job)}"), " ", (job["job_id"], "bold"), " ")


def summary(job: Json) -> Text:
    return Text(fmt.sentence(losses.headline(job)), f"bold {_colour(job)}")


def answer(canvas: Canvas, job: Json) -> list[Text]:
    """What is wrong, what it has cost and what to do, in at most two lines each."""
    # Old losses are beside the point while a job is stuck or dead.
    cost = "" if fmt.is_down(job) else losses.loss_sentence(job)
    where = why.remedy(job["verdict"] | {"advice": None}, [job["verdict"]["summary"], cost])
    paragraphs = (summary(job), *map(Text, (cost, *where)), Text(losses.first_advice(job), "cyan"))
    return [line for text in paragraphs if text for line in canvas.wrap(text, limit=2)]


def other_jobs(canvas: Canvas, others: Sequence[Json]) -> list[Text]:
    """A line for each of the most urgent, so that one job's trouble never hides another's."""
    shown = by_urgency(list(filter(_is_current, others)))[:_MAX_OTHERS]
    return [_badge(canvas, job) + job["verdict"]["summary"] for job in shown]


def rank_table(canvas: Canvas, job: Json) -> list[Text]:
    # A part that no rank measures is left out, such as the loader's in a job that has none.
    shares = [rank["breakdown"] for rank in job["ranks"] if rank["breakdown"]]
    parts = [part for part in _PARTS if any(each[part[0]] is not None for each in shares)]
    legend = Text(" ").join(
        Text.assemble((canvas.glyphs(*marks), colour), f" {name}")
        for _, name, colour, *marks in parts
    )
    is_moving = job["running"] and verdict_state(job) not in ("hung", "suspended")
    columns = (
        *(Column("Rank"), Column("GPU", optional=2)),
        Column(legend, "left", at_least=12, at_most=100),
        *(Column(name[:4].title(), optional=3) for _, name, *_ in parts),
        *(Column("Step", optional=1), Column("Late by" if is_moving else "State")),
    )
    longest = max((_step(rank) or 0 for rank in job["ranks"]), default=0)
    keys = [key for key, *_ in parts]
    lines = canvas.table(columns, [_row(canvas, job, r, longest, keys) for r in job["ranks"]])
    for line, rank in zip(lines[1:], job["ranks"], strict=True):
        if is_culprit(job, rank):
            line.stylize_before(f"bold {_colour(job)}")
    return lines


def _step(rank: Json) -> float | None:
    return (rank["step"] or {}).get("mean_ms")


def _row(canvas: Canvas, job: Json, rank: Json, longest: float, keys: list[str]) -> list[Cell]:
    culprit, shares, step = is_culprit(job, rank), rank["breakdown"] or {}, _step(rank)
    return [
        f"{canvas.glyphs('▶', '>') if culprit else ' '} {rank['rank']:2}",
        fmt.amount(rank["gpu"]),
        lambda width: _bar(canvas, shares, round(width * step / longest) if step else width),
        *figures(rank, keys),
        Text(standing(job, rank), "reverse" if culprit else ""),
    ]


def figures(rank: Json, keys: Sequence[str] = _PART_KEYS) -> list[str]:
    """The share of each part of the step, and then the step."""
    shares = rank["breakdown"] or {}
    return [*(fmt.percent(shares.get(key)) for key in keys), fmt.latency(_step(rank))]


def _bar(canvas: Canvas, shares: Json, width: int) -> Text:
    if not shares:
        return Text("no step in the window", "dim")
    bar = Text()
    ends = accumulate(max(0, shares[key] or 0) for key, *_ in _PARTS)
    for end, (_, _, colour, *marks) in zip(ends, _PARTS, strict=True):
        bar.append(canvas.glyphs(*marks) * (round(min(1, end) * width) - len(bar)), colour)
    return bar


def standing(job: Json, rank: Json) -> str:
    """How late a rank is or, when it is not moving, what it is doing."""
    if rank["process_state"] != "running":
        return str(rank["process_state"])
    if verdict_state(job) == "hung":
        if is_culprit(job, rank):
            return "stuck"
        # A rank that waits for an asynchronous collective is in no phase of its own.
        is_waiting = rank["phase"] == "compute" and job["verdict"]["ranks"]
        return "waiting" if is_waiting else str(rank["phase"])
    late = rank["lateness_seconds"]
    if late is None:
        return fmt.ABSENT
    # In microseconds, noise would look like the larger number.
    return f"{late * 1000:.1f}ms" if late < 0.001 else fmt.latency(late * 1000)


def latency_line(job: Json) -> Text:
    shown = {key: name for key, name in _LATENCIES.items() if job[key]}
    if "all_reduce" in shown:
        shown.pop("collective", None)
    parts = (
        Text.assemble((f"({name}) ", "dim"), fmt.latency(job[key]["p50_ms"], job[key]["p99_ms"]))
        for key, name in shown.items()
    )
    return Text.assemble(("p50/p99 ", "bold"), Text("  ").join(parts) or "no samples in the window")


def latency_table(canvas: Canvas, job: Json) -> list[Text]:
    columns = (Column("Latency", "left"), *map(Column, ("p50", "p90", "p99", "Samples")))
    rows = [
        [
            name,
            *(fmt.latency((job[key] or {}).get(f"p{p}_ms")) for p in (50, 90, 99)),
            str((job[key] or {}).get("samples", 0)),
        ]
        for key, name in _LATENCIES.items()
    ]
    return canvas.table(columns, rows)


def signal_table(canvas: Canvas, job: Json) -> list[Text]:
    """Each signal that a rank reports has a row, with its range and the rank at the top of it."""
    columns = (Column("Signal", "left"), *map(Column, ("Lowest", "Highest", "On rank")))
    rows = []
    for key in (signal.key for signal in SIGNALS):
        if values := {r["rank"]: r[key] for r in job["ranks"] if r.get(key) is not None}:
            low, high = min(values.values()), max(values.values())
            where = max(values, key=values.__getitem__) if low < high else None
            rows.append([key, str(round(low, 3)), str(round(high, 3)), fmt.known(where)])
    return canvas.table(columns, rows) if rows else []


def fact_lines(job: Json) -> list[str]:
    facts = [*job_figures.identity(job), *job_figures.time_facts(job)]
    return [f"{label}: {text}" for label, text in facts]


def diagnosis(job: Json) -> list[str]:
    """All that follows the summary, with nothing left out."""
    cost = losses.loss_lines(job)
    remedy = why.remedy(job["verdict"], [job["verdict"]["summary"], *cost])
    stacks = (line for group in why.stacks(job["verdict"]) for line in group)
    return [*remedy, *cost, *evidence(job), *stacks, *fact_lines(job)]


def evidence(job: Json) -> list[str]:
    lines = [fmt.sentence(line) for line in losses.evidence(job, job["verdict"])]
    lines = [line if line.endswith(":") else f"- {line}" for line in lines]
    for gap in job["missing"]:
        where = f" at {gap['address']}" if gap["address"] else ""
        unseen = f"{fmt.count(len(gap['ranks']), 'rank')}{where} out of sight"
        lines.append(f"- {unseen}: {gap['reason']}. {fmt.sentence(gap['remedy'])}")
    if len(job["ranks"]) < job["world_size"]:
        lines.append("- For the ranks on other nodes, run `gpuvitals why`.")
    return lines
