"""Verdict accuracy on real jobs, over gloo or emulated NCCL. Needs root, for network namespaces.

python -m benchmarks.accuracy run --backend nccl --seeds 0:23 --out /tmp/tuning
python -m benchmarks.accuracy replay /tmp/tuning late_share=0.08
python -m benchmarks.accuracy run --backend nccl --seeds 8000:8069 --out /tmp/reporting

Any 23 seeds in a row have the same mix of faults. With `run --losses`, the jobs lose time in other
ways than to one steadily late rank, and any 18 seeds in a row have every kind.
Seeds below 1000 are for tuning.
"""

import argparse
import os
import pickle
from dataclasses import replace
from pathlib import Path

from benchmarks.accuracy import score
from benchmarks.accuracy.losses import score as loss_score
from benchmarks.accuracy.losses.scenarios import loss_scenario
from benchmarks.accuracy.record import record_all
from benchmarks.accuracy.report import report
from benchmarks.accuracy.scenarios import LAYOUTS, scenario
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run jobs, and score the verdicts given as they ran")
    run.add_argument("--backend", choices=tuple(LAYOUTS), default="gloo")
    run.add_argument(
        "--losses", action="store_true", help="run each job with and without its fault"
    )
    run.add_argument("--seeds", type=_seeds, required=True, metavar="FIRST:END,SEED,...")
    run.add_argument("--out", type=Path, required=True, help="a folder for the recordings")
    run.add_argument("--at-once", type=int, default=2 * len(os.sched_getaffinity(0)))
    again = commands.add_parser("replay", help="score your own recordings under other thresholds")
    again.add_argument("out", type=Path)
    again.add_argument("changes", nargs="*", metavar="RULE=NUMBER")
    for command in (run, again):
        command.add_argument("--every-run", action="store_true", help="list the right runs too")
    args = parser.parse_args()

    if args.command == "run":
        draw = loss_scenario if args.losses else scenario
        plans = [draw(seed, args.backend) for seed in args.seeds]
        record_all(plans, args.backend, args.out, args.at_once)
        recordings = [_load(args.out / f"{seed}.pickle") for seed in args.seeds]
    else:
        changes = (change.split("=") for change in args.changes)
        rules = replace(DEFAULT_RULES, **{name: float(value) for name, value in changes})
        paths = sorted(args.out.glob("*.pickle"), key=lambda path: int(path.stem))
        recordings = [score.replay(_load(path), rules) for path in paths]
    is_losses = isinstance(recordings[0], loss_score.LossRecording)
    print("\n".join((loss_score.report if is_losses else report)(recordings, args.every_run)))


def _seeds(text):
    seeds = []
    for part in text.split(","):
        first, _, end = part.partition(":")
        seeds += range(int(first), int(end or int(first) + 1))
    return seeds


def _load(path):
    return pickle.loads(path.read_bytes())


if __name__ == "__main__":
    main()
