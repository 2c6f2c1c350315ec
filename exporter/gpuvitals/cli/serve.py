"""`gpuvitals serve`: the exporter."""

import argparse
import os
import signal
import threading
from dataclasses import replace

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.http.server.app import serve
from gpuvitals.launcher.handover import bind_or_take_over
from gpuvitals.reports.stage import ReportStage
from gpuvitals.sampling.assembly import live_sampler
from gpuvitals.sampling.driver_watch import DriverWatch
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.util import descriptors, logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = replace(settings_from(args), keeps_state=True)
    logs.configure(settings.log_level, settings.log_format)
    descriptors.raise_limit()
    sampler, wants_restart = live_sampler(settings, ReportStage), threading.Event()
    if settings.exit_for_restart:
        _stop_for_the_driver(sampler, DriverWatch(settings.sysfs), wants_restart)
    serve(settings, sampler, bind_or_take_over)
    return os.EX_TEMPFAIL if wants_restart.is_set() else 0


def _stop_for_the_driver(sampler: Sampler, watch: DriverWatch, stopped: threading.Event) -> None:
    def check(snapshot: Snapshot) -> None:
        if not stopped.is_set() and watch.wants_restart(snapshot.driver.state):
            stopped.set()
            os.kill(os.getpid(), signal.SIGTERM)  # The usual end, which saves the reports.

    sampler.subscribe(check)
