"""`gpuvitals doctor`: what works on this machine, and the remedy for what does not."""

import argparse
import logging
import shutil
import sys
from collections import Counter
from itertools import chain

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.doctor.findings import Level
from gpuvitals.doctor.gpus import check_gpus
from gpuvitals.doctor.host import check_host, check_installation
from gpuvitals.doctor.pytorch import check_pytorch
from gpuvitals.util.errors import UsageError

_FLAGS = (
    "sample.timeout",
    "cuda.memory",
    "pause-file",
    "expect-gpus",
    "rdma.exclude",
    "path.procfs",
    "path.sysfs",
    "path.kmsg",
    "path.pod-resources",
    "page-dir",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        default=sys.executable,
        metavar="PROGRAM",
        help="The Python of your jobs, whose torch is checked. Default: this one.",
    )
    add_flags(parser, _FLAGS)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    python = shutil.which(args.python)
    if python is None:
        raise UsageError(f"--python: {args.python!r} is not a program")
    logging.disable(logging.WARNING)  # The findings say the same, with remedies.
    counts: Counter[Level] = Counter()
    checks = check_installation(), check_gpus(settings), check_host(settings), check_pytorch(python)
    for finding in chain(*checks):
        print(finding, flush=True)
        counts[finding.level] += 1
    print(f"\nBroken: {counts[Level.BROKEN]}. Warnings: {counts[Level.WARNING]}.")
    return 1 if counts[Level.BROKEN] else 0
