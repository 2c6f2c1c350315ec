"""A job whose ranks have not all joined the process group.

Those that have come wait in `init_process_group`. On NCCL that call can return at once, and they
wait in their first collective instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpuvitals.jobs.verdicts.blame import Blame
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from gpuvitals.jobs.verdicts.wording import also, location, names, rank_list, who

_CHECK_THE_LAUNCH = (
    "Check that every node has started its processes, with the same MASTER_ADDR, MASTER_PORT and "
    "WORLD_SIZE."
)
_CHECK_THE_NETWORK = (
    "Check that the nodes reach MASTER_ADDR and each other, and that NCCL_SOCKET_IFNAME or "
    "GLOO_SOCKET_IFNAME names the right interface."
)


def not_joined(graph: WaitGraph) -> list[RankState]:
    """Returns the ranks in sight that have yet to join, if others are waiting for them."""
    absent = [rank for rank in graph.ranks if rank.joined == "no"]
    return absent if absent and _waiting(graph) else []


def blame_the_rendezvous(
    graph: WaitGraph, complete: bool, unarrived: Sequence[int]
) -> Blame | None:
    """`unarrived` are the ranks out of sight that are known not to have come to the store."""
    waiting, absent = _waiting(graph), not_joined(graph)
    joining = [rank for rank in waiting if rank.joined == "joining"]
    # A rank that is not watched never comes to the store either. It has joined if any step is done.
    nothing_done = not any(r.steps or any(g.completed for g in r.groups) for r in graph.ranks)
    all_wait = bool(joining) or len(waiting) == len(graph.ranks)
    unseen = tuple(unarrived) if nothing_done and all_wait else ()
    if not (absent or joining or unseen):
        return None
    evidence = [f"waiting{location(waiting[0].stack)}: {names(waiting)}"]
    if unseen:
        evidence.append(
            f"no word from {rank_list(unseen)}: not started, stuck before `import torch`, "
            "or not watched"
        )
    if absent:
        first = absent[0]
        where = (
            "is stopped" if first.life == "stopped" else f"is{location(first.stack) or ' silent'}"
        )
        reason = f"{who(first)} has not joined the process group, and {where}{also(absent)}"
        advice = (
            f"See what keeps rank {first.rank} from calling init_process_group, such as a "
            "download, a lock or a file system that does not answer."
        )
        return Blame(reason, "rendezvous", advice, absent, tuple(evidence), None, unseen)
    if unseen:
        reason = f"{rank_list(unseen)} never came to join the process group"
        return Blame(reason, "rendezvous", _CHECK_THE_LAUNCH, (), tuple(evidence), None, unseen)
    if len(waiting) < len(graph.ranks):  # Others are still busy after an earlier group.
        return None
    if complete:
        reason = "every rank has called init_process_group, and they cannot connect"
        return Blame(reason, "rendezvous", _CHECK_THE_NETWORK, evidence=tuple(evidence))
    reason = "every rank in sight waits for others to join the process group"
    return Blame(reason, "rendezvous", _CHECK_THE_LAUNCH, evidence=tuple(evidence))


def _waiting(graph: WaitGraph) -> list[RankState]:
    has_come = ("joining", "yes")
    return [rank for rank in graph.ranks if rank.joined in has_come and rank.rank in graph.waiting]
