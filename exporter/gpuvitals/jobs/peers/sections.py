"""Divides a large job's nodes into sections, each of which speaks to the gatherer by one relay.

A relay only saves requests. It passes on what its members said, and the gatherer asks any node
itself for which no relay has a fresh answer. So nodes need not agree on the sections.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuvitals.probe.formats.roster import Node

CANDIDATES = 8  # Only so many nodes may gather, so that a broken network costs linear traffic too.
_DIRECT_NODES, _DIRECT_RANKS = 64, 256  # A job needs more than both to have relays.
_SECTION_NODES, _SECTION_RANKS = 32, 256


class Section(NamedTuple):
    relay: Node
    members: tuple[Node, ...]

    @property
    def ranks(self) -> list[int]:
        return [rank for node in (self.relay, *self.members) for rank in node.ranks]


def sections_of(nodes: Sequence[Node]) -> tuple[Section, ...]:
    """The nodes that may gather are in no section."""
    if len(nodes) <= _DIRECT_NODES or sum(len(node.ranks) for node in nodes) <= _DIRECT_RANKS:
        return ()
    runs: list[list[Node]] = [[]]
    ranks = 0
    for node in nodes[CANDIDATES:]:
        if len(runs[-1]) == _SECTION_NODES or ranks + len(node.ranks) > _SECTION_RANKS:
            runs.append([])
            ranks = 0
        runs[-1].append(node)
        ranks += len(node.ranks)
    return tuple(Section(run[0], tuple(run[1:])) for run in runs if len(run) > 1)
