"""DDP jobs of two ranks, of which rank 1 is slow. Forks one for each line on stdin.

BACKEND SEED FOLDER    The job ends once that folder is gone.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # Any optimizer imports it, which takes seconds.
import torch.distributed as dist
from torch.utils.data import DataLoader

import gpuvitals
from benchmarks.places.plans import ONSET_STEP, STEP_SECONDS, plan_for
from tests.integration.nccl import gpu

WORKERS = 2
KERNELS_THAT_FILL_THE_QUEUE = 1500
DOCUMENT = json.dumps([{"id": number, "text": "word " * 8} for number in range(5000)])


def read_shard(until):
    time.sleep(max(until - time.monotonic(), 0))


def tokenize(until):
    while time.monotonic() < until:
        [float(len(word)) for word in DOCUMENT[:20000].split()]


def parse_json(until):
    while time.monotonic() < until:
        json.loads(DOCUMENT)


def resize_on_cpu(until):
    while time.monotonic() < until:
        torch.nn.functional.interpolate(torch.ones(1, 3, 128, 128), 256, mode="bilinear")


def run_ffmpeg(until):
    subprocess.run(["sleep", f"{max(until - time.monotonic(), 0):.3f}"], check=True)


class Job(torch.nn.Module):
    """It is the dataset too."""

    def __init__(self, plan, rank, device):
        super().__init__()
        self.plan, self.rank, self.device = plan, rank, device
        self.layer = torch.nn.Linear(8, 8, device=device)

    def delay(self, step):
        plan = self.plan
        strikes = self.rank == 1 and step >= ONSET_STEP and step % plan.every == 0
        return strikes * plan.size * plan.every * STEP_SECONDS

    def suffer(self, place, step):
        if place == self.plan.place and (delay := self.delay(step)):
            if place == "workers":  # Prefetching hides this much.
                delay = WORKERS * (delay + STEP_SECONDS * self.plan.every)
            globals()[self.plan.fault](time.monotonic() + delay)

    def __len__(self):
        return 10**6

    def __getitem__(self, step):
        time.sleep(0.005)
        self.suffer("workers" if torch.utils.data.get_worker_info() else "loader", step)
        return torch.ones(8)

    def forward(self, batch, step):
        self.suffer("forward", step)
        seconds = STEP_SECONDS + (self.plan.place == "gpu") * self.delay(step)
        kernels = KERNELS_THAT_FILL_THE_QUEUE if self.plan.fault == "fills_the_queue" else 1
        for _ in range(kernels):
            gpu.busy(1000 * seconds / kernels) if self.device == "cuda" else time.sleep(seconds)
        return self.layer(batch).sum()


def run_rank(backend, seed, folder, rank):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GPUVITALS_PAGE_DIR=f"{folder}/pages")
    gpuvitals.watch()
    if backend == "nccl":
        gpu.join()
    else:
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    plan = plan_for(seed, backend)
    job = Job(plan, rank, "cuda" if backend == "nccl" else "cpu")
    model = torch.nn.parallel.DistributedDataParallel(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    loader = DataLoader(job, num_workers=WORKERS * (plan.place == "workers"))
    for step, batch in enumerate(loader):
        if step == ONSET_STEP:
            Path(folder, "onset").touch()
        job.suffer("loop", step)
        loss = model(batch.to(job.device), step)
        if plan.fault == "waits_early":
            loss.item()
        loss.backward()
        optimizer.step()
        if plan.fault != "fills_the_queue":
            loss.item()


def run_job(backend, seed, folder):
    os.setpgrp()
    for rank in range(2):
        fork.Process(target=run_rank, args=(backend, int(seed), folder, rank)).start()
    while os.path.exists(folder):
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    print(flush=True)
    for line in sys.stdin:
        fork.Process(target=run_job, args=line.split()).start()
