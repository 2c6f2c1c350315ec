"""How the ranks of a job agree on its id and learn where each node's exporter is."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Callable

from .target import Target, check

if TYPE_CHECKING:
    from .client import Membership, RendezvousClient

__all__ = ["check", "load", "start"]


def load() -> None:
    """Imports all that a meeting needs, which `run` has no use for. Call it on the job's thread.

    A child that the job forks while another thread imports a module can never import that module.
    """
    importlib.import_module("encodings.idna")  # The first look-up of a host would import it.
    importlib.import_module(".candidate", __package__)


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
    load()
    from .candidate import CandidateClient
    from .client import RendezvousClient

    kind = RendezvousClient if is_rank else CandidateClient
    client = kind(rank, world_size, publish, future_target=target)
    client.start()
    return client
