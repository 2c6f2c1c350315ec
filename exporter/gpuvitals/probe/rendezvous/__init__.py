"""How the ranks of a job agree on its id and learn where each node's exporter is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from .target import check

if TYPE_CHECKING:
    from .client import Membership, RendezvousClient

__all__ = ["check", "start"]


def start(rank: int, world_size: int, publish: Callable[[Membership], None]) -> RendezvousClient:
    """Meets the other ranks in the background, and calls `publish` with each result."""
    from .client import RendezvousClient  # `run` imports this package only for `check`.

    client = RendezvousClient(rank, world_size, publish)
    client.start()
    return client
