"""The text of a page, checked and typed. Each parser raises ValueError for a note it refuses."""

from __future__ import annotations

import base64
import json
from typing import Any, NamedTuple

from gpuvitals.jobs.verdicts.state import Frame, StepShape
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.roster import MAX_RANKS
from gpuvitals.util.durations import parse_duration
from gpuvitals.util.text import printable
from gpuvitals.workloads.model import Workload

STEP, LOADER_WAIT, COLLECTIVE, LAUNCH = "step", "dataloader_wait", "collective", "cuda_launch"
MAX_PARTS = 32
MAX_FRAMES = 64


class DeadWorker(NamedTuple):
    """A loader's worker whose death ended the rank."""

    pid: int
    signal: int | None
    code: int | None


class Identity(NamedTuple):
    pid: int  # In the writer's own namespace, and only its claim.
    start_ticks: int
    pid_namespace: int
    host: str
    rank: int
    local_rank: int | None
    world_size: int
    gpu_uuid: str
    run_id: str
    hang_after: float | None
    exception: str
    workload: Workload | None = None
    joined: str = ""  # The process group: "no", "joining" or "yes".
    # When a page that was opened early began to report work; UNKNOWN until then, and else 0.
    session_at: int = 0
    out_of_memory: str = ""  # "host" or "gpu", if the exception says so.
    dead_worker: DeadWorker | None = None
    shapes_at_step: int = 0
    shapes: tuple[StepShape, ...] = ()


class Membership(NamedTuple):
    job_id: str = ""
    attempt: int = 0
    error: str = ""
    roster: bytes = b""


class ProcessGroup(NamedTuple):
    name: str
    label: str
    backend: str
    size: int
    first_rank: int
    spacing: int  # 0 if the members are unevenly spaced.


class SeriesKey(NamedTuple):
    kind: str
    op: str = ""
    backend: str = ""
    group: str = ""
    method: str = ""


class Catalogue(NamedTuple):
    """What each slot of the page's tables holds."""

    groups: tuple[ProcessGroup, ...] = ()
    devices: tuple[str, ...] = ()
    series: tuple[SeriesKey, ...] = ()
    signals: tuple[str, ...] = ()


class Part(NamedTuple):
    name: str
    status: str  # on, off or failed
    reason: str


class Stack(NamedTuple):
    taken_at: int = 0
    frames: tuple[Frame, ...] = ()


def decode(text: bytes) -> dict[str, Any]:
    try:
        return _mapping(json.loads(text))
    except RecursionError:
        raise ValueError("a note is nested too deeply") from None


def identity(note: dict[str, Any]) -> Identity:
    world_size = _integer(note.get("world_size", 1), 1, MAX_RANKS)
    local_rank = note.get("local_rank")
    shapes = _mapping(note.get("shapes", {}))
    return Identity(
        pid=_integer(note.get("pid"), 1, 2**31),
        start_ticks=_integer(note.get("start_ticks")),
        pid_namespace=_integer(note.get("pid_namespace")),
        host=_text(note.get("host"), 64),
        rank=_integer(note.get("rank", 0), 0, world_size - 1),
        local_rank=None if local_rank is None else _integer(local_rank, -1, MAX_RANKS),
        world_size=world_size,
        gpu_uuid=_text(note.get("gpu_uuid"), 64),
        run_id=_text(note.get("run_id"), 64),
        hang_after=_duration(_text(note.get("hang_after"), 32)),
        exception=_text(note.get("exception"), 96),
        workload=_workload(note.get("workload")),
        joined=_text(note.get("joined"), 16),
        session_at=_integer(note.get("session_at", 0), layout.UNKNOWN),
        out_of_memory=_text(note.get("out_of_memory"), 16),
        dead_worker=_dead_worker(note.get("dead_worker")),
        shapes_at_step=_integer(shapes.get("steps", 0)),
        shapes=tuple(map(_shape, _rows(shapes.get("rows", []), layout.MAX_STEP_SHAPES))),
    )


def _dead_worker(value: object) -> DeadWorker | None:
    if value is None:
        return None
    row = _mapping(value)
    signal, code = (
        None if row.get(k) is None else _integer(row[k], 0, 999) for k in ("signal", "code")
    )
    return DeadWorker(_integer(row.get("pid"), 0, 2**31), signal, code)


