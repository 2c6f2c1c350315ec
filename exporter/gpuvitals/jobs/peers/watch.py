"""Follows one attempt of one job: its roster, its peers and its verdict.

The node with the lowest rank whose exporter answers is the gatherer: it asks every other node,
and every other node asks only it. So a round takes two requests for each node.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import structs

from gpuvitals.jobs.efficiency.meter import EfficiencyMeter
from gpuvitals.jobs.efficiency.model import Efficiency
from gpuvitals.jobs.peers.model import Gap, JobView, LocalJob, Problem, gaps
from gpuvitals.jobs.peers.peer import Peer, claim_due
from gpuvitals.jobs.peers.relays import Relays
from gpuvitals.jobs.peers.sections import CANDIDATES
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.losses.costs import CostLog
from gpuvitals.jobs.verdicts.losses.ledger import CurrentLosses, Ledger
from gpuvitals.jobs.verdicts.model import Judgement, Loss, Verdict
from gpuvitals.jobs.verdicts.pace import StepStatsTracker
from gpuvitals.jobs.verdicts.places import wanting_profiles
from gpuvitals.jobs.verdicts.profiles import ProfileTracker
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.probe.formats import roster
from gpuvitals.probe.rendezvous.addresses import network_id
from gpuvitals.settings import Settings

if TYPE_CHECKING:
    from gpuvitals.jobs.peers.fetcher import Fetcher
    from gpuvitals.jobs.peers.report import Report

_JUDGE_IN_SAMPLE_UP_TO = 256  # A job with more ranks is judged on another thread.
_ASK_AT = 0.75  # Peers are asked this far into the interval, so that their answers are fresh.
# A large job's gatherer makes some thirty records for each rank in a round, and frees them in the
# next. With Python's own thresholds, the garbage collector would visit them again and again.
_GC_THRESHOLD_PER_RANK = 64
_USUAL_GC_THRESHOLD = gc.get_threshold()[0]
_ASKING = Judgement(Verdict("starting", "asking the job's other nodes"))


class JobWatch:
    def __init__(
        self, job: LocalJob, settings: Settings, rules: Rules, fetcher: Callable[[], Fetcher]
    ) -> None:
        self._settings, self._new_fetcher = settings, fetcher
        self._own_fetcher: Fetcher | None = None
        self._job = job
        self._rules = replace(
            rules,
            hang_after=job.hang_after or settings.job_hang_after,
            settle_seconds=rules.settle_seconds * max(settings.sample_interval, 1.0),
        )
        self._trackers: dict[int, StepStatsTracker] = {}
        self._costs: dict[int, CostLog] = {}
        self._ledger = Ledger(self._rules)  # Only the thread that judges may touch it.
        self._losses: Sequence[Loss] = ()
        self._earlier_losses: Sequence[Loss] = ()
        self._profiles: dict[int, ProfileTracker] = {}
        self._rosters: frozenset[bytes] = frozenset()
        self._roster = roster.Roster()
        self._bad_rosters = 0
        self._peers: dict[roster.Node, Peer] = {}
        self._relays = Relays({}, ())
        self._relays_verdict = False
        self._settle_seconds = self._rules.settle_seconds
        self._loopback_network = _shared_network(job.ranks, settings.procfs)
        self._result: tuple[Judgement, tuple[RankState, ...], tuple[Gap, ...]] = (_ASKING, (), ())
        self._meter = EfficiencyMeter(settings.latency_window)
        self._gatherers_efficiency: Efficiency | None = None
        self._final: Verdict | None = None  # From an exporter that saw the job end.
        self._judging = False
        self._gatherer = False
        self._lost_seconds = 0.0
        self._accounted_until: float | None = None
        self._was_hung = self._was_healthy = False

    def is_for(self, job: LocalJob) -> bool:
        """Returns False after a restart, and for a later job that came by the same id."""
        pids = {rank.rank: rank.pid for rank in self._job.ranks if rank.pid}
        same = all(pids.get(rank.rank, rank.pid) == rank.pid for rank in job.ranks if rank.pid)
        return same and (job.attempt, job.world_size) == (self._job.attempt, self._job.world_size)

    def update(self, job: LocalJob, now: float) -> JobView:
        self._job = job
        local = tuple(self._with_stats(rank, now) for rank in job.ranks)
        local = self._with_profiles(local)
        self._read_rosters(job)
        own = {rank.rank for rank in local}
        peers = [peer for node, peer in self._peers.items() if own.isdisjoint(node.ranks)]
        asked = self._follow_relay(peers, min(own), now)
        if self._gatherer:
            self._gather(local, peers, now)
        self._ask(asked, min(own), now)
        judgement, remote, missing = self._result
        self._count_lost_time(judgement.verdict, local, now)
        # Every node keeps the account, so that any can take over as the gatherer.
        state = judgement.verdict.state
        efficiency = self._meter.update((*local, *remote), job.world_size, state, now)
        return JobView(
            verdict=self._final or judgement.verdict,
            gatherer=self._gatherer,
            attempt=job.attempt,
            local=local,
            remote=remote,
            lateness=judgement.lateness,
            losses=tuple(self._losses),
            efficiency=self._gatherers_efficiency or efficiency,
            nodes=self._roster.nodes,
            sections=self._relays.sections,
            member_reports=self._relays.member_reports if self._relays.own_members else None,
            relays_verdict=self._relays_verdict,
            missing=missing,
            lost_gpu_seconds=self._lost_seconds,
            dropped={
                "store": self._roster.dropped + self._bad_rosters,
                "peer": sum(peer.dropped for peer in peers),
                "address": sum(peer.forbidden for peer in peers),
            },
            made_at=now,
            rendezvous_error=job.rendezvous_error,
            loopback_network=self._loopback_network,
        )

    def carry_on_verdict(self, verdict: Verdict, is_final: bool) -> None:
        """Takes an earlier exporter's last verdict on a job that has ended since."""
        if all(rank.ended for rank in self._job.ranks):
            self._result = (Judgement(verdict), *self._result[1:])
            self._final = verdict if is_final else None

    def carry_on_losses(self, losses: Sequence[Loss]) -> None:
        """Starts from the totals of an earlier account of this attempt."""
        self._earlier_losses = losses

    def carry_on_times(self, time_seconds: Mapping[str, float]) -> None:
        """Takes an earlier exporter's figures. The ranks' own clocks cover the time since."""
        self._meter.account.carry_on(time_seconds)

    def close(self) -> None:
        if self._relays.sections:  # Any other large job raises it again in its next round.
            gc.set_threshold(_USUAL_GC_THRESHOLD)
        if self._own_fetcher:
            self._own_fetcher.close()

    def _fetcher(self) -> Fetcher:
        self._own_fetcher = self._own_fetcher or self._new_fetcher()
        return self._own_fetcher

    def _with_stats(self, rank: RankState, now: float) -> RankState:
        if rank.rank not in self._trackers:
            self._trackers[rank.rank] = StepStatsTracker(self._rules)
            self._costs[rank.rank] = CostLog(self._job.world_size, self._settings.sample_interval)
        tracker, job = self._trackers[rank.rank], self._job
        records, totals = job.steps.get(rank.rank, ()), job.totals.get(rank.rank)
        return structs.replace(
            rank,
            pace=tracker.update(now, records, job.strides.get(rank.rank, 1)),
            longest_pause_seconds=_longest_pause(rank, tracker),
            costs=self._costs[rank.rank].update(now, totals, records, rank.gpu_busy_ratio),
        )

    def _with_profiles(self, local: tuple[RankState, ...]) -> tuple[RankState, ...]:
        """Profiles are large, so a rank has one only if the last verdict called for it."""
        for number, batches in self._job.batches.items():
            if number not in self._profiles:
                self._profiles[number] = ProfileTracker(self._rules.warm_up_steps)
            self._profiles[number].add(batches)
        wanted = wanting_profiles(self._result[0].verdict, self._job.batches)
        return tuple(
            structs.replace(r, profile=self._profiles[r.rank].profile()) if r.rank in wanted else r
            for r in local
        )

    def _read_rosters(self, job: LocalJob) -> None:
        """Ranks read the store at different moments, so the fullest roster is the newest.

        Of two as full, the later one counts: a candidate may have stood in the wrong place.
        """
        rosters = frozenset(data for data in job.rosters if data)
        if rosters == self._rosters:
            return
        for data in rosters - self._rosters:
            try:
                found = roster.decode(data, job.world_size)
            except ValueError:
                self._bad_rosters += 1
            else:
                self._roster = max(found, self._roster, key=lambda r: (r.size, r.dropped))
        self._rosters = rosters
        interval = self._settings.sample_interval
        self._peers = {n: self._peers.get(n) or Peer(n, interval) for n in self._roster.nodes}
        self._relays = Relays(self._peers, [rank.rank for rank in job.ranks])
        relaying = max(interval, 1.0) if self._relays.sections else 0.0
        self._rules = replace(self._rules, settle_seconds=self._settle_seconds + relaying)

    def _follow_relay(self, peers: list[Peer], own_rank: int, now: float) -> list[Peer]:
        """Takes the verdict from this node's relay, or else as usual. Returns the peers to ask."""
        relay = self._relays.own_relay
        if relay is None:
            members = [peer for peer in self._relays.own_members if not peer.done]
            return [*self._follow(peers, own_rank, now), *members]
        report = relay.relayed_verdict(now)
        if report is None and (relay.problem or relay.report(now)):
            return [relay, *self._follow(peers, own_rank, now)]
        self._gatherer, self._gatherers_efficiency = False, None
        self._take(report)
        if relay.problem:  # The gatherer's answer is then at hand when the relay's expires.
            return [relay, peers[0]]
        for peer in peers[:CANDIDATES]:
            peer.forget()
        return [relay]

    def _follow(self, peers: list[Peer], own_rank: int, now: float) -> list[Peer]:
        """Takes the gatherer's verdict, or becomes the gatherer. Returns the peers to ask."""
        lower = [peer for peer in peers[:CANDIDATES] if peer.node.ranks[0] < own_rank]
        leader = next((peer for peer in lower if not peer.failed(now)), None)
        self._gatherer, self._gatherers_efficiency = leader is None, None
        if leader is None:
            self._relays_verdict = False
            if len(lower) >= CANDIDATES:
                return lower
            return self._relays.for_gatherer([p for p in peers if not p.done or p in lower])
        report = leader.report(now)
        self._relays_verdict = bool(self._relays.own_members) and (not report or report.for_section)
        self._take(report)
        return lower[: lower.index(leader) + 1]

    def _take(self, report: Report | None) -> None:
        if report:
            if report.efficiency.time_seconds:  # An older exporter has none.
                self._gatherers_efficiency = report.efficiency
            self._result = (Judgement(report.verdict, dict(report.lateness)), (), report.missing)
            self._losses = self._earlier_losses = report.losses or self._losses
        elif self._result[0].verdict.state not in ("failed", "cancelled", "finished"):
            self._result = (_ASKING, (), ())

    def _gather(self, local: tuple[RankState, ...], peers: list[Peer], now: float) -> None:
        threshold = _GC_THRESHOLD_PER_RANK * self._job.world_size
        if self._relays.sections and gc.get_threshold()[0] < threshold:
            gc.set_threshold(threshold)
        if self._job.world_size <= _JUDGE_IN_SAMPLE_UP_TO:
            self._judge(local, peers, now)
        elif not self._judging:
            self._judging = True
            self._fetcher().in_own_thread(partial(self._judge, local, peers, now))

    def _judge(self, local: tuple[RankState, ...], peers: list[Peer], now: float) -> None:
        try:
            job, previous = self._job, self._result[0].verdict
            remote = tuple(chain.from_iterable([peer.ranks(now) for peer in peers]))
            seen = {rank.rank for rank in (*local, *remote)}
            vanished = {n for peer in peers if peer.vanished(now) for n in peer.node.ranks} - seen
            ranks, stall = (*local, *remote), self._result[0].stall
            losses = self._account(ranks, previous, now)
            judgement = judge(
                ranks,
                job.world_size,
                self._rules,
                previous,
                vanished,
                stall,
                self._unarrived(seen),
                losses,
            )
            if _is_settled(previous) and len(seen) < job.world_size and all(r.ended for r in local):
                judgement = Judgement(previous)  # Exporters leave with a job, but this stands.
            problems = {peer.node: peer.problem or _unheard(peer, now) for peer in peers}
            missing = gaps(job.world_size, seen, self._roster.nodes, problems, job.rendezvous_error)
            self._result = (judgement, remote, missing)
        finally:
            self._judging = False

    def _unarrived(self, seen: set[int]) -> tuple[int, ...]:
        """The ranks that are out of sight and have surely not come to the job's store."""
        size = self._job.world_size
        if len(seen) >= size or self._roster.size >= size:
            return ()
        listed = {rank for node in self._roster.nodes for rank in node.ranks}
        unseen = tuple(rank for rank in range(size) if rank not in seen and rank not in listed)
        # With no store to ask, any of several unseen ranks may be waiting like those in sight.
        return unseen if (listed and not self._roster.dropped) or len(unseen) == 1 else ()

    def _account(self, ranks: Sequence[RankState], previous: Verdict, now: float) -> CurrentLosses:
        earlier, self._earlier_losses = self._earlier_losses, ()
        self._ledger.carry_on(earlier)
        if len(ranks) == self._job.world_size:  # A rank out of sight might be the late one.
            self._ledger.update(sorted(ranks, key=lambda rank: rank.rank), previous, now)
        self._losses = self._ledger.losses()
        return self._ledger.current(now)

    def _ask(self, peers: Sequence[Peer], own_rank: int, now: float) -> None:
        if due := claim_due(peers, now):
            from gpuvitals.jobs.peers.fetcher import Question

            fetcher = self._fetcher()
            job = self._job
            question = Question(job.job_id, job.attempt, own_rank, self._loopback_network)
            of_section = question._replace(section=True)
            tasks: list[Callable[[], None]] = [
                partial(p.refresh, fetcher, of_section if self._is_for_section(p) else question)
                for p in due
            ]
            fetcher.later(_ASK_AT * self._settings.sample_interval, tasks)

    def _is_for_section(self, peer: Peer) -> bool:
        """Whether the request is a relay's to the gatherer, or the gatherer's to a relay."""
        members = self._relays.own_members
        return peer not in members if members else bool(peer.members)

    def _count_lost_time(self, verdict: Verdict, local: tuple[RankState, ...], now: float) -> None:
        live = [rank for rank in local if not rank.ended]
        elapsed = 0.0 if self._accounted_until is None else now - self._accounted_until
        if self._was_healthy:  # It may have been left unread, for as long as it stayed so.
            elapsed = min(elapsed, self._settings.sample_interval)
        hung, self._was_healthy = verdict.state == "hung", verdict.state == "healthy"
        if hung and not self._was_hung:  # The wait for the threshold was lost too.
            elapsed = min((rank.idle_seconds for rank in live), default=0.0)
        self._was_hung = hung or (self._was_hung and all(r.idle_seconds > elapsed for r in live))
        self._accounted_until = now
        gpus = {rank.gpu_uuid or rank.rank for rank in live}
        self._lost_seconds += elapsed * (verdict.lost_ratio or 0.0) * len(gpus)


def _longest_pause(rank: RankState, tracker: StepStatsTracker) -> float:
    """Work ends a pause as progress does. The probe also knows those from before we started."""
    quiet = structs.replace(rank, idle_seconds=min([rank.idle_seconds, *rank.work_ages.values()]))
    return max(tracker.longest_pause(quiet), rank.signals.get("longest_pause_seconds", 0.0))


def _is_settled(verdict: Verdict) -> bool:
    return verdict.state == "failed" and bool(verdict.ranks) and verdict.lost_ratio is None


def _unheard(peer: Peer, now: float) -> Problem | None:
    if peer.report(now):
        return None
    return Problem("unheard", "it has not been heard from yet", "wait, or ask the job's first node")


def _shared_network(ranks: Sequence[RankState], procfs: str) -> str | None:
    """The kernel, not the page, says whether the job's loopback is ours."""
    for rank in ranks:
        try:
            if os.readlink(f"{procfs}/{rank.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                return network_id() or None
        except OSError:
            continue
    return None
