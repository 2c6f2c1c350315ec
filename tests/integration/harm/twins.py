"""Runs a job as `NAME-bare` or `NAME-probed`, and returns all that the probe must leave alone."""

import faulthandler
import functools
import gc
import os
import sys
import time
from collections import Counter

import torch

from gpuvitals.probe import watch
from tests.integration.harm import hazards, layouts, programs
from tests.integration.nccl import gpu
from tests.support import scenario_runner as runner

HUNG_AFTER_SECONDS = 90


def find_job(name):
    if name.startswith("seed_"):
        return functools.partial(programs.run, int(name.removeprefix("seed_")))
    return getattr(hazards, name, None) or getattr(layouts, name)


def start_together():
    """A rank that failed in the last job is ahead of the others, and must not time out here."""
    (runner.folder() / f"{runner.RANK}.ready").touch()
    while len(list(runner.folder().glob("*.ready"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    faulthandler.dump_traceback_later(HUNG_AFTER_SECONDS, exit=True)


def observe(job, probed):
    start_together()
    # The collector would free tensors at other moments, and would hide a cycle of the probe's.
    gc.disable()
    if probed:
        watch()
    result = job()
    torch.cuda.synchronize()
    return {
        "result": result,
        "peak_reserved": torch.cuda.max_memory_reserved(),
        "peak_allocated": torch.cuda.max_memory_allocated(),
        "log": summarise_log() if gpu.on_emulator else None,
        # The pools hand out streams in turn, so these tell how many have been taken.
        "next_streams": [torch.cuda.Stream(priority=level).stream_id for level in (0, -1)],
    }


def summarise_log():
    """Counts the emulator's records of each kind, without their times."""
    from tests.support.emulator import truth

    log = truth.log()
    # Streams are numbered by first use, since the canary's shifts the handles of later ones.
    numbers = {0: 0}
    summary = {kind: Counter() for kind in ("wait", "sync", "stream", "module", "other")}
    for record in log:
        if record.kind == "wait":
            waiting = numbers.setdefault(record.stream, len(numbers))
            source = numbers.setdefault(record.source, len(numbers))
            summary["wait"][f"stream {waiting} for stream {source}"] += 1
        elif record.kind in summary:
            summary[record.kind][record.name] += 1
        elif record.kind not in ("malloc", "free"):
            summary["other"][f"{record.kind} {record.name}"] += 1
    return summary


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        name, _, twin = scenario.rpartition("-")
        runner.SCENARIOS[scenario] = functools.partial(observe, find_job(name), twin == "probed")
    gc.freeze()  # A job's own collection then need not walk through all of torch.
    runner.main()
