"""A job with no torch in it: processes that sleep and write their pages as the probe does.

python -m benchmarks.ranks FOLDER JOB_ID GROUPS STEP_SECONDS STRIDE UUID...

It starts one rank for each UUID, and runs until stdin closes.
"""

import os
import random
import select
import subprocess
import sys
import time

from gpuvitals.demo.stacks import BATCH_NANOSECONDS, write_samples
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.probe.collectives.sampling import OPENING_STEPS, is_chosen
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Device, Group, Header, StepFlag, StepTotals, TimedStep
from gpuvitals.probe.page import PageWriter

STEP_SECONDS = 0.2
OPS = ("broadcast", "all_reduce", "all_reduce", "all_reduce")
# What each step adds to a slot of the page. Every other signal is written once.
GROWING = {
    "training": 200_000_000,
    "forward": 60_000_000,
    "backward": 120_000_000,
    "optimizer": 19_000_000,
    "gc": 50_000,
    "cpu_wait": 20_000,
    "own_cost": 100_000,
    "samples": 32,
    "tokens": 65_536,
}
FIXED = {"cpu_affinity": 64, "cpu_quota": 16_000, "stride": 1, "data_parallel": 8}


class Job:
    def __init__(self, folder, job_id, uuids, groups=1, step_seconds=STEP_SECONDS, stride=1):
        command = [
            sys.executable,
            __file__,
            *map(str, (folder, job_id, groups, step_seconds, stride)),
            *uuids,
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pids = [int(self._process.stdout.readline()) for _ in uuids]

    def finish(self):
        self._process.communicate()


def train(folder, job_id, rank, uuids, groups, step_seconds, stride):
    identity = {"rank": rank, "local_rank": rank, "world_size": len(uuids), "gpu_uuid": uuids[rank]}
    page = PageWriter(folder, identity, time.monotonic_ns())
    page.write_note(layout.RENDEZVOUS, {"job_id": job_id, "attempt": 0})
    for group in range(groups):
        page.add_group(str(group), range(len(uuids)), "nccl")
    set_up(page, uuids[rank])
    os.write(1, b"%d\n" % os.getpid())
    while not select.select([0], [], [], step_seconds)[0]:
        step(page, time.monotonic_ns(), step_seconds, stride)
    page.exited(0, time.monotonic_ns())


def set_up(page, uuid):
    device = page.devices[page.add_device(uuid, 0)]
    for field in (Device.ALLOCATED, Device.RESERVED, Device.PEAK_ALLOCATED):
        device[field] = 800 * 2**20
    for part in ("steps", "dataloader", "collectives", "progress", "launch", "memory", "profile"):
        page.set_part(part, "on")
    for signal in SIGNALS:
        page.set_signal(signal.slot, FIXED.get(signal.slot, 0))


def step(page, now, seconds=STEP_SECONDS, stride=1):
    """Writes a step's totals and the signals, and its times and stack samples when they are due."""
    number = page.words[Header.STEPS] + 1
    is_timed = number <= OPENING_STEPS or is_chosen(number, stride)
    page.words[Header.STRIDE] = 1 if number <= OPENING_STEPS else stride
    page.heartbeat(now)
    page.loader_waited(loader_wait := about(400_000), now)
    page.series("cuda_launch", method="canary").record(about(4200))
    waits = {group: (communicate(page, group, is_timed), 0) for group in range(len(page.groups))}
    page.end_step(now)
    duration = round(seconds * 1e9)
    gc, cpu_wait = GROWING["gc"], GROWING["cpu_wait"]
    flags = StepFlag.TIMED * is_timed + StepFlag.ON_GPU
    page.add_totals(*StepTotals(number, duration, loader_wait, gc, cpu_wait, 0, 0, 0, flags))
    if is_timed:
        waited = sum(wait for wait, _ in waits.values())
        page.add_timed_step(TimedStep(number, duration, loader_wait, waited, waits))
    for slot, amount in GROWING.items():
        page.set_signal(slot, number * amount)
    if number % round(BATCH_NANOSECONDS / duration) == 0:
        write_samples(page, is_late=False, now=now)


def communicate(page, group, is_timed):
    """Returns how long the group's collectives took, if they are timed."""
    timed = OPS if is_timed else ()
    durations = [about(3_000_000) for _ in timed]
    for op, duration in zip(timed, durations, strict=True):
        page.collective_series(group, op).count_call(2**24)
        page.collective_series(group, op).record_transfer(duration, 2**24)
    for field in (Group.ENQUEUED, Group.STARTED, Group.COMPLETED):
        page.groups[group][field] = max(page.groups[group][field], 0) + len(OPS)
    return sum(durations)


def about(nanoseconds):
    return round(nanoseconds * random.lognormvariate(0, 0.2))


if __name__ == "__main__":
    _, folder, job_id, groups, step_seconds, stride, *uuids = sys.argv
    for rank in range(len(uuids)):
        if os.fork() == 0:
            train(folder, job_id, rank, uuids, int(groups), float(step_seconds), int(stride))
            os._exit(0)
    for _ in uuids:
        os.wait()
