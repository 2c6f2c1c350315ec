"""What is known about one other node of a job."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuvitals.jobs.peers.links import aged_fault
from gpuvitals.jobs.peers.model import MemberReport, Problem
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.probe.formats.roster import Node

if TYPE_CHECKING:
    from gpuvitals.jobs.peers.fetcher import Fetcher, Question
    from gpuvitals.jobs.peers.report import Report

_EAGER_RETRIES = 10
_RETRY_SECONDS = 5.0
_SILENT_AT_ONCE = 8  # Each holds one of the fetcher's threads until its timeout.
_GRACE_SAMPLES = 4  # A report outlives this many samples of failed requests...
_MAX_AGE_SAMPLES = 60  # ...and this many of a slow round over thousands of nodes.
_STALE = Problem("stale", "its exporter has stopped sampling", "restart gpuvitals on that node")


class Peer:
    """`refresh` runs on the fetcher's threads, and the rest on the sampler's."""

    def __init__(self, node: Node, interval: float) -> None:
        self.node = node
        self.problem: Problem | None = None
        self.dropped = 0
        self.forbidden = False
        self._interval = max(interval, 1.0)
        self._latest: tuple[Report, float] | None = None  # with the time of its sample
        self.busy = False
        self._failures = 0
        self.retry_at = 0.0
        self.members: Mapping[int, Peer] = {}  # Of a relay, by their first ranks.
        self._spoke_for: Sequence[Peer] | None = None

    @property
    def done(self) -> bool:
        """Whether all its ranks have ended, so that it has nothing more to tell."""
        ranks = self._latest[0].ranks if self._latest else ()
        return sum(rank.ended for rank in ranks) == len(self.node.ranks)

    def refresh(self, fetcher: Fetcher, question: Question) -> None:
        from gpuvitals.jobs.peers import relayed
        from gpuvitals.jobs.peers.fetcher import PeerError

        try:
            report, value = fetcher.ask(self.node, question)
            now = time.monotonic()
            self._latest = (report, now - report.age)
            if question.section:
                heard = self._hand_out(relayed.decode(value), now)
                self._spoke_for = heard if self._is_fresh(report.age) else ()
            self._failures = 0
            self.problem = _STALE if report.age > _MAX_AGE_SAMPLES * self._interval / 2 else None
        except PeerError as error:
            self.problem = error.problem
            self.dropped += error.problem.kind == "garbage"
            self.forbidden |= error.problem.kind in ("forbidden", "loopback")
            self._failures += 1
            self.retry_at = time.monotonic() + _RETRY_SECONDS * (self._failures > _EAGER_RETRIES)
        finally:
            self.busy = False

    def _hand_out(self, reports: Iterable[MemberReport], now: float) -> list[Peer]:
        """Gives a relay's members their reports. Returns those that need not be asked."""
        members = self.members
        return [
            member
            for report in reports
            if (member := members.get(report.first_rank)) and member._take(report, now)
        ]

    def _take(self, relayed: MemberReport, now: float) -> bool:
        from gpuvitals.jobs.peers.report import Report

        if relayed.ranks is None:  # The relay is still waiting for its first answer.
            return not relayed.doubtful
        by_number = {rank.rank: rank for rank in relayed.ranks}
        ranks = tuple(by_number[number] for number in self.node.ranks if number in by_number)
        if len(ranks) < len(relayed.ranks):  # The relay has another roster, or is not honest.
            return False
        if self._latest is None or now - relayed.age > self._latest[1]:
            self._latest = (Report(ranks), now - relayed.age)
        if not relayed.doubtful:
            self.problem, self._failures, self.retry_at = None, 0, 0.0
        return not relayed.doubtful

    def speaks_for(self) -> Iterable[Peer]:
        """The members of this relay that need not be asked. It is trusted until it has answered."""
        if self.problem:
            return ()
        return self.members.values() if self._spoke_for is None else self._spoke_for

    def to_relay(self, now: float) -> MemberReport:
        first_rank, latest = self.node.ranks[0], self._latest
        if latest is None:
            return MemberReport(first_rank, doubtful=self.problem is not None)
        age = max(now - latest[1], 0.0)
        doubtful = self.problem is not None or not self._is_fresh(age)
        return MemberReport(first_rank, latest[0].ranks, age, doubtful)

    def relayed_verdict(self, now: float) -> Report | None:
        """The report of this node's own relay, if it stands for the gatherer's."""
        report = self.report(now)
        return report if report and report.for_section and self._is_fresh(report.age) else None

    def forget(self) -> None:
        """For a node that is no longer asked, so that its last report is not taken for new."""
        self._latest = self.problem = None

    def _is_fresh(self, age: float) -> bool:
        return age <= _GRACE_SAMPLES * self._interval

    def report(self, now: float) -> Report | None:
        """Returns the latest report, while it can stand for the present."""
        if self._latest is None:
            return None
        report, sampled_at = self._latest
        samples = _GRACE_SAMPLES if self.problem else _MAX_AGE_SAMPLES
        return report if now - sampled_at <= samples * self._interval else None

    def failed(self, now: float) -> bool:
        return self.problem is not None and self.report(now) is None

    def vanished(self, now: float) -> bool:
        return self._latest is not None and self.failed(now)

    def ranks(self, now: float) -> list[RankState]:
        """Returns the node's ranks as of now. A rank that has ended outlasts its exporter."""
        if self._latest is None:
            return []
        report, sampled_at = self._latest
        current = self.report(now) is not None
        return [_aged(rank, now - sampled_at) for rank in report.ranks if current or rank.ended]


def claim_due(peers: Sequence[Peer], now: float) -> list[Peer]:
    """Returns the peers to ask now. Requests never overlap, and silent nodes take turns."""
    due: list[Peer] = []
    silent: list[Peer] = []
    free = _SILENT_AT_ONCE
    for peer in peers:
        is_silent = peer.problem is not None and peer.problem.kind == "timeout"
        free -= is_silent and peer.busy
        if not peer.busy and now >= peer.retry_at:
            (silent if is_silent else due).append(peer)
    due += sorted(silent, key=lambda peer: peer.retry_at)[: max(free, 0)]
    for peer in due:
        peer.busy = True
    return due


def _aged(rank: RankState, age: float) -> RankState:
    if rank.links:
        rank = replace(rank, links=tuple(aged_fault(fault, age) for fault in rank.links))
    if rank.end_signal_seconds is not None:
        rank = replace(rank, end_signal_seconds=rank.end_signal_seconds + age)
    if rank.ended_seconds is not None:
        return replace(
            rank,
            idle_seconds=rank.idle_seconds + age,
            heartbeat_seconds=rank.heartbeat_seconds + age,
            ended_seconds=rank.ended_seconds + age,
        )
    # A rank that was busy when last heard of is not presumed to have been idle since.
    was_idle = rank.idle_seconds > age > 0
    return replace(rank, idle_seconds=rank.idle_seconds + age) if was_idle else rank
