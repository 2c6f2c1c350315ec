"""A DDP job that misbehaves on request: `train.py FOLDER INIT_METHOD [RANK WORLD_SIZE]`.

A file FOLDER/<fault>-<rank> starts a fault, and FOLDER/end ends the job.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

FOLDER = Path(sys.argv[1])
SLOW_SECONDS = 0.25  # Far above the noise of a busy machine.


def asked(fault):
    return (FOLDER / f"{fault}-{dist.get_rank()}").exists()


class Batches(IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(SLOW_SECONDS * asked("slow-loader"))
            yield torch.ones(2, 4)


def read_labels():
    while asked("stuck"):
        time.sleep(0.05)


def join():
    place = dict(zip(("rank", "world_size"), map(int, sys.argv[3:]), strict=False))
    if restarts := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        # gloo could otherwise read the addresses that the last attempt left in the store.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"restart-{restarts}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        dist.init_process_group("gloo", init_method=sys.argv[2], **place)


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Batches(), batch_size=None):
        read_labels()
        if asked("raise"):
            (FOLDER / f"raise-{dist.get_rank()}").unlink()
            raise ValueError("on request")
        time.sleep(0.05)
        model(batch).sum().backward()
        optimizer.step()
        ending = torch.tensor(int((FOLDER / "end").exists()))
        dist.all_reduce(ending)
        if ending:
            break


join()
train()  # gloo can deadlock if a model outlives its process group.
dist.barrier()
dist.destroy_process_group()
