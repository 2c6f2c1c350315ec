"""What watching jobs costs the exporter, and what `gpuvitals run` adds to a command's start.

Run from the repository's root: python -m benchmarks.jobs_cost
"""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from benchmarks import ranks as simulated
from benchmarks.bytecode import compile_as_pip_does
from gpuvitals.collectors.job import JobCollector
from gpuvitals.collectors.rank import RankCollector
from gpuvitals.devices.model import AVAILABLE, Driver
from gpuvitals.jobs.pages.folders import Folders
from gpuvitals.jobs.pages.process import process_ids
from gpuvitals.json_api.jobs import training_json
from gpuvitals.sampling.snapshot import Snapshot
from tests.support.pages import Bench

STEPS_PER_SAMPLE = 5
SAMPLES = 70  # More than a window.


def cpu_ms(call, *arguments):
    began = time.thread_time()
    result = call(*arguments)
    return (time.thread_time() - began) * 1e3, result


def collect(training):
    snapshot = Snapshot(0, False, Driver(AVAILABLE), training=training)
    return [
        collector(lambda: snapshot).collect_lazily() for collector in (RankCollector, JobCollector)
    ]


@contextlib.contextmanager
def stepping(count):
    """A monitor, and a function that makes every rank take a second's worth of steps."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Bench(Path(folder))) as bench:
        ranks = [bench.rank(rank=rank, world_size=count) for rank in range(count)]
        for rank in ranks:
            simulated.set_up(rank.page, "GPU-0")

        def step():
            for _ in range(STEPS_PER_SAMPLE):
                bench.clock.advance(simulated.STEP_SECONDS)
                for rank in ranks:
                    simulated.step(rank.page, bench.clock.ns)

        yield bench, step


def watching(count):
    sampling, metrics, document = [], [], []
    with stepping(count) as (bench, step):
        for number in range(SAMPLES):
            step()
            spent, training = cpu_ms(bench.sample, 0)
            sampling.append(spent)
            costs, view = (metrics, collect) if number % 2 else (document, training_json)
            costs.append(cpu_ms(view, training)[0])
    with stepping(count) as (bench, step):
        tracemalloc.start()
        for _ in range(SAMPLES // 5):
            for _ in range(5):
                step()
            bench.sample(after=0)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    sample, families, json = map(statistics.median, (sampling, metrics, document))
    print(
        f"{count:3} ranks: {sample:.2f} ms a sample, {families:.2f} ms for the metric families,"
        f" {json:.2f} ms for the JSON, {held / 1024:.0f} KiB held"
    )


def searching():
    folders = Folders(None, "/proc")
    spent, _ = cpu_ms(lambda: [list(folders.open_each(now)) for now in range(600)])
    print(f"looking for pages among {len(process_ids('/proc'))} processes: {spent / 600:.2f} ms")


def starting():
    def until_started(*wrapper):
        began = time.time()
        printed = subprocess.check_output([*wrapper, "date", "+%s.%N"], env=environ)
        return (float(printed) - began) * 1e3

    compile_as_pip_does()
    with tempfile.TemporaryDirectory() as folder:
        environ = {**os.environ, "GPUVITALS_PAGE_DIR": folder, "XDG_STATE_HOME": folder}
        run = (Path(sys.executable).with_name("gpuvitals"), "run", "--quiet", "--no-serve", "--")
        added = [until_started(*run) - until_started() for _ in range(30)]
    print(f"`run` delays its command by {statistics.median(added):.0f} ms (least {min(added):.0f})")


if __name__ == "__main__":
    for ranks in (0, 8, 80):
        watching(ranks)
    searching()
    starting()
    print(f"load average {os.getloadavg()[0]:.1f}")
