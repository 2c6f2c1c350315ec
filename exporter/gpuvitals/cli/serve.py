"""`gpuvitals serve`: the exporter."""

import argparse

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.http.server.app import serve
from gpuvitals.sampling.assembly import live_sampler
from gpuvitals.util import logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    logs.configure(settings.log_level, settings.log_format)
    serve(settings, live_sampler(settings))
    return 0
