"""What very large jobs cost their gatherer: python -m benchmarks.verdict_scale

In a round the gatherer asks every other node, judges the job, and answers every other node. It has
a process to itself, whose CPU time is measured, and talks real HTTP on loopback. The other nodes
share a second process and so one pool of connections. Over 256 real nodes would exceed the number
that a server keeps open, and some would have to connect again.
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from gpuvitals.jobs.verdicts.judge import judge
from tests.support.peer_nodes import CURRENT, Nodes
from tests.support.simulated_cluster import SimulatedCluster

RANKS_PER_NODE = 8
CULPRIT = 101
LARGEST = 2048  # Verdicts alone are timed for so many nodes.
REPEATS = 5
WARM_UP = 3  # The verdict has reached every node after so many rounds.
ROUNDS = 20


def cpu_seconds(work):
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def hung(ranks, **culprit):
    def stall(rank):
        ahead = rank.rank != CULPRIT
        groups = tuple(replace(group, enqueued=group.enqueued + ahead) for group in rank.groups)
        return replace(rank, idle_seconds=99.0, groups=groups, **({} if ahead else culprit))

    return [stall(rank) for rank in ranks]


def rounds(source, nodes):
    """Yields the gatherer's CPU seconds for one round after another."""
    with closing(Nodes(source, 1)) as gatherer, closing(Nodes(source, nodes - 1)) as others:
        for each in (gatherer, others):
            each.join(gatherer.ports + others.ports, RANKS_PER_NODE, CULPRIT)
        for number in range(WARM_UP + ROUNDS):
            began = gatherer.cpu_seconds()
            views = gatherer.sample() + others.sample()
            if number >= WARM_UP:
                yield gatherer.cpu_seconds() - began
    for view in views:
        assert (view["verdict"], view["missing"]) == (["straggler", [CULPRIT], "compute"], []), view


def print_row(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def gathering(sizes, baseline):
    columns = ["Nodes", "Ranks", "CPU a round", *(["Baseline", "Ratio"] if baseline else [])]
    print_row(columns)
    print_row(["---"] * len(columns))
    for nodes in sizes:
        # The versions take turns, so that other load on the machine affects both alike.
        runs = [rounds(source, nodes) for source in (CURRENT, baseline) if source]
        turns = list(zip(*runs, strict=True))
        means = [statistics.mean(times) for times in zip(*turns, strict=True)]
        row = [nodes, nodes * RANKS_PER_NODE, *(f"{mean * 1000:.0f} ms" for mean in means)]
        if baseline:
            row.append(f"{means[0] / means[1]:.2f}")
        print_row(row)


def verdicts(ranks):
    cases = {
        "straggler": ranks,
        "hung": hung(ranks),
        "failed": hung(ranks, life="killed", ended_seconds=99.0),
    }
    for state, states in cases.items():
        runs = [cpu_seconds(lambda s=states: judge(s, len(s)).verdict) for _ in range(REPEATS)]
        verdict = runs[0][1]
        assert (verdict.state, verdict.ranks) == (state, (CULPRIT,)), verdict
        times = [seconds for seconds, _ in runs]
        print(
            f"{state}, {len(states)} ranks: median {statistics.median(times):.2f} s,"
            f" longest {max(times):.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the exporter/ folder of another version")
    parser.add_argument("--nodes", type=int, nargs="+", default=[32, 128, 256], help="13 or more")
    parser.add_argument("--rounds-only", action="store_true", help="do not time verdicts alone")
    options = parser.parse_args()
    gathering(options.nodes, options.baseline)
    if not options.rounds_only:
        view = SimulatedCluster(LARGEST, RANKS_PER_NODE, late=CULPRIT).rounds(2)[0]
        verdicts([*view.local, *view.remote])
