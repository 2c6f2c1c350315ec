"""Small real jobs that are each slow in one place. All run at once, forked from one import.

slow_places.py BACKEND FOLDER
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which takes seconds.
import torch.distributed as dist
from torch.utils.data import DataLoader

import gpuvitals
from tests.integration.nccl import gpu

BACKEND, FOLDER = sys.argv[1:3]
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
STEP_SECONDS = 0.1
FAULT_SECONDS = 0.15
ONSET = 20


def compute(seconds=STEP_SECONDS):
    gpu.busy(seconds * 1000) if DEVICE == "cuda" else time.sleep(seconds)


def steps(batches=range(10**6)):
    """Yields the number of each step, or 0 before the onset. Then computes, reduces and waits."""
    weight = torch.nn.Parameter(torch.zeros(4, device=DEVICE))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for number, _ in enumerate(batches):
        yield number if number >= ONSET else 0
        compute()
        dist.all_reduce(weight.data)
        optimizer.step()
        weight[0].item()


def augment_on_cpu():
    time.sleep(FAULT_SECONDS)  # augment_on_cpu


def get_batch(seconds):
    rows = [time.sleep(seconds / 4) for _ in range(4)]  # get_batch
    return torch.zeros(len(rows)).to(DEVICE)


def upload_metrics():
    time.sleep(5 * FAULT_SECONDS)  # upload_metrics


def decode_image(seconds):
    time.sleep(seconds)  # decode_image


class Images:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.01)
        decode_image(self.seconds if index >= ONSET else 0)
        return index


def slow_line(rank):
    for begun in steps():
        if begun and rank:
            augment_on_cpu()


def no_loader(rank):
    for begun in steps():
        get_batch(0.01 + FAULT_SECONDS * bool(begun and rank))


def one_step_in_five(rank):
    for number in steps():
        if number and number % 5 == 0 and rank:
            upload_metrics()


def slow_loader(rank, workers=0, everywhere=False):
    seconds = (FAULT_SECONDS + STEP_SECONDS) * max(workers, 1) * (everywhere or rank)
    for _ in steps(DataLoader(Images(seconds), batch_size=None, num_workers=workers)):
        pass


def slow_workers(rank):
    slow_loader(rank, workers=2)


def all_starved(rank):
    slow_loader(rank, workers=2, everywhere=True)


def all_slower(rank):
    for number in steps():
        if number >= 4 * ONSET:
            augment_on_cpu()


def slow_gpu(rank):
    """Its host waits at another line than its peer's, which is not to be blamed for it."""
    loss = torch.zeros(1, device=DEVICE)
    for begun in steps():
        compute(FAULT_SECONDS * bool(begun and rank))
        loss.item()


JOBS = {
    "gloo": (slow_line, no_loader, one_step_in_five, slow_loader, all_starved, all_slower),
    "nccl": (slow_line, no_loader, slow_workers, slow_gpu),
}


def run_rank(job, rank):
    folder = Path(FOLDER, f"{BACKEND}-{job.__name__}")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    gpuvitals.watch()
    if BACKEND == "nccl":
        gpu.join()
    else:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    job(rank)


if __name__ == "__main__":
    fork, pids = multiprocessing.get_context("fork"), {}
    for job in JOBS[BACKEND]:
        for rank in range(2):
            process = fork.Process(target=run_rank, args=(job, rank))
            process.start()
            pids[job.__name__] = process.pid
    print(json.dumps(pids), flush=True)
    signal.pause()
