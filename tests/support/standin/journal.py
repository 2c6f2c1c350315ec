"""What the processes that loaded the stand-in did with it."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    pid: int
    kind: str
    gpu: int | None
    call: str


def read_events(path):
    # The last piece is empty, or a line that is still being written.
    lines = path.read_text().split("\n")[:-1]
    return [
        Event(int(pid), kind, None if gpu == "-1" else int(gpu), call)
        for pid, kind, gpu, call in (line.split(" ", 3) for line in lines)
    ]


def still_open(events, opening, closing):
    """The `opening` events of live processes that no `closing` event has matched."""
    opened = Counter(event for event in events if event.kind == opening)
    closed = Counter(event._replace(kind=opening) for event in events if event.kind == closing)
    return [event for event in (opened - closed).elements() if _alive(event.pid)]


def _alive(pid):
    try:
        status = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    return status.rpartition(") ")[2][0] not in "ZX"
