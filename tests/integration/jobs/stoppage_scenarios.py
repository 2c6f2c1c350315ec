"""Small real gloo jobs that pause, hang or die: `stoppage_scenarios.py FOLDER [CGROUP]`.

All run at once, forked from one import. FOLDER/go ends the work of those that only pause.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which takes seconds.
import torch.distributed as dist
from torch.utils.data import DataLoader

import gpuvitals

FOLDER = Path(sys.argv[1])
SECRET = "patient 4711"
JOBS = {}


def job(ranks=2, world_size=None, joins=True):
    def register(function):
        JOBS[function] = (ranks, world_size or ranks, joins)
        return function

    return register


def mount_the_dataset():
    time.sleep(3600)


def train(batches=range(1000), each=lambda step, model: None):
    """A step for which `each` returns True has no backward pass."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, _ in enumerate(batches, 1):
        loss = model(torch.ones(2)).sum()
        if not each(step, model.module):
            loss.backward()
            optimizer.step()
    return model  # gloo can deadlock if it is destroyed.


def in_step_8(rank, action):
    def each(step, model):
        if (step, dist.get_rank()) == (8, rank):
            action(model)

    return each


@job(ranks=3, joins=False)
def late_to_join(rank):
    while rank == 1 and not (FOLDER / "join").exists():
        time.sleep(0.2)
    dist.init_process_group("gloo")
    train(range(10))
    time.sleep(1)


@job(joins=False)
def without_its_store(rank):
    if rank == 0:
        mount_the_dataset()
    dist.init_process_group("gloo")


@job(ranks=2, world_size=4, joins=False)
def never_started(rank):
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=4)


@job(joins=False)
def only_imports_torch(rank):
    time.sleep(3600)


@job(ranks=3)
def stuck_in_generate(rank):
    def generate(model):
        model(torch.ones(2))
        time.sleep(3600)

    train(each=in_step_8(1, generate))


def pause(work):
    def estimate_loss(model):
        while not (FOLDER / "go").exists():
            work(model)

    model = train(range(12), in_step_8(0, estimate_loss))
    time.sleep(1)
    return model


@job()
def runs_forward_passes(rank):
    pause(lambda model: (model(torch.ones(2)), time.sleep(0.3)))


@job()
def writes_a_file(rank):
    pause(lambda _: ((FOLDER / "shard").write_bytes(bytes(200_000)), time.sleep(0.2)))


@job()
def computes(rank):
    pause(lambda _: sum(range(100_000)))


@job(ranks=1, joins=False)
def compiles_after_a_pause(rank):
    """The hook that listens for forward passes must be gone before the compiler looks."""
    warnings.filterwarnings("error", message=".*global hooks.*")
    torch._dynamo.config.error_on_recompile = True
    model, (batch,) = torch.nn.Linear(2, 2), DataLoader([torch.ones(2)])
    while not torch.nn.modules.module._global_forward_pre_hooks:
        time.sleep(0.1)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for _ in range(2):
        compiled(batch)
        time.sleep(1.5)
        assert not torch.nn.modules.module._global_forward_pre_hooks


def skip_in_step_8(step, model):
    return (step, dist.get_rank()) == (8, 1)


@job()
def skips_a_batch(rank):
    _model = train(DataLoader(range(100)), skip_in_step_8)
    dist.barrier()


@job()
def skips_with_no_loader(rank):
    _model = train(range(100), skip_in_step_8)
    time.sleep(1)


class Samples:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 10 and os.environ["RANK"] == "1":
            self.fault()
        return 0


def load(fault):
    train(DataLoader(Samples(fault), num_workers=1), lambda *_: time.sleep(0.05))


@job()
def loses_a_worker(rank):
    load(lambda: os.kill(os.getpid(), signal.SIGKILL))


@job()
def raises_in_a_worker(rank):
    load(lambda: int(SECRET))


@job()
def raises_in_a_library(rank):
    train(each=in_step_8(1, lambda _: json.loads(SECRET)))


@job(ranks=1, joins=False)
def fills_its_cgroup(rank):
    if len(sys.argv) > 2:
        Path(sys.argv[2], "cgroup.procs").write_text(str(os.getpid()))
        for _ in DataLoader(range(10**6)):
            if (FOLDER / "fill").exists():
                _ = b"x" * 2**30
            time.sleep(0.1)


def run_rank(function, rank, port):
    _, world_size, joins = JOBS[function]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(port))
    sys.argv[0] = function.__name__
    is_elsewhere = (function, rank) == (late_to_join, 1)  # It has an exporter of its own.
    os.environ["GPUVITALS_ADVERTISE_ADDRESS"] = f"127.0.0.1:{9477 + is_elsewhere}"
    if is_elsewhere:
        os.environ["GPUVITALS_PAGE_DIR"] = str(FOLDER / "other-pages")
    gpuvitals.watch()
    if joins:
        dist.init_process_group("gloo")
        while not (FOLDER / "begin").exists():  # Until the test has seen the job's id.
            time.sleep(0.1)
    function(rank)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for port, (function, (ranks, _, _)) in enumerate(JOBS.items(), 29500):
        for rank in range(ranks):
            fork.Process(target=run_rank, args=(function, rank, port)).start()
    signal.pause()
