"""NCCL jobs with one fault each. Reads a job's name from stdin, and forks its ranks.

    NAME FOLDER    ends the job before, and starts this one

The fault begins at step ONSET, on rank 1 unless the job says otherwise.
"""

import ctypes
import itertools
import multiprocessing
import os
import sys
import time

import torch
import torch._dynamo  # Any optimizer imports it, which takes seconds.
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import gpuvitals
from tests.integration.nccl import gpu, models
from tests.integration.nccl.gpu import busy, payload

ONSET = 16
STEP_MS = 120
JOBS = {}


def job(ranks=2, **joining):
    def register(function):
        JOBS[function.__name__] = (function, ranks, joining)
        return function

    return register


class Batches(IterableDataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        for step in itertools.count():
            time.sleep(self.seconds if step >= ONSET else 0)
            yield torch.zeros(4, 1024)


def steps(loader_seconds=0.0, synchronize=True, limit=None):
    """Yields the number of each step, and a batch."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    batches = DataLoader(Batches(loader_seconds), batch_size=None, pin_memory=True)
    for step, batch in enumerate(itertools.islice(batches, limit)):
        yield step, batch.cuda(non_blocking=True)
        optimizer.step()
        if synchronize:
            torch.cuda.synchronize()


def train(model, at_onset=lambda: None, **options):
    for step, batch in steps(**options):
        if step == ONSET:
            at_onset()
        model(batch).sum().backward()


def sleep_for_ever():
    time.sleep(3600)


@job()
def ddp_with_a_slow_loader(rank):
    train(models.ddp_model(2 * STEP_MS), loader_seconds=0.08 * rank)


@job()
def ddp_with_a_hidden_loader(rank):
    train(models.ddp_model(2 * STEP_MS), loader_seconds=0.1 * rank, synchronize=False)


@job()
def ddp_far_ahead(rank):
    model = models.ddp_model(STEP_MS)
    train(model, lambda: models.slow_down(model, 1 + rank / 2), synchronize=False)


@job()
def fsdp_with_a_slow_gpu(rank):
    model = models.fsdp_model(3 * STEP_MS)
    train(model, lambda: models.slow_down(model, 1 + rank / 4))


@job()
def ddp_with_a_stuck_gpu(rank):
    train(models.ddp_model(STEP_MS), lambda: busy(60_000 * rank))


@job(timeout=8)
def ddp_until_the_watchdog_fires(rank):
    train(models.ddp_model(STEP_MS), sleep_for_ever if rank else lambda: None)


@job()
def holding_the_gil(rank):
    train(models.ddp_model(STEP_MS), lambda: ctypes.PyDLL(None).sleep(3600 * rank))


@job()
def only_barriers(rank):
    for step, _ in steps():
        busy(STEP_MS + 60 * rank * (step >= ONSET))
        dist.barrier()


def pipeline_step(rank, activation, stage_ms, batched):
    def move(operation, peer):
        if 0 <= peer < dist.get_world_size():
            if batched:
                (work,) = dist.batch_isend_irecv([dist.P2POp(operation, activation, peer)])
            else:
                work = operation(activation, peer)
            work.wait()

    for direction, share in ((1, 1 / 3), (-1, 2 / 3)):
        for _ in range(4):
            move(dist.irecv, rank - direction)
            busy(stage_ms * share / 4)
            move(dist.isend, rank + direction)


@job(ranks=4)
def pipeline_with_a_slow_stage(rank):
    activation, norm = payload(1), payload(0.001)
    for step, _ in steps():
        pipeline_step(rank, activation, STEP_MS + 80 * (rank == 2 and step >= ONSET), False)
        dist.all_reduce(norm)


@job(ranks=3, eager=True)
def pipeline_with_a_stuck_stage(rank):
    activation = payload(0.01)  # So small that its send ends before it is received.
    for step, _ in steps():
        if step == ONSET and rank == 1:
            sleep_for_ever()
        pipeline_step(rank, activation, STEP_MS / 2, True)


def captured(body):
    body()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        body()
    return graph


def graph_of_a_step(optimizer=None):
    gradients = payload(10)

    def body():
        busy(STEP_MS)
        dist.all_reduce(gradients)
        if optimizer:
            optimizer.step()

    return captured(body), gradients


@job()
def graph_far_ahead(rank):
    """The host queues minutes of work at once, and then waits."""
    graph, _gradients = graph_of_a_step(torch.optim.SGD([torch.nn.Parameter(payload(1))], lr=0.1))
    for number in range(500):
        graph.replay()
        if number < ONSET:
            torch.cuda.synchronize()
    torch.cuda.synchronize()


@job()
def graph_with_a_slow_loader(rank):
    graph, _gradients = graph_of_a_step()
    for _ in steps(loader_seconds=0.08 * rank):
        graph.replay()


@job()
def graph_with_a_stuck_host(rank):
    graph, _gradients = graph_of_a_step()
    for step, _ in steps():
        if step == ONSET and rank:
            sleep_for_ever()
        graph.replay()


@job()
def skips_one_of_two(rank):
    gradients, small = payload(10), payload(1)
    for step, _ in steps():
        busy(STEP_MS / 2)
        if not (step == ONSET and rank):
            dist.all_reduce(gradients)
        dist.broadcast(small, 0)


@job()
def skips_its_only_one(rank):
    gradients = payload(10)
    for step, _ in steps(limit=ONSET + 5):
        busy(STEP_MS / 2)
        if not (step == ONSET and rank):
            dist.all_reduce(gradients)


@job()
def different_sizes(rank):
    tensors = payload(1), payload(2)
    for step, _ in steps():
        busy(STEP_MS / 2)
        dist.all_reduce(tensors[step == ONSET and rank])
        dist.all_reduce(tensors[0])


@job()
def slow_wire(rank):
    from tests.support.emulator import truth

    gradients = payload(10)
    for step, _ in steps():
        truth.set_wire_speed(100 if step >= 2 * ONSET else 1000)
        busy(STEP_MS)
        dist.all_reduce(gradients)


@job(before_joining=lambda rank: rank and sleep_for_ever())
def never_joins(rank):
    dist.all_reduce(payload(1))


@job()
def estimates_the_loss_alone(rank):
    """Rank 0 spins while it waits for its GPU, and so does the rank that waits for rank 0."""
    model, layer = models.ddp_model(STEP_MS), torch.nn.Identity()

    def estimate_loss():
        while rank == 0 and not os.path.exists("enough"):
            layer(payload(1))
            busy(300)
            torch.cuda.synchronize()
        busy(60_000 * (rank == 0))
        torch.cuda.synchronize()

    train(model, estimate_loss)


@job()
def skips_a_backward_pass(rank):
    model = models.ddp_model(STEP_MS / 4)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for number in range(1, ONSET + 5):
        loss = model(torch.zeros(4, 1024, device="cuda")).sum()
        if (number, rank) != (ONSET, 1):
            loss.backward()
            optimizer.step()
            torch.cuda.synchronize()
    dist.barrier()


@job()
def out_of_gpu_memory(rank):
    train(models.ddp_model(STEP_MS), lambda: torch.empty(rank * 2**40, device="cuda"))


def run_rank(name, folder, rank):
    function, ranks, joining = JOBS[name]
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    os.makedirs("dumps", exist_ok=True)
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1"  # Without it, torch 2.6 writes no dump at all.
    os.environ["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = f"{folder}/dump-now-"
    for variable in ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):  # New, and old.
        os.environ[variable] = f"{folder}/dumps/trace_"
    if before_joining := joining.pop("before_joining", None):
        os.environ["GPUVITALS_RENDEZVOUS"] = f"file://{folder}/store"  # As no variable names it.
    gpuvitals.watch()
    if before_joining:
        before_joining(rank)
    gpu.join(**joining)
    function(rank)


def main():
    fork, running = multiprocessing.get_context("fork"), []
    for line in itertools.chain(sys.stdin, [""]):
        for process in running:
            process.kill()
            process.join()
        if line:
            name, folder = line.rstrip("\n").split(" ", 1)
            ranks = range(JOBS[name][1])
            running = [fork.Process(target=run_rank, args=(name, folder, n)) for n in ranks]
            for process in running:
                process.start()
            print(*(process.pid for process in running), flush=True)


if __name__ == "__main__":
    main()
