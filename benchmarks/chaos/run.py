"""Storms of overlapping faults, each followed by a calm in which everything must recover."""

import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.chaos.faults import FaultInjector, SmallDisk, WallClock
from benchmarks.chaos.tenants import crowd
from benchmarks.chaos.watch import Watch, check_levelled_off, clock_watts
from tests.support.exporter import Exporter
from tests.support.kubelet import Kubelet
from tests.support.standin import StandIn
from tests.support.waiting import eventually

INTERVAL, TIMEOUT = 0.1, 1.0
SECONDS_TO_RECOVER = 60
CROWD_EVERY = 3  # Storms.


def run(seed, storms, storm_seconds, tell=print):
    """Raises AssertionError at the first broken promise. Returns the Watch and the fault counts."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        standin, clock = StandIn(folder / "driver"), WallClock(folder)
        kubelet = stack.enter_context(Kubelet())
        stack.enter_context(Ticking(standin))
        pages, disk = folder / "pages", SmallDisk(folder)
        pages.mkdir()
        exporter = stack.enter_context(
            Exporter(
                f"--sample.interval={INTERVAL * 1000:.0f}ms",
                f"--sample.timeout={TIMEOUT * 1000:.0f}ms",
                "--job.retention=1s",
                "--job.hang-after=1s",
                f"--page-dir={pages}",
                f"--state-dir={disk.path}",
                f"--path.pod-resources={kubelet.socket}",
                env=standin.env | clock.env,
                program=disk.program,
                echo_log=False,
            )
        )
        watch = Watch(exporter, lifetime=TIMEOUT + 2 * INTERVAL)
        dice = random.Random(seed)
        injector = FaultInjector(dice, standin, kubelet, clock, exporter, pages, disk)
        done, usages = Counter(), []
        for number in range(1, storms + 1):
            done += storm(dice, injector, watch, storm_seconds)
            calm(watch, exporter, standin, injector.driver_version)
            if number % CROWD_EVERY == 1:
                crowd(exporter, watch, pages, [gpu.uuid for gpu in standin.gpus])
                eventually(lambda: b"gpuvitals_probe_pages 0" in exporter.get("/metrics"))
                calm(watch, exporter, standin, injector.driver_version)
            usages.append(watch.usage())
            tell(f"calm {number} of {storms}, after {watch.scrapes} scrapes: {usages[-1]}")
        check_levelled_off(usages)
        assert "Traceback" not in exporter.log(), exporter.log()
        assert exporter.stop() == 0
        return watch, done


class Ticking(threading.Thread):
    """Keeps each GPU's energy counter rising, and its power, which every sample reads, a clock."""

    def __init__(self, standin):
        super().__init__()
        self._standin, self._over = standin, threading.Event()

    def __enter__(self):
        self._tick()
        self.start()

    def __exit__(self, *_):
        self._over.set()
        self.join()

    def run(self):
        while not self._over.wait(0.02):
            self._tick()

    def _tick(self):
        for gpu in range(len(self._standin.gpus)):
            now = time.monotonic()
            milliwatts = round(clock_watts(now) * 1000)
            self._standin.set(gpu, energy_mj=round(now * 1000), power_mw=milliwatts)


def storm(dice, injector, watch, seconds):
    """The seed fixes which faults come in which round; the machine decides how they interleave."""
    done, ending, deck = Counter(), {}, []
    try:
        for this_round in range(round(seconds / INTERVAL)):
            next_round = time.monotonic() + INTERVAL
            if this_round % 4 == 0:
                deck = deck or dice.sample(injector.faults, len(injector.faults))
                begin = deck.pop()
                done[begin.__name__] += 1
                next(fault := begin())
                short = begin == injector.driver_is_replaced  # It hides every other fault.
                ending[fault] = this_round + dice.randint(1, 8 if short else 30)
            for fault in [fault for fault, last in ending.items() if last <= this_round]:
                del ending[fault]
                next(fault, None)
            watch.scrape()
            time.sleep(max(next_round - time.monotonic(), 0))
    finally:
        for fault in ending:
            next(fault, None)
    return done


def calm(watch, exporter, standin, driver_version):
    deadline, quiet_rounds = time.monotonic() + SECONDS_TO_RECOVER, 0
    while quiet_rounds < 10:
        metrics = watch.scrape()
        up = [sample.value for sample in metrics.select("gpuvitals_source_up", source="nvml")]
        versions = {each.labels["driver_version"] for each in metrics.select("gpuvitals_gpu_info")}
        leftovers = {
            "the old driver": driver_version and versions != {driver_version},
            "processes": metrics.select("gpuvitals_process_memory_bytes"),
            "MIG instances": metrics.select("gpuvitals_mig_info"),
            "GPUs down": up != [1] * len(standin.gpus),
            "workers": len(psutil.Process(exporter.process.pid).children()) != 1,
            "jobs": metrics.select("gpuvitals_rank_info"),
            "owners": metrics.select("gpuvitals_workload_info"),
        }
        quiet_rounds = 0 if any(leftovers.values()) else quiet_rounds + 1
        assert time.monotonic() < deadline, f"no recovery: {leftovers}\n{exporter.log()[-3000:]}"
        time.sleep(INTERVAL)
