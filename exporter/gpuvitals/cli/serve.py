"""`gpuvitals serve`: the exporter."""

import argparse
from dataclasses import replace

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.http.server.app import serve
from gpuvitals.launcher.handover import bind_or_take_over
from gpuvitals.reports.stage import ReportStage
from gpuvitals.sampling.assembly import live_sampler
from gpuvitals.util import logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = replace(settings_from(args), keeps_state=True)
    logs.configure(settings.log_level, settings.log_format)
    serve(settings, live_sampler(settings, ReportStage), bind_or_take_over)
    return 0
