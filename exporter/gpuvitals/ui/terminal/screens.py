"""The two screens of `top`: an overview that fits the terminal, and the details, which scroll."""

from __future__ import annotations

from collections.abc import Iterable

from rich.text import Text

from gpuvitals.ui import formatters as fmt
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.terminal import gpus, jobs, node
from gpuvitals.ui.terminal.canvas import Canvas, most_pressing
from gpuvitals.ui.terminal.source import Latest, has_stalled

_MIN_TABLE = 4  # A heading, two rows and the count of the rest.
_PROBLEM_LINES = 4


def masthead(canvas: Canvas, latest: Latest) -> list[Text]:
    snapshot, driver = latest.snapshot, latest.snapshot["driver"]
    names = {gpus.short_name(gpu) for gpu in snapshot["devices"]}
    facts = list(names) if len(names) == 1 else []
    if not snapshot["simulated"]:
        versions = {"driver": driver["version"], "CUDA": driver["cuda_version"]}
        facts += [f"{name} {version}" for name, version in versions.items() if version]
    left = Text.assemble(("gpuvitals ", "bold"))
    if snapshot["simulated"]:
        left.append("SIMULATED", "bold reverse magenta").append(" ")
    left.append(snapshot["hostname"], "bold")
    health = node.health(snapshot)
    for fact in facts:
        if canvas.plain or left.cell_len + len(fact) + health.cell_len + 3 <= canvas.width:
            left.append(f"  {fact}")
    if not latest.stale:
        return [canvas.between(left, health) if health else left]
    cause = latest.problem or "the exporter has taken no new sample"
    kind = "OLD DATA (simulated)" if snapshot["simulated"] else "OLD DATA"
    warning = f" {kind}, from {fmt.duration(latest.age)} ago: {cause} "
    return [Text(warning, "bold reverse red")]


def overview(
    canvas: Canvas, snapshot: Json, trends: gpus.Trends, job: Json | None, room: int
) -> list[Text]:
    """What is wrong, its cost and the remedy always show. GPUs, ranks and the rest share the room.

    The tables shrink to make that room, and keep culprits and unhealthy GPUs longest.
    """
    if job:
        lead = [jobs.title(canvas, job), *jobs.answer(canvas, job)]
        others = jobs.other_jobs(canvas, [each for each in snapshot["jobs"] if each is not job])
        ranks = jobs.rank_table(canvas, job)
    else:
        lead, others, ranks = no_job(canvas, snapshot), [], []
    top = driver_notice(canvas, snapshot)
    room -= len(top) + len(lead) + len(others)
    problems = _worst_problems(canvas, snapshot, min(_PROBLEM_LINES, max(2, room - _MIN_TABLE)))
    room -= len(problems)

    def if_room(lines: list[Text]) -> list[Text]:
        nonlocal room
        if len(lines) > room:
            return []
        room -= len(lines)
        return lines

    least_ranks = min(len(ranks), _MIN_TABLE)
    top += if_room(_gpu_table(canvas, snapshot, trends, room - least_ranks)) + problems
    tail = if_room([jobs.latency_line(job)]) if job and room > least_ranks else []
    if job:
        culprits = [jobs.is_culprit(job, rank) for rank in job["ranks"]]
        ranks = if_room(most_pressing(ranks, culprits, max(3, room), "ranks"))
    gap = if_room([Text()])
    if job:
        tail += if_room(_wrapped(canvas, jobs.evidence(job)))
        tail += if_room(_wrapped(canvas, jobs.fact_lines(job)))
    processes = gpus.process_table(canvas, snapshot)
    if processes and room > min(len(processes), _MIN_TABLE):
        processes = [
            Text(),
            *most_pressing(processes, [False] * len(processes), room - 1, "processes"),
        ]
    else:
        processes = []
    if job:
        return [*top, *gap, *lead, *ranks, *tail, *others, *processes]
    return [*top, *processes, *gap, *lead]


