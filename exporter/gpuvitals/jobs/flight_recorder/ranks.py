"""Turns a dump into the state that the rules for hangs take.

A dump has three tables. `pg_config` gives each group's members, by the group's name. `pg_status`
gives each group's numbers, by an id that only this process uses. The entries alone link the two,
and a dump may hold only the unfinished ones. A rank with nothing pending then has numbers with no
names, which `name_groups` borrows from a rank that is laid out alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, MsgspecError, Struct, convert, json
from msgspec.structs import replace

from gpuvitals.jobs.flight_recorder.dumps import Dump, Entry, GroupConfig, GroupStatus
from gpuvitals.jobs.verdicts.state import MAX_FRAMES, Count, Frame, GroupState, RankState, Stack
from gpuvitals.probe.formats.layout import OPS, rank_runs
from gpuvitals.probe.formats.roster import MAX_RANKS
from gpuvitals.util.text import printable

_Members = Annotated[list[Annotated[int, Meta(ge=0, lt=MAX_RANKS)]], Meta(max_length=MAX_RANKS)]
_Sizes = Annotated[list[Annotated[list[Count], Meta(max_length=64)]], Meta(max_length=1024)]
_PROBE_FOLDER = "gpuvitals/probe/"  # A job that was watched has its hooks on the stack.
_ELEMENT_BYTES = {
    **dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long"), 8),
}


class _Frame(Struct):
    name: str
    filename: str
    line: Count


class DumpedRank(NamedTuple):
    state: RankState  # It has only the groups whose names are known.
    world_size: int
    group_names: frozenset[str]
    layout: tuple[str, ...]  # The descriptions of its groups.
    named: dict[str, GroupState]  # By id,
    unnamed: dict[str, GroupStatus]  # and likewise.
    last_stack: Stack  # Of the last call that it made, finished or not.


def dumped_rank(rank: int, dump: Dump, shapes: dict[str, GroupState]) -> DumpedRank:
    """`shapes` remembers lists of members, since thousands of dumps repeat the same long ones."""
    entries: dict[str, list[Entry]] = {}
    for entry in dump.entries:
        entries.setdefault(str(entry.pg_id), []).append(entry)
    groups = {name: _shape(config, shapes) for name, config in dump.pg_config.items()}
    named = {}
    for key, own in entries.items():
        name, label = own[-1].process_group
        shape = groups.get(name) or GroupState("", 1, 0)
        shape = replace(
            shape, name=printable(name, 64), label=printable(label, 64).replace("undefined", "")
        )
        named[key] = _with_progress(shape, dump.pg_status.get(key), own)
    unnamed = {key: status for key, status in dump.pg_status.items() if key not in named}
    pending = [e for e in dump.entries if named[str(e.pg_id)].pending and not _is_done(e)]
    state = RankState(
        rank,
        # The rules compare completions only between GPUs, and a dump does not name its GPU.
        gpu_uuid="unnamed" * (not any(e.profiling_name.startswith("gloo:") for e in dump.entries)),
        phase="collective" if any(map(_is_pending, dump.pg_status.values())) else "compute",
        stack=_stack(pending[0]) if pending else (),
        groups=tuple(named.values()),
    )
    return DumpedRank(
        state,
        max(
            [
                rank + 1,
                *(g.first_rank + (g.size - 1) * (g.spacing or 1) + 1 for g in groups.values()),
            ]
        ),
        frozenset(groups),
        tuple(sorted(config.desc[:64] for config in dump.pg_config.values())),
        named,
        unnamed,
        _stack(dump.entries[-1]) if dump.entries else (),
    )


def name_groups(ranks: Sequence[DumpedRank]) -> list[RankState]:
    """Ranks with the same kinds of groups have made them in the same order, under the same ids."""
    known: dict[tuple[tuple[str, ...], str], dict[str, GroupState]] = {}
    for rank in ranks:
        for key, group in rank.named.items():
            if not group.transfers:
                known.setdefault((rank.layout, key), {})[group.name] = group
    states = []
    for rank in ranks:
        borrowed = []
        for key, status in rank.unnamed.items():
            peers = known.get((rank.layout, key), {})
            fitting = [peers[n] for n in rank.group_names if n in peers and _fits(status, peers[n])]
            if len(fitting) == 1:
                borrowed.append(_with_progress(fitting[0], status, ()))
        states.append(replace(rank.state, groups=(*rank.state.groups, *borrowed)))
    return states


def _fits(status: GroupStatus, peer: GroupState) -> bool:
    return (peer.completed or 0) - 1 <= max(status.last_completed_collective, 0) <= peer.enqueued


def _shape(config: GroupConfig, shapes: dict[str, GroupState]) -> GroupState:
    if config.ranks not in shapes:
        try:
            members = set(json.decode(config.ranks, type=_Members))
        except MsgspecError as error:
            raise ValueError(f"a group's ranks are invalid: {error}") from None
        runs = rank_runs(members)
        first, spacing = min(members, default=0), runs[0][2] if len(runs) == 1 else 0
        shapes[config.ranks] = GroupState(
            "", len(members) or 1, 0, first_rank=first, spacing=spacing
        )
    return shapes[config.ranks]


def _with_progress(
    shape: GroupState, status: GroupStatus | None, entries: Sequence[Entry]
) -> GroupState:
    collectives = [entry for entry in entries if not entry.is_p2p]
    transfers = max((max(entry.p2p_seq_id, entry.is_p2p) for entry in entries), default=0)
    started = None
    if status and not transfers:
        enqueued = max(status.last_enqueued_collective, 0)
        completed = max(status.last_completed_collective, 0)
        if status.last_started_collective >= 0:
            started = max(status.last_started_collective, completed)
    else:  # The status counts sends and receives too, which differ from rank to rank.
        enqueued = max(entry.collective_seq_id for entry in entries)
        unfinished = [entry.collective_seq_id for entry in collectives if not _is_done(entry)]
        completed = max(min(unfinished) - 1, 0) if unfinished else enqueued
    by_number = {entry.collective_seq_id: entry for entry in collectives}
    last, oldest = by_number.get(enqueued), by_number.get(completed + 1)
    return replace(
        shape,
        enqueued=enqueued,
        completed=completed,
        started=started,
        transfers=transfers,
        pending=_is_pending(status) if status else not all(map(_is_done, entries)),
        last_op=_operation(last),
        last_bytes=_payload(last),
        oldest_op=_operation(oldest),
        oldest_bytes=_payload(oldest),
    )


def _is_pending(status: GroupStatus) -> bool:
    return status.last_completed_collective < status.last_enqueued_collective


def _is_done(entry: Entry) -> bool:
    """On gloo an entry never changes its state, and is only retired."""
    return entry.state == "completed" or (
        entry.retired and entry.profiling_name.startswith("gloo:")
    )


def _operation(entry: Entry | None) -> str:
    """Turns a name such as "nccl:_all_gather_base" into the probe's own."""
    name = entry.profiling_name[:64].partition(":")[2].replace("_", "") if entry else ""
    if "barrier" in name:
        return "barrier"
    return next((op for op in OPS if name.startswith(op.replace("_", ""))), "")


def _payload(entry: Entry | None) -> int | None:
    try:
        shapes = convert(entry.input_sizes, _Sizes) if entry else []
        sizes = zip(shapes, entry.input_dtypes if entry else (), strict=True)
        return (
            min(sum(math.prod(shape) * _ELEMENT_BYTES[kind] for shape, kind in sizes), 2**63 - 1)
            or None
        )
    except (MsgspecError, LookupError, TypeError, ValueError):  # Then sizes are not compared.
        return None


def _stack(entry: Entry) -> Stack:
    if not isinstance(entry.frames, list | None):
        raise ValueError("an entry's frames are not a list")
    frames = convert((entry.frames or [])[:MAX_FRAMES], list[_Frame], strict=False)
    frames = [frame for frame in frames if _PROBE_FOLDER not in frame.filename]
    return tuple(
        Frame(printable(f.filename[-256:]), f.line, printable(f.name, 128)) for f in frames
    )
