"""`gpuvitals demo`: the exporter over simulated data."""

import argparse
import tempfile
from dataclasses import replace

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.demo.assembly import demo_sampler, replay_sampler
from gpuvitals.demo.past import simulated_past
from gpuvitals.http.server.app import serve
from gpuvitals.util import logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--hang", action="store_true", help="Show a job that hangs, not a slow one.")
    kind.add_argument("--replay", metavar="FILE", help="Serve a `gpuvitals capture` instead.")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    logs.configure(settings.log_level, settings.log_format)
    if args.replay is not None:
        serve(settings, replay_sampler(settings, args.replay))
        return 0
    with tempfile.TemporaryDirectory(prefix="gpuvitals-demo-") as folder:
        keeping = replace(settings, state_dir=folder, keeps_state=True)
        serve(keeping, demo_sampler(settings, folder, args.hang), past=simulated_past(settings))
    return 0