def _worst_problems(canvas: Canvas, snapshot: Json, room: int) -> list[Text]:
    problems = [canvas.wrap(problem, limit=2) for problem in node.problems(snapshot)]
    if sum(map(len, problems)) <= room:
        return [line for lines in problems for line in lines]
    kept = problems.pop(0)
    while problems and len(kept) + len(problems[0]) < room:
        kept += problems.pop(0)
    more = Text(f"and {fmt.count(len(problems), 'more problem')}: press d", "dim")
    return [*kept, more] if problems else kept


def details(canvas: Canvas, snapshot: Json, trends: gpus.Trends) -> list[Text]:
    devices = snapshot["devices"]
    notes = [*node.problems(snapshot), *node.unknown_note(snapshot), *gpus.cuda_notes(devices)]
    sections = [driver_notice(canvas, snapshot), _wrapped(canvas, notes)]
    ordered = jobs.by_urgency(snapshot["jobs"])
    # Every job's findings come before any table, since one of ranks can be many screens long.
    for job in ordered:
        verdict = _wrapped(canvas, [jobs.summary(job), *jobs.diagnosis(job)])
        sections.append([jobs.title(canvas, job), *verdict])
    sections += [
        _gpu_table(canvas, snapshot, trends, len(devices) + 1),
        node.link_table(canvas, devices),
        node.port_table(canvas, snapshot),
        gpus.process_table(canvas, snapshot),
        gpus.instance_table(canvas, devices),
    ]
    for job in ordered:
        sections.append([jobs.title(canvas, job), *jobs.rank_table(canvas, job)])
        sections += [jobs.signal_table(canvas, job), jobs.latency_table(canvas, job)]
    if not snapshot["jobs"]:
        sections.append(no_job(canvas, snapshot))
    return spaced(sections)


def spaced(sections: Iterable[list[Text]]) -> list[Text]:
    """With an empty line between those that hold anything."""
    return [line for section in sections if section for line in (Text(), *section)][1:]


def _gpu_table(canvas: Canvas, snapshot: Json, trends: gpus.Trends, room: int) -> list[Text]:
    devices, culprits = snapshot["devices"], jobs.culprit_gpus(snapshot["jobs"])
    if not devices:
        return []
    pressing = [
        gpu["uuid"] in culprits or gpus.level(gpu) in ("warning", "critical") for gpu in devices
    ]
    table = gpus.gpu_table(canvas, devices, trends, culprits)
    return most_pressing(table, pressing, max(3, room), "GPUs")


def driver_notice(canvas: Canvas, snapshot: Json) -> list[Text]:
    driver = snapshot["driver"]
    if snapshot["devices"]:  # Each GPU then gives the reason for itself.
        return []
    if driver["status"] == "Available":
        heading = "The driver reports no GPU."
        advice = (
            "In a container, ask for GPUs with --gpus all or NVIDIA_VISIBLE_DEVICES=all. "
            "On a host, check nvidia-smi -L."
        )
    else:
        heading = "The NVIDIA driver is not available." if driver["fault"] else "No GPU readings."
        advice = f"Reason: {driver['reason']}."
    commands = (
        "  gpuvitals doctor   # what is wrong, and the remedy",
        "  gpuvitals demo     # a simulated node and job; then start top again",
    )
    return _wrapped(canvas, [Text(heading, "bold"), advice, *(Text(c, "cyan") for c in commands)])


def no_job(canvas: Canvas, snapshot: Json) -> list[Text]:
    if "jobs" in snapshot["failed_stages"] or has_stalled(snapshot):
        return canvas.wrap(Text("Jobs could not be read. The exporter's log says why.", "bold red"))
    heading = Text.assemble(
        ("No training job is being watched.", "bold"), " To see which rank is slow or stuck:"
    )
    command = Text("  gpuvitals run -- torchrun --nproc-per-node 8 train.py", "cyan")
    return _wrapped(canvas, [heading, command])


def _wrapped(canvas: Canvas, paragraphs: Iterable[str | Text]) -> list[Text]:
    return [line for paragraph in paragraphs for line in canvas.wrap(paragraph)]
