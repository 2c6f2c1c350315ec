"""A job with no torch in it: processes that sleep and write their pages as the probe does.

python -m benchmarks.ranks FOLDER JOB_ID UUID...   starts one rank per UUID, until stdin closes
"""

import os
import random
import select
import subprocess
import sys
import time

from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Group, TimedStep
from gpuvitals.probe.page import PageWriter

STEP_SECONDS = 0.2
OPS = ("broadcast", "all_reduce", "all_reduce", "all_reduce")


class Job:
    def __init__(self, folder, job_id, uuids):
        command = [sys.executable, __file__, str(folder), job_id, *uuids]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pids = [int(self._process.stdout.readline()) for _ in uuids]

    def finish(self):
        self._process.communicate()


def train(folder, job_id, rank, uuids):
    identity = {"rank": rank, "local_rank": rank, "world_size": len(uuids), "gpu_uuid": uuids[rank]}
    page = PageWriter(folder, identity, time.monotonic_ns())
    page.write_note(layout.RENDEZVOUS, {"job_id": job_id, "attempt": 0})
    page.add_group("0", range(len(uuids)), "nccl")
    for part in ("steps", "dataloader", "collectives", "progress", "launch", "memory"):
        page.set_part(part, "on")
    os.write(1, b"%d\n" % os.getpid())
    while not select.select([0], [], [], STEP_SECONDS)[0]:
        now = time.monotonic_ns()
        page.heartbeat(now)
        page.loader_waited(about(400_000), now)
        page.series("cuda_launch", method="canary").record(about(4200))
        durations = [about(3_000_000) for _ in OPS]
        for op, duration in zip(OPS, durations, strict=True):
            page.collective_series(0, op).count_call(2**24)
            page.collective_series(0, op).record_transfer(duration, 2**24)
        for field in (Group.ENQUEUED, Group.STARTED, Group.COMPLETED):
            page.groups[0][field] = max(page.groups[0][field], 0) + len(OPS)
        waited, duration = sum(durations), round(STEP_SECONDS * 1e9)
        page.add_timed_step(TimedStep(page.end_step(now), duration, 0, waited, {0: (waited, 0)}))
    page.exited(0, time.monotonic_ns())


def about(nanoseconds):
    return round(nanoseconds * random.lognormvariate(0, 0.2))


if __name__ == "__main__":
    _, folder, job_id, *uuids = sys.argv
    for rank in range(len(uuids)):
        if os.fork() == 0:
            train(folder, job_id, rank, uuids)
            os._exit(0)
    for _ in uuids:
        os.wait()
