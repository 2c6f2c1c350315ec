"""How the ranks of a job agree on its id and learn where each node's exporter is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from .target import Target, check

if TYPE_CHECKING:
    from .client import Membership, RendezvousClient

__all__ = ["check", "start"]


def start(
    rank: int,
    world_size: int,
    publish: Callable[[Membership], None],
    target: Target | None = None,
    is_rank: bool = True,
) -> RendezvousClient:
    """Meets the other ranks in the background, and calls `publish` with each result.

    `target` is for a process that has no process group yet.
    """
    from .candidate import CandidateClient  # `run` imports this package only for `check`.
    from .client import RendezvousClient

    kind = RendezvousClient if is_rank else CandidateClient
    client = kind(rank, world_size, publish, future_target=target)
    client.start()
    return client
