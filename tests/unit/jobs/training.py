"""A DDP job whose loader sleeps 30 ms. It trains until the file that it is given exists.

Each rank then leaves beside that file how long its batches really took, which on a busy machine
is longer than was asked for.
"""

import itertools
import json
import os
import sys
import time

import torch
import torch.distributed as dist


class Sleepy(torch.utils.data.IterableDataset):
    def __init__(self):
        self.naps = []

    def __iter__(self):
        batch = torch.ones(4)
        while True:
            began = time.perf_counter()
            time.sleep(0.030)
            self.naps.append(time.perf_counter() - began)
            yield batch


def main(stop_file):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data, stop = Sleepy(), torch.zeros(1)
    loader = torch.utils.data.DataLoader(data, batch_size=None)
    for batch in itertools.takewhile(lambda _: not stop.item(), loader):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
        stop[0] = os.path.exists(stop_file)
        dist.broadcast(stop, 0)
    with open(f"{stop_file}.{dist.get_rank()}", "w") as report:
        json.dump(data.naps, report)
    del model
    dist.barrier()
    dist.destroy_process_group()


main(sys.argv[1])
