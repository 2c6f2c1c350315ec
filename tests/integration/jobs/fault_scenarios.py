"""Small real gloo jobs that each go wrong in one way. All run at once, forked from one import."""

import contextlib
import datetime
import multiprocessing
import os
import signal
import sys
import time

import torch
import torch._dynamo  # Optimizers import it, which takes seconds.
import torch.distributed as dist

import gpuvitals

FOREVER = 3600


def steps(count):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    for number in range(1, count + 1):
        yield number
        optimizer.step()


def absent(rank):
    for number in steps(20):
        if (rank, number) == (1, 10):
            time.sleep(FOREVER)
        dist.all_reduce(torch.ones(4))


def different_calls(rank):
    for _ in steps(5):
        dist.all_reduce(torch.ones(4))
    if rank == 1:
        dist.broadcast(torch.ones(8), 0)
    else:
        dist.all_reduce(torch.ones(4))


def skipping(rank):
    for number in steps(10):
        if (rank, number) != (1, 4):
            dist.all_reduce(torch.ones(4))
    time.sleep(FOREVER)


def uneven_batches(rank, join=False):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with model.join() if join else contextlib.nullcontext():
        for _ in steps(5 + rank):
            model(torch.ones(2)).sum().backward()


def uneven_batches_joined(rank):
    uneven_batches(rank, join=True)


def timing_out(rank):
    group = dist.new_group()
    for _ in steps(5):
        dist.all_reduce(torch.ones(4), group=group)
    group.set_timeout(datetime.timedelta(seconds=12))
    if rank == 1:
        time.sleep(FOREVER)
    dist.all_reduce(torch.ones(4), group=group)


def stuck_in_a_mesh(rank):
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for number in steps(20):
        if (rank, number) == (3, 6):
            time.sleep(FOREVER)
        dist.all_reduce(torch.ones(4), group=rows[rank // 2])
        dist.all_reduce(torch.ones(4), group=columns[rank % 2])


def stuck_in_a_pipeline(rank):
    tensor = torch.ones(4)
    for number in steps(20):
        if rank > 0:
            dist.recv(tensor, rank - 1)
        if (rank, number) == (1, 6):
            time.sleep(FOREVER)
        if rank < 2:
            dist.send(tensor, rank + 1)
            dist.recv(tensor, rank + 1)
        if rank > 0:
            dist.send(tensor, rank - 1)


def raising(rank):
    for number in steps(20):
        if (rank, number) == (2, 6):
            raise ZeroDivisionError
        dist.all_reduce(torch.ones(4))


def meeting_on_a_spare_port(rank):
    for _ in steps(5):
        dist.all_reduce(torch.ones(4))
    time.sleep(FOREVER)


JOBS = {
    absent: 3,
    different_calls: 2,
    skipping: 3,
    uneven_batches: 2,
    uneven_batches_joined: 2,
    timing_out: 2,
    stuck_in_a_mesh: 4,
    stuck_in_a_pipeline: 3,
    raising: 3,
    meeting_on_a_spare_port: 2,
}


def run_rank(job, rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(JOBS[job]), MASTER_PORT=str(port))
    sys.argv[0] = job.__name__
    if job is meeting_on_a_spare_port:
        os.environ["GPUVITALS_RENDEZVOUS"] = "tcp://127.0.0.1:29000"
    gpuvitals.watch()
    dist.init_process_group("gloo")
    dist.barrier()
    while not os.path.exists(sys.argv[1]):  # Until the test has seen every job's id.
        time.sleep(0.05)
    job(rank)
    # Peers get time to read the last message. The group is left alone: destroying it can deadlock.
    time.sleep(1)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for port, (job, size) in enumerate(JOBS.items(), 29500):
        for rank in range(size):
            fork.Process(target=run_rank, args=(job, rank, port)).start()
    signal.pause()
