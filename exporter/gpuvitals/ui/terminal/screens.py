"""The two screens of `top`: an overview that fits the terminal, and the details, which scroll."""

from __future__ import annotations

from collections.abc import Iterable

from rich.text import Text

from gpuvitals.ui import formatters as fmt
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.terminal import gpus, jobs
from gpuvitals.ui.terminal.canvas import Canvas, most_pressing
from gpuvitals.ui.terminal.source import Latest, has_stalled

_MIN_TABLE = 4  # A heading, two rows and the count of the rest.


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
    for fact in facts:
        if canvas.plain or left.cell_len + len(fact) + 2 <= canvas.width:
            left.append(f"  {fact}")
    if not latest.stale:
        return [left]
    cause = latest.problem or "the exporter has taken no new sample"
    kind = "OLD DATA (simulated)" if snapshot["simulated"] else "OLD DATA"
    warning = f" {kind}, from {fmt.duration(latest.age)} ago: {cause} "
    return [Text(warning, "bold reverse red")]


def overview(
    canvas: Canvas, snapshot: Json, trends: gpus.Trends, job: Json | None, room: int
) -> list[Text]:
    """The verdict always shows. Then come GPUs and ranks, and then whatever else has room."""
    if job:
        lead = [jobs.title(canvas, job), *canvas.wrap(jobs.summary(job), limit=2)]
        ranks, tail = jobs.rank_table(canvas, job), [jobs.latency_line(job)]
    else:
        lead, ranks, tail = no_job(canvas, snapshot), [], []
    room -= len(lead) + len(tail)
    top = driver_notice(canvas, snapshot)
    top += _gpu_table(canvas, snapshot, trends, room - len(top) - min(len(ranks), _MIN_TABLE))
    if job:
        culprits = [jobs.is_culprit(job, rank) for rank in job["ranks"]]
        ranks = most_pressing(ranks, culprits, max(3, room - len(top)), "ranks")
    room -= len(top) + len(ranks)

    def if_room(lines: list[Text]) -> list[Text]:
        nonlocal room
        lines = lines[: max(0, room)]
        room -= len(lines)
        return lines

    top += if_room(_wrapped(canvas, gpus.problems(snapshot["devices"])))
    gap = if_room([Text()])
    evidence = _wrapped(canvas, jobs.evidence(job) if job else ())
    if len(evidence) <= room:
        tail += if_room(evidence)
    processes = gpus.process_table(canvas, snapshot)
    if processes and room > min(len(processes), _MIN_TABLE):
        processes = [
            Text(),
            *most_pressing(processes, [False] * len(processes), room - 1, "processes"),
        ]
    else:
        processes = []
    if job:
        return [*top, *gap, *lead, *ranks, *tail, *processes]
    return [*top, *processes, *gap, *lead]


def details(canvas: Canvas, snapshot: Json, trends: gpus.Trends) -> list[Text]:
    devices = snapshot["devices"]
    sections = [
        driver_notice(canvas, snapshot) + _gpu_table(canvas, snapshot, trends, len(devices) + 1),
        _wrapped(canvas, [*gpus.problems(devices), *gpus.cuda_notes(devices)]),
        gpus.process_table(canvas, snapshot),
        gpus.instance_table(canvas, devices),
    ]
    for job in jobs.by_urgency(snapshot["jobs"]):
        verdict = _wrapped(canvas, [jobs.summary(job), *jobs.evidence(job)])
        sections += [[jobs.title(canvas, job), *verdict], jobs.rank_table(canvas, job)]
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
