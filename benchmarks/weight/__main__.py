"""python -m benchmarks.weight [SHAPE...]: exits 1 if a limit is missed."""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.weight.exporters import Gpuvitals, Peer
from benchmarks.weight.measures import measure
from benchmarks.weight.nodes import CROWDED, SHAPES, Node, scaled

# The most that we may take, as a share of what nvitop-exporter takes.
REQUIRED = {
    "plain": {
        "New snapshot, p50 per series (us)": 0.2,
        "Repeated scrape, p50 (ms)": 0.1,
        "Repeated scrape, p99 (ms)": 0.15,
        "CPU (s per minute)": 0.2,
        "Memory, PSS (MiB)": 1.6,
        "Start to first good scrape (s)": 1.5,
    },
    "ranks": {"CPU (s per minute)": 0.35},
}
CROWDED_LIMITS = {"New snapshot, CPU (ms)": 300, "Memory, PSS (MiB)": 100}
SIZES = (0, 1, 5, 10)
# What the second half of the load adds, over what the first did: 1 if linear, 3 if quadratic.
MAX_GROWTH = 1.5
# None of these depends on how long a process waited for a CPU.
GROWING = ("New snapshot, CPU (ms)", "CPU (s per minute)", "Memory, PSS (MiB)")


def table(title, columns, rows):
    def cell(value):
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    print(f"\n{title} (load average {os.getloadavg()[0]:.1f})\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def beside_peer(shape, seconds):
    """Prints a table, and returns the measures that are over their limit."""
    with Node(SHAPES[shape]) as node, Node(SHAPES[shape]) as twin:
        ours, peer = (
            each.figures() for each in measure([(Gpuvitals, node), (Peer, twin)], seconds)
        )
    ratios = {name: ours[name] / peer[name] for name in ours}
    limits = REQUIRED.get(shape, {})
    rows = [(name, ours[name], peer[name], ratios[name], limits.get(name)) for name in ours]
    table(shape, ("Measure", "gpuvitals", "nvitop-exporter", "Ratio", "Limit"), rows)
    return [f"{name} in {shape}" for name, limit in limits.items() if ratios[name] > limit]


def at_scale(seconds):
    """Prints a table, and returns the measures that grow faster than the load."""
    with ExitStack() as stack:  # All sizes run at once, so that they meet the same machine.
        nodes = [(Gpuvitals, stack.enter_context(Node(scaled(size)))) for size in SIZES]
        results = measure(nodes, seconds, starts=1, repeats=100)
    at = {size: result.figures() for size, result in zip(SIZES, results, strict=True)}
    growth = {name: (at[10][name] - at[5][name]) / (at[5][name] - at[0][name]) for name in GROWING}
    rows = [(name, *(at[size][name] for size in SIZES), growth.get(name)) for name in at[0]]
    table("scale", ("Measure", *(f"{size}x" for size in SIZES), "Growth"), rows)
    return [
        f"{name} at scale"
        for name in GROWING
        if growth[name] > MAX_GROWTH or at[10][name] > 10 * at[1][name]
    ]


def crowded(seconds):
    """Prints a table, and returns the measures that are over their limit."""
    with Node(CROWDED) as node:
        ours = measure([(Gpuvitals, node)], seconds, starts=1, repeats=100)[0].figures()
    rows = [(name, ours[name], CROWDED_LIMITS.get(name)) for name in ours]
    table("crowded", ("Measure", "gpuvitals", "Limit"), rows)
    return [f"{name} in crowded" for name, limit in CROWDED_LIMITS.items() if ours[name] > limit]


def run(shape, seconds):
    return ALONE[shape](seconds) if shape in ALONE else beside_peer(shape, seconds)


ALONE = {"scale": at_scale, "crowded": crowded}


def main():
    known = [*SHAPES, *ALONE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"{', '.join(known)} or all")
    parser.add_argument("--seconds", type=int, default=30, help="how long to measure CPU for")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    shapes = known if args.shapes == ["all"] else args.shapes or ["plain"]
    if unknown := set(shapes) - set(known):
        parser.error(f"unknown shape {unknown.pop()}")
    if not args.isolated:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        again = [sys.executable, "-m", "benchmarks.weight", "--isolated", *sys.argv[1:]]
        os.execvp("unshare", unshare + again)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    missed = [name for shape in shapes for name in run(shape, args.seconds)]
    return "missed: " + "; ".join(missed) if missed else 0


sys.exit(main())
