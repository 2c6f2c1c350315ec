"""Runs scenarios, and records what the exporter's job monitor read and said at each sample."""

import contextlib
import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import gpuvitals
from benchmarks.accuracy import network
from benchmarks.accuracy.ledger import Ledger
from benchmarks.accuracy.losses.scenarios import (
    FAULT_SECONDS,
    PAIRED_SECONDS,
    LossScenario,
    quota_folder,
)
from benchmarks.accuracy.losses.score import LossRecording
from benchmarks.accuracy.scenarios import LATE_RANK
from benchmarks.accuracy.score import STRAGGLER_LIMIT, Recording, Sample
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.jobs.peers import coordinator
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY
from tests.support.emulator import Emulator

_WIRE_MB_S = 400  # A block's gradients then take 10 ms.
_LONGEST_RUN = 150  # Seconds.
_NAMED_SAMPLES = 8  # A straggler is watched for so long once it is named.
_SAMPLES_AFTER_END = 3
_PAIRED_STEPS = 16
_fork = multiprocessing.get_context("fork")


def record_all(plans, backend, out, at_once):
    out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_launcher(backend, Path(scratch)) as launcher,
    ):
        if not launcher.stdout.readline():
            raise SystemExit("the launcher did not start")
        running = []
        for plan in plans:
            # An earlier recording must not stand in for a lost run.
            (out / f"{plan.seed}.pickle").unlink(missing_ok=True)
            while len(running) >= at_once:
                wait([process.sentinel for process in running])
                running = [process for process in running if process.is_alive()]
            arguments = (plan, launcher, out)
            running.append(_fork.Process(target=_record, args=arguments))
            running[-1].start()
        for process in running:
            process.join()


def start_launcher(backend, scratch):
    paths = (Path(__file__).parents[2], Path(gpuvitals.__file__).parents[1])
    python = sys.executable
    environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    if backend == "nccl":
        emulator = Emulator(scratch / "gpus", nccl_mb_s=_WIRE_MB_S)
        python = emulator.python
        # The other check for a GPU would spoil CUDA for the ranks that are forked.
        environment |= emulator.job_env | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    return subprocess.Popen(
        [python, "-m", "benchmarks.accuracy.launcher"],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _record(plan, launcher, out):
    network.isolate()
    record = _record_loss if isinstance(plan, LossScenario) else _record_fault
    recording = record(plan, partial(running_job, launcher, out))
    (out / f"{plan.seed}.pickle").write_bytes(pickle.dumps(recording))


def _record_fault(plan, running):
    with running(plan) as (ledger, pages):
        samples = _watch(plan, ledger, pages)
        lateness = ledger.true_lateness(plan) if plan.kind in LATE_RANK else None
        truth = (ledger.onset(plan), lateness, ledger.ended)
    return Recording(plan, *truth, samples, os.getloadavg()[0])


def _record_loss(plan, running):
    with running(replace(plan, is_paired=True)) as (ledger, _):
        while not ledger.ended and (
            ledger.steps < _PAIRED_STEPS or time.monotonic() < ledger.step_ends[1] + PAIRED_SECONDS
        ):
            time.sleep(0.2)
        paired = ledger.mean_step(2)
    with running(plan) as (ledger, pages):
        samples = _watch(plan, ledger, pages)
        step = ledger.mean_step(max(plan.onset_step, 2))
        onset = max(ledger.injected_at, ledger.step_ends[max(plan.onset_step - 1, 0)])
    if plan.kind == "cpu_quota":
        quota_folder(plan).rmdir()
    return LossRecording(plan, onset, step, paired, samples, os.getloadavg()[0])


@contextlib.contextmanager
def running_job(launcher, out, plan):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        pages, ledger = Path(folder, "pages"), Ledger.open(Path(folder))
        pages.mkdir()
        Path(folder, "plan").write_bytes(pickle.dumps(plan))
        request = (folder, str(out.absolute() / f"{plan.seed}.log"))
        print(json.dumps(request), file=launcher.stdin, flush=True)
        try:
            yield ledger, pages
        finally:
            ledger.stop_requested = True
            deadline = time.monotonic() + 5
            while not ledger.ended and time.monotonic() < deadline:
                time.sleep(0.1)


def _watch(plan, ledger, pages):
    samples = []

    class Recorder(coordinator.JobWatch):
        def update(self, job, now):
            view = super().update(job, now)
            samples.append(Sample(now, job, view.verdict, dict(view.lateness), view.losses))
            return view

    coordinator.JobWatch = Recorder
    monitor = JobMonitor(Settings(page_dir=str(pages)), lambda pid: NOBODY)
    began = time.monotonic()
    next_sample = began + random.Random(plan.seed).random()
    after_end = 0
    while after_end < _SAMPLES_AFTER_END and next_sample < began + _LONGEST_RUN:
        time.sleep(max(next_sample - time.monotonic(), 0))
        next_sample += Settings.sample_interval
        after_end += ledger.ended
        if not monitor.is_calm():  # This is so in an exporter that nobody asks.
            monitor.sample(())
        if isinstance(plan, LossScenario):
            if ledger.injected_at and time.monotonic() > ledger.injected_at + FAULT_SECONDS:
                break
        elif _seen_enough(plan, ledger.onset(plan), samples):
            break
    monitor.close()
    return samples


def _seen_enough(plan, onset, samples):
    """Only for jobs that would never end by themselves."""
    if onset is None:
        return False
    elapsed = time.monotonic() - onset
    if plan.state == "straggler":
        named = sum(s.at >= onset and s.verdict.state == "straggler" for s in samples)
        return named >= _NAMED_SAMPLES or elapsed > STRAGGLER_LIMIT
    return plan.state == "hung" and not plan.times_out and elapsed > plan.hang_threshold + 6
