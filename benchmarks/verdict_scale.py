"""A gatherer's round, against another version: python -m benchmarks.verdict_scale

In a round the gatherer asks other nodes, judges the job, and answers those nodes. It has
a process to itself, whose CPU time is measured, and talks real HTTP on loopback. The other nodes
share a second process and so one pool of connections. Their ranks carry only what the first
release knows of, and what is derived from that. largest_job.py has full ranks, and more nodes.
"""

import argparse
import statistics
from contextlib import closing
from pathlib import Path

from tests.support.peer_nodes import CURRENT, Nodes

RANKS_PER_NODE = 8
CULPRIT = 101
WARM_UP = 6  # The verdict has reached every node after so many rounds.
ROUNDS = 20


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the exporter/ folder of another version")
    parser.add_argument("--nodes", type=int, nargs="+", default=[32, 128, 256], help="13 or more")
    options = parser.parse_args()
    gathering(options.nodes, options.baseline)
