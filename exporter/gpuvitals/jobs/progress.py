"""What verdicts need of a page: where the rank is, and how its last steps went."""

from __future__ import annotations

from gpuvitals.jobs.pages.reader import Contents
from gpuvitals.jobs.verdicts.state import Frame, GroupState, GroupStep, StepRecord
from gpuvitals.probe.formats.layout import OPS, Group, Header, Phase, TimedStep

_PHASES: dict[int, str] = {
    Phase.STARTING: "starting",
    Phase.COMPUTE: "compute",
    Phase.LOADER: "dataloader",
    Phase.COLLECTIVE: "collective",
    Phase.OPTIMIZER: "optimizer",
    Phase.EXITED: "exited",
}


def known(word: int) -> int | None:
    return word if word >= 0 else None


def phase(contents: Contents) -> str:
    return _PHASES.get(contents.header[Header.PHASE], "unknown")


def stack(contents: Contents) -> tuple[Frame, ...]:
    """Empty if the rank has moved since the stack was taken."""
    taken = contents.text.stack
    return taken.frames if taken.taken_at >= contents.header[Header.PROGRESS_AT] else ()


def groups(contents: Contents) -> tuple[GroupState, ...]:
    states = {}  # Of two with one name, the later replaced the earlier.
    for group, row in contents.group_rows():
        op = row[Group.LAST_OP]
        describes_last = 0 <= op < len(OPS) and row[Group.LAST_NUMBER] == row[Group.ENQUEUED]
        oldest_op = row[Group.OLDEST_OP]
        describes_oldest = (
            0 <= oldest_op < len(OPS) and row[Group.OLDEST_NUMBER] == row[Group.COMPLETED] + 1
        )
        states[group.name] = GroupState(
            name=group.name,
            size=group.size,
            enqueued=max(row[Group.ENQUEUED], 0),
            completed=known(row[Group.COMPLETED]),
            started=known(row[Group.STARTED]),
            first_rank=group.first_rank,
            spacing=group.spacing,
            label=group.label,
            transfers=max(row[Group.TRANSFERS], 0),
            last_op=OPS[op] if describes_last else "",
            last_bytes=known(row[Group.LAST_BYTES]) if describes_last else None,
            at_step_end=known(row[Group.AT_STEP_END]),
            pending=row[Group.PENDING] > 0,
            oldest_op=OPS[oldest_op] if describes_oldest else "",
            oldest_bytes=known(row[Group.OLDEST_BYTES]) if describes_oldest else None,
        )
    return tuple(states.values())


def step_record(contents: Contents, step: TimedStep) -> StepRecord:
    groups = contents.text.catalogue.groups
    return StepRecord(
        step.number,
        step.duration / 1e9,
        step.loader_wait / 1e9,
        step.collective_time / 1e9,
        {groups[slot].name: GroupStep(ns / 1e9, size) for slot, (ns, size) in step.groups.items()},
        in_graphs=step.graph_time > 0,
    )
