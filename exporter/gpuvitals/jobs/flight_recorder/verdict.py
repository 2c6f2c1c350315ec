"""The verdict on a folder of dumps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import MsgspecError
from msgspec.structs import replace

from gpuvitals.jobs.flight_recorder.dumps import read_dumps
from gpuvitals.jobs.flight_recorder.ranks import DumpedRank, dumped_rank, name_groups
from gpuvitals.jobs.verdicts import hangs
from gpuvitals.jobs.verdicts.blame import Blame
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.state import GroupState, RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from gpuvitals.jobs.verdicts.wording import location, own_frame, rank_list
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

_NOTHING_PENDING = "no rank has an unfinished collective, so these dumps show no hang"
_NO_DUMP = "Read the logs of the ranks with no dump: they died first, or could not write one."
_NO_PLACE = (
    "Read what that rank does after its last collective, or rerun under `gpuvitals run` to see the "
    "line at which it is stuck."
)


class DumpedJob(NamedTuple):
    world_size: int
    verdict: Verdict
    ranks: list[RankState]
    missing: list[int]  # These ranks have no dump.


def judge_dumps(folder: str) -> DumpedJob:
    """Raises UsageError if the folder or a file in it cannot be read."""
    shapes: dict[str, GroupState] = {}
    dumped = []
    for number, dump in read_dumps(folder):
        try:
            dumped.append(dumped_rank(number, dump, shapes))
        except (ValueError, MsgspecError) as error:
            raise UsageError(
                f"the dump of rank {number} is invalid: {printable(str(error))}"
            ) from None
    ranks = name_groups(dumped)
    world_size = max(rank.world_size for rank in dumped)
    missing = sorted(set(range(world_size)) - {rank.rank for rank in ranks})
    return DumpedJob(world_size, _verdict(ranks, dumped, missing), ranks, missing)


def _verdict(ranks: list[RankState], dumped: Sequence[DumpedRank], missing: list[int]) -> Verdict:
    graph = WaitGraph(ranks)
    if not graph.waiting and not graph.absences:
        return Verdict("unknown", _NOTHING_PENDING)
    found = hangs.blame(graph, complete=not missing)
    if missing and found.cause == "unknown" and not found.culprits:
        reason = f"no dump from {rank_list(missing)}, and {found.reason}"
        found = Blame(reason, "unknown", _NO_DUMP, group=found.group, unseen=tuple(missing))
    verdict = found.verdict("hung", "", ranks, None)
    # A dump has the stack of each call, and so none for a rank that is stuck between calls.
    if found.culprits and not verdict.stack and found.cause == "compute":
        first = found.culprits[0].rank
        last = next(rank.last_stack for rank in dumped if rank.state.rank == first)
        issued = (f"rank {first} issued its last collective{location(last)}",) if last else ()
        evidence = (*verdict.evidence, *issued)
        return replace(verdict, evidence=evidence, location=own_frame(last), advice=_NO_PLACE)
    return verdict
