"""A large job's reports reach the gatherer through relays, and its verdict goes back by them."""

import functools
import gc
import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from msgspec import Raw, json, to_builtins
from msgspec.structs import replace

from gpuvitals.http.client import FetchError
from gpuvitals.http.server.job_routes import peer_response
from gpuvitals.http.server.messages import Request
from gpuvitals.jobs.efficiency.meter import EfficiencyMeter
from gpuvitals.jobs.peers import relayed, sections
from gpuvitals.jobs.peers.model import MemberReport
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.jobs.verdicts.causes import cpu_limits
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import Frame, RankState, Spread, StepCost, StepStats
from gpuvitals.probe.formats import roster
from gpuvitals.settings import Settings
from tests.support.large_job import DELAY, STEP, LargeJob
from tests.support.simulated_cluster import Wire

RELAY, MEMBER = 8, 10  # Nodes of the first section.


class Cluster(Wire):
    """Real watches and routes, with requests passed by hand. `stood_in` nodes have no watch."""

    def __init__(self, job, stood_in):
        super().__init__(self)
        self.job, self._stood_in, self.views = job, stood_in, {}
        self.watches = {
            index: JobWatch(job.local_job(node), Settings(), DEFAULT_RULES, lambda: self)
            for index, node in enumerate(job.nodes)
            if node not in stood_in
        }
        self.down, self.cut, self.frozen, self.released = set(), set(), set(), set()
        self.requests = Counter()  # By the node that asks, and the one that is asked.

    def rounds(self, count):
        for _ in range(count):
            self.job.advance()
            self.requests.clear()
            self.sample(self.watches.keys() - self.down - self.frozen)
        return self.views

    def sample(self, nodes):
        for index in sorted(nodes):
            job = self.job.local_job(self.job.nodes[index])
            self.views[index] = self.watches[index].update(job, self.job.now)
        self.queued.reverse()  # The gatherer asks first, which makes the news slowest.
        self.deliver()

    def asked_by(self, asker):
        return {asked for source, asked in self.requests if source == asker}

    def ask(self, node, question, detail=False):
        if node in self._stood_in and question.asking_rank:
            return self.job.report_of(node), {}
        return super().ask(node, question, detail)

    def get_from_peer(self, address, path, parse, **limits):
        index = int(address.removeprefix("node-").partition(":")[0])
        query = dict(parse_qsl(urlsplit(path).query))
        asker = int(query["rank"]) // len(self.job.nodes[0].ranks)
        self.requests[asker, index] += 1
        if index in self.down or (asker, index) in self.cut:
            raise FetchError("refused", f"no answer from {address}")
        job = SimpleNamespace(job_id="job", view=self.views[index])
        if index in self.released:  # It knows nothing of sections.
            query.pop("section", None)
        body = peer_response(job, Request("GET", "/peer", query)).body
        if index in self.released:
            body = body.replace(b'"for_section"', b'"ignored"')
        assert len(body) <= limits["max_bytes"]
        return parse(body)


@contextmanager
def running(job, stood_in=()):
    cluster, thresholds = Cluster(job, stood_in), gc.get_threshold()
    with job.clock():
        try:
            yield cluster
        finally:
            for watch in cluster.watches.values():
                watch.close()
    assert gc.get_threshold() == thresholds


@pytest.fixture
def cluster(monkeypatch):
    """Sixteen nodes of two ranks: eight that may gather, and two sections of four."""
    for name, value in {"_DIRECT_NODES": 8, "_DIRECT_RANKS": 8, "_SECTION_NODES": 4}.items():
        monkeypatch.setattr(sections, name, value)
    with running(LargeJob(16, 2, late=2 * MEMBER)) as cluster:
        cluster.rounds(5)
        yield cluster


def assert_all_know_the_straggler(cluster):
    for index in cluster.watches.keys() - cluster.down - cluster.frozen:
        verdict = cluster.views[index].verdict
        assert (verdict.ranks, verdict.cause) == ((2 * MEMBER,), "dataloader"), index
    assert cluster.views[MEMBER].lateness[2 * MEMBER] == pytest.approx(DELAY, rel=0.05)


def missing(view):
    return [rank for gap in view.missing for rank in gap.ranks]


@pytest.mark.parametrize(("nodes", "ranks_per_node"), [(256, 1), (32, 8), (64, 8)])
def test_a_small_job_has_no_relays(nodes, ranks_per_node):
    assert sections.sections_of(LargeJob(nodes, ranks_per_node, 0).nodes) == ()


