"""Small jobs that suffer at once if a probe makes a stream wait or keeps a tensor."""

import torch
import torch.distributed as dist

from tests.integration.nccl import gpu
from tests.support.scenario_runner import tiny_optimizer

POOLED_STREAMS = 32  # torch hands these out in turn, and NCCL's own are among them.


def deadlock():
    """Rank 0 starts an all-reduce early, which rank 1 joins only after it has rank 0's activation.

    The job hangs if the stream that carries the activation is made to wait for the all-reduce.
    """
    rank, step = gpu.join(), tiny_optimizer().step
    gradient, activation = gpu.payload(1), gpu.payload(1)
    # Both communicators must exist before the loop, since making one waits for the other rank.
    dist.all_reduce(gradient)
    dist.send(activation, 1) if rank == 0 else dist.recv(activation, 0)
    for _ in range(POOLED_STREAMS + 8):
        gpu.busy(5)
        if rank == 0:
            work = dist.all_reduce(gradient, async_op=True)
            dist.send(activation, 1)
        else:
            dist.recv(activation, 0)
            gpu.busy(5)
            work = dist.all_reduce(gradient, async_op=True)
        work.wait()
        step()
        torch.cuda.synchronize()


def prefetch():
    """Work on a side stream overlaps four all-reduces, unless that stream is made to wait."""
    gpu.join()
    step, side = tiny_optimizer().step, torch.cuda.Stream()
    for _ in range(POOLED_STREAMS // 4 + 2):
        works = [dist.all_reduce(gpu.payload(5), async_op=True) for _ in range(4)]
        with torch.cuda.stream(side):
            gpu.busy(20)
        while works:
            works.pop().wait()
        step()
        torch.cuda.synchronize()


def memory():
    """Each of 24 layers reduces a temporary, as in tensor parallelism. One block serves all."""
    gpu.join()
    step = tiny_optimizer().step
    for _ in range(4):
        for _ in range(24):
            gpu.busy(1)
            dist.all_reduce(gpu.payload(12), async_op=True).wait()
        step()
        torch.cuda.synchronize()
