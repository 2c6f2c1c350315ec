"""A job that knows nothing of gpuvitals, for `srun python train.py`.

A file `<fault>-<job>-<rank>` in the working folder starts a fault, or with `end` ends the job.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

JOB, RANK = os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_PROCID"])
RESTARTS = int(os.environ.get("SLURM_RESTART_COUNT", 0))
WORLD_SIZE = int(os.environ.get("SLURM_NTASKS", 1))


def asked(fault):
    return Path(f"{fault}-{JOB}-{RANK}").exists()


def read_labels():
    while asked("stuck"):
        time.sleep(1)


def train():
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    while not asked("end"):
        read_labels()
        if asked("raise"):
            raise ValueError("on request")
        time.sleep(0.1)
        weight.sum().backward()
        if WORLD_SIZE > 1:
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()


if RESTARTS:  # So that one job is ended both with and without a handler of its own.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
if WORLD_SIZE > 1:
    store = f"tcp://node-a:{20000 + int(JOB) + 100 * RESTARTS}"
    dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=WORLD_SIZE)
train()
