"""This node's place among a job's sections, and whom it therefore asks."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence

from gpuvitals.jobs.peers.model import MemberReport
from gpuvitals.jobs.peers.peer import Peer
from gpuvitals.jobs.peers.sections import sections_of
from gpuvitals.probe.formats.roster import Node


class Relays:
    def __init__(self, peers: Mapping[Node, Peer], own_ranks: Collection[int]) -> None:
        self.sections = sections_of(list(peers))
        self.own_relay: Peer | None = None
        self.own_members: Sequence[Peer] = ()
        self._relays: dict[Peer, Sequence[Peer]] = {}
        own = set(own_ranks)
        for peer in peers.values():
            peer.members = {}
        for section in self.sections:
            relay, members = peers[section.relay], [peers[node] for node in section.members]
            if not own.isdisjoint(section.relay.ranks):
                self.own_members = [peer for peer in members if own.isdisjoint(peer.node.ranks)]
            elif not own.isdisjoint(section.ranks):
                self.own_relay = relay
            else:
                relay.members = {peer.node.ranks[0]: peer for peer in members}
                self._relays[relay] = members

    def for_gatherer(self, wanted: Sequence[Peer]) -> list[Peer]:
        """Returns whom to ask so as to hear from all of `wanted`. The relays come first."""
        left = dict.fromkeys(wanted)
        relays = [r for r, members in self._relays.items() if any(m in left for m in members)]
        for relay in relays:
            for peer in (relay, *relay.speaks_for()):
                left.pop(peer, None)
        return [*relays, *left]

    def member_reports(self) -> list[MemberReport]:
        """Runs when the gatherer asks, so that relaying does not wait for this node's sample."""
        now = time.monotonic()
        return [peer.to_relay(now) for peer in self.own_members]
