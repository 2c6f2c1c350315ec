"""What the node's hardware says about a rank, as far as it can explain a verdict."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuvitals.jobs.verdicts.hardware import LEAD_SECONDS, weight
from gpuvitals.jobs.verdicts.state import MAX_LINK_FAULTS, LinkFault, RankState
from gpuvitals.util.procfs import process_file

if TYPE_CHECKING:
    from gpuvitals.devices.model import Device
    from gpuvitals.jobs.model import Rank
    from gpuvitals.jobs.pages.watched import Moment
    from gpuvitals.node.model import LinkEvent, Node

_ALLOWED_CPUS = re.compile(rb"^Cpus_allowed_list:\s*(\S+)$", re.MULTILINE)
_CPU_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


def with_links(
    rank: Rank, node: Node | None, devices: Sequence[Device], procfs: str, now: Moment
) -> Rank:
    """Returns the rank with the worst of the recent trouble on the links that it uses."""
    if node is None:
        return rank
    state = rank.state
    running_for = now.unix - rank.started_at
    faults = [
        *(
            fault
            for event in node.events
            if not event.gpus or state.gpu_uuid in event.gpus
            for fault in _dated(event, state, running_for, now.monotonic)
        ),
        *_distant_cpus(state, node, devices, procfs),
    ]
    if not faults:
        return rank
    worst = tuple(sorted(faults, key=weight)[:MAX_LINK_FAULTS])
    return dataclasses.replace(rank, state=replace(state, links=worst))


def aged_fault(fault: LinkFault, age: float) -> LinkFault:
    """A peer's fault, `age` seconds after its report. One that was lasting is taken to last."""
    began = None if fault.began_seconds is None else fault.began_seconds + age
    ended = fault.ended_seconds and fault.ended_seconds + age
    return replace(fault, began_seconds=began, ended_seconds=ended)


def parse_cpus(text: str) -> list[range]:
    """Reads a list such as 0-31,64-95. Anything else is no CPU."""
    parts = [_CPU_RANGE.fullmatch(part) for part in text.split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    return ranges if len(ranges) == len(parts) else []


def _dated(
    event: LinkEvent, rank: RankState, running_for: float, now: float
) -> Iterator[LinkFault]:
    began = None if event.began_at is None else max(now - event.began_at, 0.0)
    ended = 0.0 if event.ended_at is None else max(now - event.ended_at, 0.0)
    if ended > min(rank.idle_seconds + LEAD_SECONDS, running_for):
        return
    if began is not None and began < (rank.ended_seconds or 0.0) - LEAD_SECONDS:
        return  # It came after the rank had ended.
    if event.ended_at is None and began is not None and began > running_for:
        began = None  # The job has never known the link to be otherwise.
    yield LinkFault(
        event.kind, event.component, event.what, began, ended, event.errors, event.between_nodes
    )


def _distant_cpus(
    rank: RankState, node: Node, devices: Sequence[Device], procfs: str
) -> Iterator[LinkFault]:
    address = next((d.pci_bus_id for d in devices if d.uuid and d.uuid == rank.gpu_uuid), "")
    gpu = node.pci.get(address)
    if (
        gpu is None
        or gpu.numa_node is None
        or rank.ended
        or not (near := parse_cpus(gpu.local_cpus))
    ):
        return
    found = _ALLOWED_CPUS.search(process_file(rank.pid, "status", procfs))
    allowed = found[1].decode(errors="replace") if found else ""
    ours = parse_cpus(allowed)
    if ours and not any(a.start < b.stop and b.start < a.stop for a in ours for b in near):
        what = (
            f"is on NUMA node {gpu.numa_node} (CPUs {gpu.local_cpus:.64}), and rank {rank.rank} "
            f"may run only on CPUs {allowed:.64}"
        )
        yield LinkFault("numa", f"GPU {rank.gpu}", what)