def test_members_talk_only_with_their_relay_and_only_signals_are_summarised(cluster):
    assert_all_know_the_straggler(cluster)
    assert cluster.asked_by(0) == {*range(1, 8), 8, 12}
    assert (cluster.asked_by(RELAY), cluster.asked_by(MEMBER)) == ({0, 9, 10, 11}, {RELAY})
    assert cluster.requests.total() == 2 * 15
    assert [index for index, view in cluster.views.items() if view.gatherer] == [0]
    sent = cluster.views[MEMBER].local
    heard = cluster.rounds(2)[0].remote[2 * MEMBER - 2 : 2 * MEMBER]
    assert heard[0].signals is heard[1].signals
    for theirs, own in zip(heard, sent, strict=True):
        assert theirs.pace.wait_by_step() == list(own.pace.waits) != []
        assert replace(theirs, signals=own.signals, pace=own.pace) == own
        assert theirs.pace == own.pace.packed()


@pytest.mark.parametrize("fault", ["down", "frozen", "released"])
def test_a_section_does_without_a_relay_that_fails_and_returns_to_it(cluster, fault):
    getattr(cluster, fault).add(RELAY)
    for _ in range(9):
        assert set(missing(cluster.rounds(1)[0])) <= {2 * RELAY, 2 * RELAY + 1}
    assert_all_know_the_straggler(cluster)
    assert cluster.asked_by(0) >= {9, 10, 11}
    assert 0 in cluster.asked_by(MEMBER)
    getattr(cluster, fault).clear()
    assert missing(cluster.rounds(4)[0]) == []
    assert (MEMBER in cluster.asked_by(0), cluster.asked_by(MEMBER)) == (False, {RELAY})


def test_a_member_is_missing_only_if_the_gatherer_cannot_reach_it_either(cluster):
    cluster.cut, cluster.down = {(RELAY, MEMBER)}, {11}
    views = cluster.rounds(10)
    assert_all_know_the_straggler(cluster)
    assert missing(views[0]) == missing(views[MEMBER]) == [22, 23]
    assert views[0].missing[0].reason == "no answer from node-11:9477"


def test_the_next_gatherer_uses_the_relays(cluster):
    cluster.down = {0}
    assert cluster.rounds(10)[1].gatherer
    assert_all_know_the_straggler(cluster)
    assert (MEMBER in cluster.asked_by(1), cluster.asked_by(MEMBER)) == (False, {RELAY})


def test_members_ask_a_released_gatherer_themselves_for_their_lateness(cluster):
    cluster.released = {0}
    cluster.rounds(5)
    assert_all_know_the_straggler(cluster)
    assert 0 in cluster.asked_by(MEMBER)


def test_a_relay_cannot_speak_for_other_ranks(cluster, monkeypatch):
    dead = (RankState(2, "killed"), RankState(28, "killed"))
    forged = [MemberReport(first, dead) for first in (2, 2 * MEMBER, 28)]
    monkeypatch.setattr(cluster.watches[RELAY]._relays, "member_reports", lambda: forged)
    assert not any(rank.ended for rank in cluster.rounds(4)[0].remote)
    assert_all_know_the_straggler(cluster)


def test_entries_are_checked_one_by_one_and_those_that_do_not_fit_are_left_out(monkeypatch):
    good = MemberReport(0, (RankState(0, node="a"),))
    odd, long = (replace(good, ranks=(RankState(0, node=n),)) for n in ("\x1b", "a" * 999))
    bad = [Raw(b"7"), Raw(b'{"first_rank":0,"ranks":[{"rank":0,"life":"migrating"}]}')]
    body = json.encode({relayed.KEY: [*bad, *relayed.encode([good, odd, long])]})
    names = [entry.ranks[0].node for entry in relayed.decode(relayed.parse(body))]
    assert names[:2] == ["a", "\N{REPLACEMENT CHARACTER}"]
    assert len(names[2]) <= 256
    monkeypatch.setattr(relayed, "MAX_BYTES", relayed.MAX_REPORT_BYTES + 500)
    assert len(list(relayed.encode([good, long, good]))) == 2


def test_a_stack_that_neighbours_share_is_sent_once():
    usual, other = (Frame("usual.py", 1, "f"),), (Frame("other.py", 2, "g"),)
    stacks = enumerate([usual, usual, usual, (), other, other])
    sent = MemberReport(0, tuple(RankState(rank, stack=stack) for rank, stack in stacks))
    body = json.encode({relayed.KEY: list(relayed.encode([sent]))})
    assert body.count(b"usual.py") == 1
    assert list(relayed.decode(relayed.parse(body))) == [sent]


def test_a_stack_is_shared_across_nodes_and_never_taken_from_the_wrong_one():
    stacks = [(Frame(name, 1, "f"),) for name in ("first.py", "usual.py", "usual.py", "usual.py")]
    sent = [MemberReport(n, (RankState(n, stack=stack),)) for n, stack in enumerate(stacks)]
    entries = list(relayed.encode(sent))
    assert json.encode(entries).count(b"usual.py") == 1

    def heard(entries):
        return list(relayed.decode(relayed.parse(json.encode({relayed.KEY: entries}))))

    assert heard(entries) == sent
    assert heard([entries[0], Raw(b"7"), *entries[2:]]) == sent[:1]


