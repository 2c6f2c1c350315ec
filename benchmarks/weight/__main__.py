"""python -m benchmarks.weight [SHAPE...]: exits 1 if a required ratio is missed."""

import argparse
import os
import subprocess
import sys

from benchmarks.bytecode import compile_as_pip_does
from benchmarks.weight.exporters import Gpuvitals, Peer
from benchmarks.weight.measures import measure
from benchmarks.weight.nodes import SHAPES, Node, scaled

REQUIRED = {
    "New snapshot, p50 per series (us)": 1,
    "Repeated scrape, p50 (ms)": 0.15,
    "Repeated scrape, p99 (ms)": 0.15,
    "CPU (s per minute)": 0.5,
    "Memory, PSS (MiB)": 1.6,
    "Start to first good scrape (s)": 3,
}
SIZES = (0, 1, 5, 10)
# What the second half of the load adds, over what the first did: 1 if linear, 3 if quadratic.
MAX_GROWTH = 1.5
GROWING = ("New snapshot, p50 (ms)", "CPU (s per minute)", "Memory, PSS (MiB)")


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
    with Node(SHAPES[shape]) as node:
        ours, peer = (result.figures() for result in measure([Gpuvitals, Peer], node, seconds))
    ratios = {name: ours[name] / peer[name] for name in ours}
    limits = REQUIRED if shape == "plain" else {}
    rows = [(name, ours[name], peer[name], ratios[name], limits.get(name)) for name in ours]
    table(shape, ("Measure", "gpuvitals", "nvitop-exporter", "Ratio", "Limit"), rows)
    return [name for name, limit in limits.items() if ratios[name] > limit]


def at_scale(seconds):
    """Prints a table, and returns the measures that grow faster than the load."""
    at = {}
    for size in SIZES:
        with Node(scaled(size)) as node:
            at[size] = measure([Gpuvitals], node, seconds)[0].figures()
    growth = {name: (at[10][name] - at[5][name]) / (at[5][name] - at[0][name]) for name in GROWING}
    rows = [(name, *(at[size][name] for size in SIZES), growth.get(name)) for name in at[0]]
    table("scale", ("Measure", *(f"{size}x" for size in SIZES), "Growth"), rows)
    return [
        f"{name} at scale"
        for name in at[0]
        if growth.get(name, 0) > MAX_GROWTH or at[10][name] > 10 * at[1][name]
    ]


def run(shape, seconds):
    return at_scale(seconds) if shape == "scale" else beside_peer(shape, seconds)


def main():
    known = [*SHAPES, "scale"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"{', '.join(known)} or all")
    parser.add_argument("--seconds", type=int, default=60, help="how long to measure CPU for")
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
    compile_as_pip_does()
    missed = [name for shape in shapes for name in run(shape, args.seconds)]
    return "missed: " + "; ".join(missed) if missed else 0


sys.exit(main())
