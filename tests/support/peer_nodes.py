"""Simulated nodes of one job that talk real HTTP on loopback, in this source or the released one.

Each `Nodes` is a process that runs this file. Only the ranks are made up: the server, the client,
the reports and the verdict are those of the source that it was given.
"""

import asyncio
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

CURRENT = Path(__file__).resolve().parents[2] / "exporter"
STEPS = 24  # So many new steps are in each sample.


class Nodes:
    def __init__(self, source, count):
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            env={**os.environ, "PYTHONPATH": str(source)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        package, self.ports = self._ask(count)
        assert Path(package).is_relative_to(Path(source).resolve()), package

    def join(self, ports, ranks_per_node, late):
        """`ports` are those of all the job's nodes, in the order of their ranks."""
        self._ask([ports, ranks_per_node, late])

    def sample(self):
        """Samples each node once, waits for its requests, and returns what it then shows."""
        return self._ask("sample")

    def cpu_seconds(self):
        return self._ask("cpu")

    def close(self):
        self._process.communicate()

    def _ask(self, command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def _serve(commands):
    """Yields an answer for each command."""
    import gpuvitals
    from gpuvitals.jobs.peers.fetcher import Fetcher, client_for
    from gpuvitals.jobs.peers.model import LocalJob
    from gpuvitals.jobs.peers.watch import JobWatch
    from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
    from gpuvitals.jobs.verdicts.state import GroupState, GroupStep, RankState, StepRecord
    from gpuvitals.probe.rendezvous.addresses import network_id
    from gpuvitals.settings import Settings

    released = hasattr(GroupStep, "enqueued")
    if released:  # These modules have moved since.
        roster = import_module(".probe.rendezvous.roster", "gpuvitals")
        HttpServer = import_module(".server.http", "gpuvitals").HttpServer  # noqa: N806
        JobRoutes = import_module(".server.job_routes", "gpuvitals").JobRoutes  # noqa: N806
        Listener = import_module(".server.listener", "gpuvitals").Listener  # noqa: N806
    else:
        from gpuvitals.http.server.job_routes import JobRoutes
        from gpuvitals.http.server.listener import Listener
        from gpuvitals.http.server.protocol import HttpServer
        from gpuvitals.jobs.signals import SIGNALS
        from gpuvitals.probe.formats import roster

    class PromptFetcher(Fetcher):
        """Finishes a sample's work before the sample returns."""

        def later(self, delay, tasks):
            list(self.pool.map(lambda task: task(), tasks))

        def in_own_thread(self, task):
            task()

        apart = in_own_thread  # This is its name in the released source.

    def local_job(ranks, done=STEPS):
        """Each rank is in the world's group and in its node's, as with tensor parallelism."""

        def steps(rank):
            node = 0.05 if late in ranks and rank != late else 0.002
            world = 0.002 if late in ranks else 0.05
            rest = (1000, done) if released else (1000,)
            waits = {"0": GroupStep(world, *rest), "tp": GroupStep(node, *rest)}
            return [StepRecord(n + 1, 0.25, 0.0, node + world, waits) for n in numbers]

        numbers = range(done - STEPS, done)
        groups = (
            GroupState("0", size, done, done, None, 0, 1),
            GroupState("tp", len(ranks), done, done, None, ranks[0], 1),
        )
        more = {} if released else {"signals": {signal.key: 0.125 for signal in SIGNALS}}
        states = [RankState(r, pid=os.getpid(), steps=done, groups=groups, **more) for r in ranks]
        return LocalJob("job", size, tuple(states), {r: steps(r) for r in ranks}, 0, (encoded,))

    gc.freeze()  # The exporter does this too, once it has started.
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(next(commands))]
    own = [each.getsockname()[1] for each in sockets]
    yield str(Path(gpuvitals.__file__).resolve()), own

    ports, per_node, late = next(commands)
    size, network = len(ports) * per_node, network_id()
    entries = (roster.entry(r, f"127.0.0.1:{ports[r // per_node]}", network) for r in range(size))
    everyone = roster.from_entries(entries, size)
    encoded = roster.encode(everyone)
    settings = Settings(sample_interval=600)  # No report may expire on a slow machine.
    fetcher, loop, nodes = PromptFetcher(client_for(settings)), asyncio.new_event_loop(), []
    for port, listening in zip(own, sockets, strict=True):
        ranks = everyone.nodes[ports.index(port)].ranks
        watch = JobWatch(local_job(ranks), settings, DEFAULT_RULES, lambda: fetcher)
        snapshot = SimpleNamespace(training=SimpleNamespace(jobs=[]))
        server = HttpServer(JobRoutes(settings, lambda s=snapshot: s).handle, None, None)
        task = loop.create_task(Listener(server.serve, None).accept_from(listening))
        nodes.append((ranks, watch, snapshot, task))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield None

    def sample(ranks, watch, snapshot, _):
        view = watch.update(local_job(ranks, done), time.monotonic())
        snapshot.training.jobs = [SimpleNamespace(job_id="job", view=view)]
        return {
            "verdict": [view.verdict.state, view.verdict.ranks, view.verdict.cause],
            "gatherer": view.gatherer,
            "missing": [gap.reason for gap in view.missing],
        }

    done = 0
    for command in commands:
        done += STEPS * (command == "sample")
        yield time.process_time() if command == "cpu" else [sample(*node) for node in nodes]


if __name__ == "__main__":
    for answer in _serve(map(json.loads, sys.stdin)):
        print(json.dumps(answer), flush=True)
    os._exit(0)  # The server's thread never ends.
