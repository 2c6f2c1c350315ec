"""`gpuvitals snapshot`: one JSON snapshot."""

import argparse
import json
import queue

from gpuvitals.cli.flags import FLAGS, add_flags, settings_from
from gpuvitals.json_api import snapshot_json
from gpuvitals.sampling.assembly import live_sampler
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.util import logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    of_the_server = ("web.", "dcgm.compat", "dcgm.counters")
    add_flags(parser, [flag.name for flag in FLAGS if not flag.name.startswith(of_the_server)])


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    quiet = getattr(args, "log.level") is None and settings.log_level == "info"
    logs.configure("warn" if quiet else settings.log_level, settings.log_format)
    with live_sampler(settings) as sampler:
        sampler.wait_ready()
        snapshot = sampler.latest
        if snapshot.training.jobs:  # Quantiles are differences between two samples.
            later: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
            sampler.subscribe(later.put)
            while later.get() is snapshot:
                pass
            snapshot = sampler.latest
    print(json.dumps(snapshot_json(snapshot, settings), indent=2))
    return 0
