"""The GPU table, its problems and its processes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from gpuvitals.ui import formatters as fmt
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.terminal.canvas import COLOURS, Canvas, Cell, Column

TREND_POINTS = 40

Trends = Mapping[str, Sequence[float | None]]

HEALTH_LEVELS = {"ok": "ok", "degraded": "warning", "failed": "critical"}
COLUMNS = (
    Column(" GPU"),
    Column("Name", "left", optional=4, at_least=14),
    Column("Util"),
    Column("", "left", optional=2, at_most=TREND_POINTS),
    Column("Used GiB"),
    Column("", "left", optional=5, at_least=10, at_most=10),
    Column("CUDA free", optional=1),
    Column("Power"),
    Column("Temp"),
    Column("Fan", optional=7),
    Column("Perf", optional=6),
    Column("Health", "left"),
    Column("Owner", "left", optional=1, at_least=15),
)


class Problem(NamedTuple):
    level: str
    subject: str
    detail: str


def record_trends(trends: Trends, snapshot: Json) -> Trends:
    """With each GPU's utilisation added. A GPU that is gone is forgotten."""
    return {
        gpu["uuid"]: deque([*trends.get(gpu["uuid"], ()), gpu["gpu_utilization_pct"]], TREND_POINTS)
        for gpu in snapshot["devices"]
    }


def level(gpu: Json) -> str:
    if gpu["nvml_fault"]:
        return "critical"
    return HEALTH_LEVELS.get((gpu["health"] or {}).get("state", ""), "unknown")


def short_name(gpu: Json) -> str:
    return str(gpu["name"] or "unknown").removeprefix("NVIDIA ").removeprefix("GeForce ")


def gpu_table(
    canvas: Canvas, gpus: Sequence[Json], trends: Trends, culprits: Mapping[str, str]
) -> list[Text]:
    """`culprits` has the level of each GPU, by UUID, on which a culprit runs."""
    rows = [row(canvas, gpu, trends.get(gpu["uuid"], ()), culprits) for gpu in gpus]
    return canvas.table(COLUMNS, rows)


def row(
    canvas: Canvas, gpu: Json, trend: Sequence[float | None], culprits: Mapping[str, str]
) -> list[Cell]:
    used, total = gpu["nvml_used_bytes"], gpu["nvml_total_bytes"]
    power = fmt.amount(gpu["power_watts"], "W")
    if gpu["power_watts"] is not None and gpu["power_limit_watts"] and canvas.width >= 100:
        power = f"{gpu['power_watts']:.0f}/{gpu['power_limit_watts']:.0f}W"
    index = Text(str(gpu["index"]))
    if blame := culprits.get(gpu["uuid"]):
        index = Text(f"{canvas.glyphs('▶', '>')} {gpu['index']:2}", f"bold {COLOURS[blame]}")
    owners = "; ".join(dict.fromkeys(map(fmt.owner, gpu["owners"])))
    return [
        index,
        short_name(gpu),
        "MIG" if gpu["mig_enabled"] else fmt.amount(gpu["gpu_utilization_pct"], "%"),
        lambda width: _sparkline(canvas, list(trend)[-width:]),
        fmt.ABSENT if used is None else f"{fmt.gib(used)}/{fmt.gib(total)}",
        lambda width: _gauge(canvas, used / total, width) if used is not None and total else Text(),
        "off" if gpu["cuda_status"] == "FeatureDisabled" else fmt.gib(gpu["cuda_free_bytes"]),
        power,
        fmt.amount(gpu["temperature_celsius"], canvas.glyphs("°C", "C")),
        fmt.amount(gpu["fan_speed_pct"], "%"),
        fmt.ABSENT if gpu["performance_state"] is None else f"P{gpu['performance_state']:.0f}",
        _health(gpu),
        owners or Text("no process" if gpu["processes"] == [] else "unknown", "dim"),
    ]


