"""What a job of 16,384 ranks costs its gatherer: python -m benchmarks.largest_job

The gatherer has a process to itself, whose CPU time is measured. It talks real HTTP on loopback
with every node that it would talk with: the relays, and the other nodes that may gather. Those
share a second process, and open a new connection for each request. The relays' members, which the
gatherer never asks, are stood in for.
"""

import argparse
import asyncio
import gc
import multiprocessing
import resource
import socket
import statistics
import threading
import time
from types import SimpleNamespace

from gpuvitals.http import connections
from gpuvitals.http.server.job_routes import JobRoutes
from gpuvitals.http.server.listener import Listener
from gpuvitals.http.server.protocol import HttpServer
from gpuvitals.jobs.peers import fetcher
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.probe.rendezvous.addresses import network_id
from gpuvitals.settings import Settings
from tests.support.large_job import LargeJob

RANKS_PER_NODE = 8
CULPRIT = 101
WARM_UP = 3  # Rounds after each change, until the verdict has reached the relays.
CASES = {None: "straggler", "hung": "hung", "killed": "failed"}


class PromptFetcher(fetcher.Fetcher):
    """Finishes a sample's work before the sample returns."""

    def __init__(self, job, stands_in):
        super().__init__(fetcher.client_for(Settings()))
        self._job, self._stands_in = job, stands_in

    def ask(self, node, question, detail=False):
        if node not in self._job.members:
            return super().ask(node, question, detail)
        assert self._stands_in, f"the gatherer asked {node.address} itself"
        return self._job.report_of(node), {}

    def later(self, delay, tasks):
        list(self.pool.map(lambda task: task(), tasks))

    def in_own_thread(self, task):
        task()


def serve(job, sockets, is_gatherer, pipe):
    """Samples its nodes whenever it is sent a fault, and answers with what the last one shows."""
    fetcher.TIMEOUT = 600.0  # All relays share one processor here.
    connections.MAX_KEPT *= is_gatherer
    asker, loop, nodes = PromptFetcher(job, not is_gatherer), asyncio.new_event_loop(), []
    for node, listening in sockets.items():
        watch = JobWatch(job.local_job(node), Settings(), DEFAULT_RULES, lambda: asker)
        snapshot = SimpleNamespace(training=SimpleNamespace(jobs=[]))
        server = HttpServer(JobRoutes(Settings(), lambda s=snapshot: s).handle, None, None)
        task = loop.create_task(Listener(server.serve, None).accept_from(listening))
        nodes.append((node, watch, snapshot, task))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    gc.freeze()  # The exporter does this too, once it has started.
    if not is_gatherer:
        gc.disable()
    with job.clock():
        while True:
            job.fault = pipe.recv()
            job.advance()
            for node, watch, snapshot, _ in nodes:
                view = watch.update(job.local_job(node), job.now)
                snapshot.training.jobs = [SimpleNamespace(job_id="job", view=view)]
            usage = resource.getrusage(resource.RUSAGE_SELF)
            pipe.send((view.verdict, view.missing, time.process_time(), usage.ru_maxrss))


def start(job, sockets, is_gatherer):
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    context.Process(target=serve, args=(job, sockets, is_gatherer, theirs), daemon=True).start()
    theirs.close()

    def sample(fault):
        ours.send(fault)
        return ours.recv()

    return sample


def main(count, rounds):
    plan = LargeJob(count, RANKS_PER_NODE, CULPRIT)
    real = [index for index, node in enumerate(plan.nodes) if node not in plan.members]
    sockets = {index: socket.create_server(("127.0.0.1", 0)) for index in real}

    def address(index):
        return f"127.0.0.1:{sockets[index].getsockname()[1]}" if index in sockets else f"n{index}:1"

    job = LargeJob(count, RANKS_PER_NODE, CULPRIT, address, network_id())
    gatherer = start(job, {job.nodes[0]: sockets[0]}, True)
    others = start(job, {job.nodes[index]: sockets[index] for index in real[1:]}, False)
    print(f"{count} nodes, {job.size} ranks; the gatherer talks with {len(real) - 1} nodes")
    before = 0.0
    for fault, state in CASES.items():
        times, known_after = [], None
        for number in range(WARM_UP + rounds):
            theirs = others(fault)[0]
            verdict, missing, now, kibibytes = gatherer(fault)
            times.append(now - before)
            before = now
            if known_after is None and verdict.state == state:
                known_after = number + 1
        for each in (verdict, theirs):
            assert (each.state, each.ranks, missing) == (state, (CULPRIT,), ()), each
        print(
            f"{state}: mean {statistics.mean(times[WARM_UP:]):.2f} s of CPU a round, longest "
            f"{max(times):.2f} s; named in round {known_after}; peak {kibibytes >> 10} MiB",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048, help="13 or more")
    parser.add_argument("--rounds", type=int, default=10, help="for each kind of fault")
    options = parser.parse_args()
    main(options.nodes, options.rounds)
