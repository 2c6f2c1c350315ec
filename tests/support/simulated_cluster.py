"""Many nodes in one process: real coordinators and routes, with requests passed by hand."""

import time
from collections import Counter
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from gpuvitals.http.client import FetchError
from gpuvitals.http.server.job_routes import peer_response
from gpuvitals.http.server.messages import Request
from gpuvitals.jobs.peers.fetcher import Fetcher, client_for
from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import GroupState, GroupStep, RankState, StepRecord
from gpuvitals.probe.formats import roster
from gpuvitals.settings import Settings

STEPS = 24
SETTINGS = Settings(sample_interval=600)  # So that no report expires on a slow machine.


class Wire(Fetcher):
    """Holds a sample's requests back until `deliver`."""

    def __init__(self, client=None):
        super().__init__(client or client_for(SETTINGS))
        self.queued = []

    def later(self, delay, tasks):
        self.queued += tasks

    def in_own_thread(self, task):
        task()

    def deliver(self):
        while self.queued:
            self.queued.pop()()


def local_job(ranks, world_size, encoded_roster, late=None):
    """Each rank is in the world's group and in its node's, as with tensor parallelism."""

    def steps(rank):
        in_node = 0.05 if late in ranks and rank != late else 0.002
        in_world = 0.05 if late is not None and late not in ranks else 0.002
        groups = {"0": GroupStep(in_world, 1000), "tp": GroupStep(in_node, 10)}
        return [StepRecord(n, 0.25, 0.0, in_node + in_world, groups) for n in range(1, STEPS + 1)]

    groups = (
        GroupState("0", world_size, STEPS, STEPS, spacing=1),
        GroupState("tp", len(ranks), STEPS, STEPS, first_rank=ranks[0], spacing=1),
    )
    states = tuple(RankState(rank, steps=STEPS, groups=groups) for rank in ranks)
    return LocalJob("job", world_size, states, {r: steps(r) for r in ranks}, 0, (encoded_roster,))


class SimulatedCluster:
    def __init__(self, nodes, ranks_per_node=2, late=None):
        size = nodes * ranks_per_node
        entries = (roster.entry(r, f"node-{r // ranks_per_node}:9477", "") for r in range(size))
        everyone = roster.from_entries(entries, size)
        encoded = roster.encode(everyone)
        self.wire = Wire(self)
        self.jobs = [local_job(node.ranks, size, encoded, late) for node in everyone.nodes]
        self.watches = [
            JobWatch(job, SETTINGS, DEFAULT_RULES, lambda: self.wire) for job in self.jobs
        ]
        self.views = {}
        self.unreachable, self.failure = set(), "refused"
        self.requests, self.bytes = Counter(), 0
        self.tamper = lambda index, value: value

    def rounds(self, count, only=None):
        """Returns each node's view. The counts of traffic are those of the last round."""
        for _ in range(count):
            self.requests, self.bytes = Counter(), 0
            for index in only or range(len(self.jobs)):
                self.views[index] = self.watches[index].update(self.jobs[index], time.monotonic())
            self.wire.deliver()
        return list(self.views.values())

    def get_from_peer(self, address, path, **limits):
        index = int(address.removeprefix("node-").partition(":")[0])
        self.requests[index] += 1
        if index in self.unreachable:
            raise FetchError(self.failure, f"no answer from {address}")
        url = urlsplit(path)
        job = SimpleNamespace(job_id="job", view=self.views[index])
        body = peer_response(job, Request("GET", url.path, dict(parse_qsl(url.query)))).body
        self.bytes += len(body)
        return self.tamper(index, limits["parse"](body))
