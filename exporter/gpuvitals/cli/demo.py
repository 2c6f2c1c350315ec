"""`gpuvitals demo`: the exporter over simulated data."""

import argparse

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.demo.assembly import demo_sampler, replay_sampler
from gpuvitals.http.server.app import serve
from gpuvitals.util import logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replay", metavar="FILE", help="Serve a `gpuvitals capture` instead.")
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    logs.configure(settings.log_level, settings.log_format)
    replaying = args.replay is not None
    sampler = replay_sampler(settings, args.replay) if replaying else demo_sampler(settings)
    serve(settings, sampler)
    return 0