@pytest.mark.parametrize(
    ("stands_still", "idle", "is_sent"), [(True, 60, False), (True, 1, True), (False, 60, True)]
)
def test_steps_are_left_out_only_for_a_rank_that_is_still_in_a_hang(stands_still, idle, is_sent):
    pace = StepStats(8, 1.5, 0.0, Spread(0.0, 0.0, 0.0), ((9, 0.5),))
    rank = RankState(0, idle_seconds=idle, pace=pace, costs=(StepCost(*[9] * 9),))
    entries = relayed.encode([MemberReport(0, (rank,))], stands_still)
    (member,) = relayed.decode(relayed.parse(json.encode({relayed.KEY: list(entries)})))
    (heard,) = member.ranks
    assert heard.pace.step_seconds == 1.5
    assert (bool(heard.costs), bool(heard.pace.wait_by_step())) == (is_sent, is_sent)


def through_a_relay(ranks):
    members = [MemberReport(at, tuple(ranks[at : at + 4])) for at in range(0, len(ranks), 4)]
    body = json.encode({relayed.KEY: list(relayed.encode(members))})
    return [rank for member in relayed.decode(relayed.parse(body)) for rank in member.ranks]


@pytest.mark.parametrize("seed", range(5))
def test_the_jobs_figures_are_the_same_from_summaries(seed):
    dice, meters = random.Random(seed), (EfficiencyMeter(60), EfficiencyMeter(60))
    totals = [dict.fromkeys((signal.key for signal in SIGNALS), 0.0) for _ in range(12)]
    for now in range(1, 5):
        totals = [{key: value + dice.random() for key, value in t.items()} for t in totals]
        fixed = {"first_step_seconds": 1.0, "data_parallel_size": 6.0, "cpu_wait_seconds": 0.0}
        fixed |= {"cpu_throttled_seconds": 0.0, "cpu_affinity_cpus": 8.0}
        ranks = [RankState(n, steps=now, signals=t | fixed) for n, t in enumerate(totals)]
        ranks[5].signals["cpu_wait_seconds"] = 9.0
        heard = through_a_relay(ranks)
        direct, summed = (
            to_builtins(meter.update(each, 12, "healthy", now))
            for meter, each in zip(meters, (ranks, heard), strict=True)
        )
    assert len({id(rank.signals) for rank in heard}) == 4
    assert heard[5].signals == ranks[5].signals
    assert direct["samples_per_second"] > 0
    assert summed == {key: pytest.approx(value) for key, value in direct.items()}


def test_the_evidence_about_cpus_is_the_same_between_bursts_late_in_a_job():
    usual = dict.fromkeys((signal.key for signal in SIGNALS), 36_000.0)
    usual |= {"cpu_wait_seconds": 20.0, "cpu_throttled_seconds": 0.0, "cpu_affinity_cpus": 64.0}
    own = ({}, {"cpu_throttled_seconds": 20.0, "cpu_quota_cpus": 2.0}, {"cpu_affinity_cpus": 1}, {})
    ranks = [RankState(rank, signals=usual | each) for rank, each in enumerate(own)]
    heard = through_a_relay(ranks)
    assert heard[0].signals is heard[3].signals
    assert list(cpu_limits(heard)) == list(cpu_limits(ranks))


def test_waits_that_cannot_be_packed_or_unpacked_cost_nothing_else():
    pace = StepStats(8, 1.0, 0.0, Spread(0.0, 0.0, 0.0), ((2**40, 0.5),))
    assert through_a_relay([RankState(0, pace=pace)])[0].pace == pace
    assert replace(pace, packed_waits=b"odd").wait_by_step() == pace.waits


@pytest.mark.slow
def test_a_straggler_its_loss_a_hang_and_a_death_are_named_among_16384_ranks(monkeypatch):
    monkeypatch.setattr(roster, "decode", functools.cache(roster.decode))  # It is the same for all.
    job = LargeJob(2048, 8, late=9005)
    gc.disable()  # One process holds the records of 72 exporters here.
    try:
        with running(job, job.members) as cluster:
            views, held = {}, []
            for fault in (None, "hung", "killed"):
                job.fault = fault
                job.advance()
                cluster.down = set() if fault else {0}  # At first it has no view to answer from.
                cluster.sample(cluster.watches.keys() - {0})
                if not fault:
                    cluster.sample({0})
                for request in held:
                    request()
                # It judges what it has heard. Its next requests wait for the next fault.
                cluster.views[0] = cluster.watches[0].update(job.local_job(job.nodes[0]), job.now)
                held, cluster.queued = cluster.queued, []
                views[fault] = cluster.views[0]
    finally:
        gc.enable()
    found = [(view.verdict.state, view.verdict.ranks, view.missing) for view in views.values()]
    assert found == [(state, (9005,), ()) for state in ("straggler", "hung", "failed")]
    loss = views[None].losses[0]
    assert (views[None].verdict.cause, loss.cause) == ("dataloader", "dataloader")
    assert loss.ratio == pytest.approx(DELAY / STEP, rel=0.1)