def _sparkline(canvas: Canvas, percentages: Sequence[float | None]) -> Text:
    steps = canvas.glyphs("▁▂▃▄▅▆▇", "_.-=+*#")
    last = len(steps) - 1
    marks = (
        " " if p is None else steps[max(0, min(last, round(p / 100 * last)))] for p in percentages
    )
    return Text("".join(marks), "cyan")


def _gauge(canvas: Canvas, share: float, width: int) -> Text:
    full, empty = canvas.glyphs("▇", "#"), canvas.glyphs("·", ".")
    filled = max(0, min(width, round(share * width)))
    return Text.assemble((full * filled, "cyan"), (empty * (width - filled), "dim"))


def _health(gpu: Json) -> Text:
    # A fault with no judgement of health, such as a stalled sampler, need not be the GPU's.
    unjudged = "no data" if gpu["nvml_fault"] else "unknown"
    state, colour = (gpu["health"] or {}).get("state", unjudged), COLOURS[level(gpu)]
    if level(gpu) in ("warning", "critical"):
        return Text(state.upper(), f"bold {colour}")
    return Text(state, colour)


def problems(gpus: Sequence[Json]) -> list[Problem]:
    """Why a GPU has no readings or is not healthy. GPUs with the same problem share a line."""
    sufferers: dict[tuple[str, str], list[str]] = {}
    for gpu in gpus:
        details = [reason["detail"] for reason in (gpu["health"] or {}).get("reasons", ())]
        if gpu["nvml_status"] == "Unavailable":
            details = [gpu["nvml_reason"]]
        name = str(gpu["index"])
        # A GPU that the driver no longer lists shares its index with the one that took it.
        if gpu["pci_bus_id"] and sum(other["index"] == gpu["index"] for other in gpus) > 1:
            name += f" at {gpu['pci_bus_id']}"
        for detail in details:
            sufferers.setdefault((detail, level(gpu)), []).append(name)
    return [
        Problem(severity, f"GPU {', '.join(indexes)}", detail)
        for (detail, severity), indexes in sufferers.items()
    ]


def cuda_notes(gpus: Sequence[Json]) -> list[Text]:
    """Why CUDA's free bytes are missing."""
    lacking: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu["cuda_status"] == "Unavailable" and gpu["nvml_status"] == "Available":
            lacking.setdefault(gpu["cuda_reason"], []).append(str(gpu["index"]))
    return [
        Text(f"No CUDA free on GPU {', '.join(indexes)}: {reason}", "dim")
        for reason, indexes in lacking.items()
    ]


def process_table(canvas: Canvas, snapshot: Json) -> list[Text]:
    """Empty with no processes."""
    ranks = {
        rank["pid"]: f"{rank['rank']} of {job['job_id']}"
        for job in snapshot["jobs"]
        for rank in job["ranks"]
        if job["running"]
    }
    columns = (
        *(Column(" GPU"), Column("PID"), Column("Memory"), Column("Peak", optional=2)),
        Column("Owner", "left", at_least=15),
        Column("Rank", "left", optional=1, at_least=15),
    )
    rows = [
        [
            *(str(gpu["index"]), str(process["pid"])),
            *(fmt.mib(process["memory_bytes"]), fmt.mib(process["peak_bytes"])),
            fmt.owner(process["owner"]) or fmt.ABSENT,
            ranks.get(process["pid"], fmt.ABSENT),
        ]
        for gpu in snapshot["devices"]
        for process in gpu["processes"] or ()
    ]
    return canvas.table(columns, rows) if rows else []


def instance_table(canvas: Canvas, gpus: Sequence[Json]) -> list[Text]:
    """Empty with no MIG instances."""
    columns = (
        Column(" GPU"),
        Column("MIG instance"),
        Column("Profile", "left"),
        Column("Used GiB"),
    )
    rows = [
        [
            *(str(gpu["index"]), str(mig["gpu_instance"]), mig["profile"] or fmt.ABSENT),
            f"{fmt.gib(mig['nvml_used_bytes'])}/{fmt.gib(mig['nvml_total_bytes'])}",
        ]
        for gpu in gpus
        for mig in gpu["mig_instances"] or ()
    ]
    return canvas.table(columns, rows) if rows else []
