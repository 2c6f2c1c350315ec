import asyncio
import contextlib
import copy
import dataclasses
import json
import socket
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import fields, replace

from gpuvitals.http.server.job_routes import JobRoutes
from gpuvitals.http.server.messages import Request
from gpuvitals.jobs.peers import report
from gpuvitals.jobs.peers.coordinator import Coordinator
from gpuvitals.jobs.peers.model import MAX_GAPS, JobView
from gpuvitals.jobs.peers.watch import CANDIDATES, JobWatch
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import Frame, RankState
from gpuvitals.probe.formats import roster
from gpuvitals.probe.rendezvous.addresses import network_id
from gpuvitals.settings import Settings
from tests.support.mutations import mutations
from tests.support.rank_states import stepping
from tests.support.simulated_cluster import SETTINGS, SimulatedCluster, Wire, local_job


def test_one_node_gathers_and_every_node_learns_the_verdict_and_its_lateness():
    views = SimulatedCluster(4, late=5).rounds(3)
    assert [view.gatherer for view in views] == [True, False, False, False]
    assert {view.verdict for view in views} == {views[0].verdict}
    assert views[0].verdict.ranks == (5,)
    assert views[2].lateness == {4: 0, 5: pytest.approx(0.048)}


@pytest.mark.parametrize("nodes", [4, 32])
def test_a_round_takes_two_requests_for_each_other_node(nodes):
    cluster = SimulatedCluster(nodes)
    cluster.rounds(2)
    assert cluster.requests.total() == 2 * (nodes - 1)


def test_the_next_node_gathers_when_the_first_cannot_be_reached():
    cluster = SimulatedCluster(4, late=5)
    cluster.unreachable = {0}
    views = cluster.rounds(5)
    assert [view.gatherer for view in views[1:]] == [True, False, False]
    for view in views[1:]:
        assert view.verdict.ranks == (5,)
        assert [(gap.ranks, gap.address) for gap in view.missing] == [((0, 1), "node-0:9477")]


def test_traffic_stays_linear_when_no_node_reaches_another():
    cluster = SimulatedCluster(48)
    cluster.unreachable = set(range(48))
    views = cluster.rounds(CANDIDATES + 2)
    assert {view.verdict.state for view in views} == {"unknown"}
    assert cluster.requests.total() <= 2 * CANDIDATES * 48


def test_silent_nodes_take_turns_and_are_listed_briefly():
    cluster = SimulatedCluster(40)
    cluster.unreachable, cluster.failure = set(range(10, 40)), "timeout"
    cluster.rounds(1)
    asked = []
    for _ in range(4):
        (view, *_) = cluster.rounds(1)
        asked.append(cluster.unreachable & set(cluster.requests))
    assert [len(nodes) for nodes in asked] == [8] * 4
    assert set().union(*asked) == cluster.unreachable
    assert len(view.missing) == MAX_GAPS + 1
    assert [rank for gap in view.missing for rank in gap.ranks] == list(range(20, 80))


def test_a_peer_that_stops_answering_is_not_shown_stale():
    cluster = SimulatedCluster(2)
    assert cluster.rounds(2)[0].verdict.state == "healthy"
    cluster.unreachable = {1}
    assert cluster.rounds(2)[0].verdict.state == "healthy"  # One lost request changes nothing.
    later = time.monotonic() + 5 * SETTINGS.sample_interval
    view = cluster.watches[0].update(cluster.jobs[0], later)
    assert (view.remote, view.missing[0].ranks) == ((), (2, 3))


@pytest.mark.parametrize(
    "garbage", [None, [], {"version": 2}, {"job_id": "other"}, {"age": -1}, {"ranks": [{}]}]
)
def test_a_peers_garbage_is_dropped_and_counted(garbage):
    cluster = SimulatedCluster(2)
    cluster.tamper = lambda _, value: value | garbage if isinstance(garbage, dict) else garbage
    view = cluster.rounds(3)[0]
    assert view.dropped["peer"] == 2
    assert view.missing[0].reason.startswith("its answer was dropped")


def test_a_peer_cannot_speak_for_the_ranks_of_another():
    cluster = SimulatedCluster(3)

    def claim_rank_2_died(index, value):
        if index == 2:
            value["ranks"].append(value["ranks"][0] | {"rank": 2, "life": "killed"})
        return value

    cluster.tamper = claim_rank_2_died
    assert cluster.rounds(2)[0].verdict.state == "healthy"


def test_a_corrupt_roster_is_counted_once():
    job = local_job((0, 1), 4, b"not a roster")
    watch = JobWatch(job, SETTINGS, DEFAULT_RULES, Wire)
    assert [watch.update(job, now).dropped["store"] for now in (1, 2)] == [1, 1]


