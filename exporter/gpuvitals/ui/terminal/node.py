"""The node's health with its reasons, its RDMA ports and its bad NVLinks."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from gpuvitals.ui import formatters as fmt
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.terminal import gpus
from gpuvitals.ui.terminal.canvas import COLOURS, Canvas, Cell, Column

_ERRORS = Column("Errors", "left", at_least=20)


def _health(snapshot: Json) -> Json:
    """Empty for an exporter that does not judge its node."""
    return dict(snapshot["node"]["health"]) if snapshot.get("node") else {}


def health(snapshot: Json) -> Text:
    if not (judged := _health(snapshot)):
        return Text()
    level = gpus.HEALTH_LEVELS.get(judged["state"], "unknown")
    if level in ("warning", "critical"):
        return Text(f"node {judged['state'].upper()}", f"bold {COLOURS[level]}")
    return Text("node ok" if level == "ok" else "node health unknown", COLOURS[level])


def unknown_note(snapshot: Json) -> list[Text]:
    reason = _health(snapshot).get("unknown_reason")
    return [Text(f"The node's health is unknown: {reason}", "dim")] if reason else []


def problems(snapshot: Json) -> list[Text]:
    """Those of the GPUs and of the rest of the node, the worst first."""
    found = gpus.problems(snapshot["devices"])
    # The node repeats each GPU's reasons behind the GPU's name.
    told = tuple(
        reason["detail"]
        for gpu in snapshot["devices"]
        for reason in (gpu["health"] or {}).get("reasons", ())
    )
    found += [
        gpus.Problem(gpus.HEALTH_LEVELS.get(reason["state"], "unknown"), "Node", reason["detail"])
        for reason in _health(snapshot).get("reasons", ())
        if not reason["detail"].endswith(told)
    ]
    found.sort(key=lambda problem: (problem.level != "critical", problem.level != "warning"))
    return [
        Text.assemble((f"{subject}: ", f"bold {COLOURS[level]}"), detail)
        for level, subject, detail in found
    ]


def link_table(canvas: Canvas, devices: Sequence[Json]) -> list[Text]:
    """The NVLinks that a GPU's health blames. A link with no cable is down and yet no fault."""
    rows: list[list[Cell]] = []
    for gpu in devices:
        reasons = (gpu["health"] or {}).get("reasons", ())
        blamed = {link for reason in reasons for link in reason.get("links", ())}
        rows += [
            [str(gpu["index"]), str(link["link"]), _state(link["up"]), _errors(link["errors"])]
            for link in gpu.get("nvlinks") or ()
            if link["link"] in blamed
        ]
    columns = (Column(" GPU"), Column("Bad NVLink"), Column("State", "left"), _ERRORS)
    return canvas.table(columns, rows) if rows else []


def port_table(canvas: Canvas, snapshot: Json) -> list[Text]:
    """Empty with no RDMA port."""
    columns = (
        *(Column("RDMA port", "left"), Column("State", "left"), Column("Gb/s", optional=2)),
        *(Column("GPUs", "left", optional=1), Column("Sent GiB", optional=3)),
        *(Column("Got GiB", optional=4), Column("Drops"), _ERRORS),
    )
    rows: list[list[Cell]] = [
        [
            f"{port['device']}/{port['port']}",
            _state(port["up"], port["state"] or "down"),
            fmt.amount(port["rate_bytes_per_second"] and port["rate_bytes_per_second"] * 8 / 1e9),
            ",".join(str(gpu["gpu"]) for gpu in port["gpus"]) or fmt.ABSENT,
            *(fmt.gib(port[key], 0) for key in ("transmit_bytes", "receive_bytes")),
            str(port["drops"]),
            _errors(port["errors"]),
        ]
        for port in (snapshot.get("node") or {}).get("rdma_ports", ())
    ]
    return canvas.table(columns, rows) if rows else []


def _state(up: bool | None, otherwise: str = "down") -> Text:
    if up is None:
        return Text(fmt.ABSENT)
    return Text("up", "green") if up else Text(otherwise.upper(), "bold red")


def _errors(counts: Json) -> str:
    """The most frequent first. The names of the counters are the kernel's or the driver's."""
    seen = sorted(((n, kind) for kind, n in counts.items() if n), reverse=True)
    text = ", ".join(f"{number:,.0f} {kind}" for number, kind in seen)
    return text or ("none" if counts else fmt.ABSENT)