def _shape(row: object) -> StepShape:
    batches, forward, collectives, steps, last = (_integer(n, 0, 2**62) for n in _rows(row, 5))
    return StepShape(batches, forward, collectives, steps, last)


def membership(note: dict[str, Any]) -> Membership:
    roster = note.get("roster") or ""
    if not isinstance(roster, str):
        raise ValueError("the roster is not text")
    return Membership(
        job_id=_text(note.get("job_id"), 96),
        attempt=_integer(note.get("attempt", 0), 0, 2**32),
        error=_text(note.get("error"), 256),
        roster=base64.b64decode(roster, validate=True),
    )


def catalogue(note: dict[str, Any]) -> Catalogue:
    groups = tuple(_group(_mapping(row)) for row in _rows(note.get("groups"), layout.MAX_GROUPS))
    devices = _rows(note.get("devices"), layout.MAX_DEVICES)
    series = _rows(note.get("series"), layout.MAX_SERIES)
    signals = _rows(note.get("signals", []), layout.MAX_SIGNALS)
    return Catalogue(
        groups,
        tuple(_text(_mapping(row).get("uuid"), 64) for row in devices),
        tuple(_series(_mapping(row), groups) for row in series),
        tuple(_text(_mapping(row).get("name"), 64) for row in signals),
    )


def parts(note: dict[str, Any]) -> tuple[Part, ...]:
    found = {}
    for name, value in _rows(list(note.items()), MAX_PARTS):
        entry = _mapping(value)
        if entry.get("status") not in ("on", "off", "failed"):
            raise ValueError("a part has an unknown status")
        part = Part(_text(name, 32), entry["status"], _text(entry.get("reason"), 160))
        found[part.name] = part
    return tuple(found.values())


def stack(note: dict[str, Any]) -> Stack:
    rows = _rows(note.get("frames"), layout.STACK.words)[:MAX_FRAMES]
    frames = (_rows(row, 3) for row in rows)
    return Stack(
        _integer(note.get("at")),
        tuple(
            Frame(_text(file, 256), _integer(line or 0, -1, 2**31), _text(function, 128))
            for file, line, function in frames
        ),
    )


def _group(row: dict[str, Any]) -> ProcessGroup:
    runs = []
    for run in _rows(row.get("ranks"), layout.CATALOGUE.words):
        start, stop, step = (_integer(number, 0, MAX_RANKS) for number in _rows(run, 3))
        runs.append(range(start, stop, step))
    return ProcessGroup(
        name=_text(row.get("name"), 64),
        label=_text(row.get("label"), 64),
        backend=_text(row.get("backend"), 32),
        size=min(max(sum(map(len, runs)), 1), MAX_RANKS),
        first_rank=min((run.start for run in runs), default=0),
        spacing=runs[0].step if len(runs) == 1 else 0,
    )


def _series(row: dict[str, Any], groups: tuple[ProcessGroup, ...]) -> SeriesKey:
    kind = _text(row.get("kind"), 32)
    if kind == COLLECTIVE:
        slot = _integer(row.get("group"), layout.UNKNOWN, len(groups) - 1)
        op = _text(row.get("op"), 32)
        if slot == layout.UNKNOWN:  # A group past the page's limit.
            return SeriesKey(kind, op)
        return SeriesKey(kind, op, groups[slot].backend, groups[slot].name)
    return SeriesKey(kind, method=_text(row.get("method"), 32) if kind == LAUNCH else "")


def _workload(value: object) -> Workload | None:
    if value is None:
        return None
    said = _mapping(value)
    return Workload(*(_text(said.get(key), 128) for key in ("kind", "id", "name", "account")))


def _duration(text: str) -> float | None:
    try:
        return parse_duration(text) or None
    except ValueError:  # `auto`, or a user's typo, which is no reason to hide the rank.
        return None


def _mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected an object in a note")
    return value


def _rows(value: object, limit: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > limit:
        raise ValueError(f"expected a list of at most {limit} in a note")
    return value


def _integer(value: object, lowest: int = 0, highest: int = 2**63) -> int:
    if type(value) is not int or not lowest <= value <= highest:
        raise ValueError(f"expected a number from {lowest} to {highest} in a note")
    return value


def _text(value: object, limit: int) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError("expected text in a note")
    return printable(value or "", limit)