def test_jobs_that_claim_huge_sizes_cost_little_and_displace_no_other():
    huge = dataclasses.replace(local_job((0,), roster.MAX_RANKS, b""), job_id="huge")
    with contextlib.closing(Coordinator(SETTINGS)) as coordinator:
        views = coordinator.update([huge, local_job((0, 1), 2, b"")], ())
    assert views["job"].verdict.state == "healthy"
    assert views["huge"].verdict.summary.startswith("not judged")


RANK = stepping(1, {(0, 1): 0.05}, node="b", gpu=1, stack=(Frame("a.py", 1, "f"),), error="E")
VERDICT = Verdict("hung", "why", (1,), "gpu", ("because",), "0", RANK.stack, 1.0)
VIEW = JobView(VERDICT, local=(RANK,), lateness={0: 0.5})
SENT = json.loads(json.dumps(report.encode("job", VIEW, 0.5, [0])))


def test_a_report_carries_every_field_of_a_rank():
    assert report.decode(SENT, "job", 0, [1]) == report.Report((RANK,), VERDICT, 0.5, ((0, 0.5),))
    assert set(SENT["ranks"][0]) == {field.name for field in fields(RankState)}


@given(mutations(SENT), st.sampled_from([0.0, 999.0]))
def test_any_report_is_refused_or_can_be_judged(value, idle):
    with contextlib.suppress(report.OtherAttemptError):
        try:
            decoded = report.decode(copy.deepcopy(value), "job", 0, [1])
        except ValueError:
            return
        ranks = [replace(r, idle_seconds=idle) for r in (stepping(0, {(0, 1): 0}), *decoded.ranks)]
        assert (judge(ranks, 2).verdict.summary + decoded.verdict.summary).isprintable()


FORBIDDEN = [
    "169.254.10.20:80",
    "[fe80::1]:80",
    "[::ffff:169.254.10.20]:80",
    "link-local.test:80",
    "loopback.test:80",
    "127.0.0.1:80",
    "localhost:80",
    "[::1]:80",
    "0.0.0.0:80",
    "224.0.0.1:80",
]


@pytest.fixture
def connections(monkeypatch):
    """Records attempts to connect, and makes none. Names resolve from a table."""
    attempts = []
    names = {"link-local.test": "169.254.10.20", "loopback.test": "127.0.0.1", "localhost": "::1"}

    def refuse(self, address):
        attempts.append(address[:2])
        raise ConnectionRefusedError

    def look_up(host, port, *args, **options):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (names.get(host, host), port or 0))]

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket.socket, "connect_ex", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return attempts


def view_with_peers(addresses, network="", pid=None):
    entries = [roster.entry(0, "192.0.2.1:9477", "")]
    entries += [roster.entry(rank, address, network) for rank, address in enumerate(addresses, 1)]
    encoded = roster.encode(roster.from_entries(entries, len(entries)))
    job = local_job((0,), len(entries), encoded)
    job = dataclasses.replace(job, ranks=(replace(job.ranks[0], pid=pid),))
    wire = Wire()
    watch = JobWatch(job, SETTINGS, DEFAULT_RULES, lambda: wire)
    watch.update(job, time.monotonic())
    wire.deliver()
    return watch.update(job, time.monotonic())


def test_no_connection_is_attempted_to_an_address_outside_the_limits(connections):
    view = view_with_peers([*FORBIDDEN, "192.0.2.2:9477"])
    assert connections == [("192.0.2.2", 9477)]
    assert [gap.address for gap in view.missing] == [*FORBIDDEN, "192.0.2.2:9477"]
    assert view.dropped["address"] == len(FORBIDDEN)


def test_loopback_is_asked_only_if_the_kernel_says_that_the_job_shares_it(connections):
    view_with_peers(["127.0.0.1:9500"], network_id(), pid=None)
    view_with_peers(["127.0.0.1:9500"], "0123456789ab", pid="self")
    assert connections == []
    view_with_peers(["127.0.0.1:9500"], network_id(), pid="self")
    assert connections == [("127.0.0.1", 9500)]


def discover(view, **settings):
    training = SimpleNamespace(jobs=[SimpleNamespace(job_id="job", view=view)])
    routes = JobRoutes(Settings(**settings), lambda: SimpleNamespace(training=training))
    request = Request("GET", "/sd", headers={"host": "node-a:9477"}, peer="192.0.2.9")
    return asyncio.run(routes.handle(request))


def test_discovery_lists_only_addresses_that_may_be_asked(connections):
    response = discover(view_with_peers([*FORBIDDEN, "192.0.2.2:9477"]), enable_sd=True)
    assert json.loads(response.body) == [
        {"targets": [f"192.0.2.{n}:9477"], "labels": {"__meta_gpuvitals_job_ids": ",job,"}}
        for n in (1, 2)
    ]


def test_a_job_on_one_node_is_discovered_where_prometheus_asked():
    (target,) = json.loads(discover(view_with_peers([]), enable_sd=True).body)
    assert target["targets"] == ["node-a:9477"]


def test_discovery_is_off_by_default():
    response = discover(view_with_peers([]))
    assert response.status == 404
    assert b"--web.enable-sd" in response.body
