"""How often the right function is named, in real jobs with one fault each.

    python -m benchmarks.places [--backend nccl] [--runs 21] [--first-seed 0] [--at-once 3]

A run is right if the function that its verdicts name most often is the faulty one. On NCCL every
seventh run has a slow GPU instead, and is right if it says so and never names a line.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.places.plans import Plan, plan_for
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY
from tests.support.emulator import Emulator
from tests.support.launching import JOB_ENV
from tests.support.tools import ROOT
from tests.support.waiting import eventually

WATCHED_SECONDS = 30  # From the onset.
ENOUGH_ANSWERS = 5
WAITS_FOR_GPU = "(waits for its GPU)"


class Outcome(NamedTuple):
    plan: Plan
    answers: Counter
    delay: float | None  # From the onset to the first right answer.
    last: str

    @property
    def right(self):
        if self.plan.function is None:
            return set(self.answers) == {WAITS_FOR_GPU}
        return [name for name, _ in self.answers.most_common(1)] == [self.plan.function]


def run(plan, backend, launcher):
    answers, delay, last = Counter(), None, ""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.write(launcher.stdin.fileno(), f"{backend} {plan.seed} {folder}\n".encode())
        onset = Path(folder, "onset")
        eventually(Path(folder, "pages").exists, 120)
        monitor = JobMonitor(Settings(page_dir=f"{folder}/pages"), lambda pid: NOBODY)
        elapsed = 0.0
        while elapsed < WATCHED_SECONDS and answers.total() < ENOUGH_ANSWERS:
            time.sleep(Settings.sample_interval)
            elapsed = time.time() - onset.stat().st_mtime if onset.exists() else 0.0
            for job in monitor.sample(()).jobs:
                verdict = job.view.verdict
                last = f"{verdict.state}, {verdict.cause}"
                if verdict.state == "failed":
                    raise SystemExit(f"{plan}: {verdict.summary}")
                waits = any("waits for its GPU" in line for line in verdict.evidence)
                if answer := WAITS_FOR_GPU if waits else getattr(verdict.location, "function", ""):
                    answers[answer] += 1
                    if delay is None and answer == (plan.function or WAITS_FOR_GPU):
                        delay = elapsed
        monitor.close()
    outcome = Outcome(plan, answers, delay, last)
    print("right" if outcome.right else "WRONG", *plan, dict(answers), last, flush=True)
    return outcome


def report(title, outcomes):
    if outcomes:
        wrong = sum(bool(outcome.answers) and not outcome.right for outcome in outcomes)
        print(f"{title}: {sum(o.right for o in outcomes)} of {len(outcomes)} right, {wrong} wrong")
    if delays := [outcome.delay for outcome in outcomes if outcome.right]:
        print(f"  after {statistics.median(delays):.0f} s in the median, {max(delays):.0f} at most")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3)
    options = parser.parse_args()
    backend, seeds = options.backend, range(options.first_seed, options.first_seed + options.runs)
    with tempfile.TemporaryDirectory() as scratch:
        python, paths = sys.executable, os.pathsep.join([str(ROOT), str(ROOT / "exporter")])
        env = {**os.environ, **JOB_ENV, "PYTHONPATH": paths}
        if backend == "nccl":
            emulator = Emulator(Path(scratch, "gpus"))
            python, env = emulator.python, env | emulator.job_env
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            subprocess.Popen(
                [python, "-m", "benchmarks.places.jobs"], env=env, **pipes
            ) as launcher,
            ThreadPoolExecutor(options.at_once) as pool,
        ):
            launcher.stdout.readline()
            outcomes = list(pool.map(lambda n: run(plan_for(n, backend), backend, launcher), seeds))
    report("Host-side faults", [outcome for outcome in outcomes if outcome.plan.function])
    report("Slow GPUs", [outcome for outcome in outcomes if not outcome.plan.function])
    print(f"Load: {os.getloadavg()[1]:.1f} on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()
