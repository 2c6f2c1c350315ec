"""Two-rank training jobs. Each returns what must be the same with and without the probe."""

import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.support.scenario_runner import RANK, join_group, main, scenario

STEPS = 6


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))


def batches(count=STEPS):
    return DataLoader(torch.randn(4 * count, 8), batch_size=4, shuffle=True)


def train(model, loss_of=None):
    optimizer = torch.optim.Adam(model.parameters())
    losses = []
    for step, batch in enumerate(batches()):
        loss = loss_of(batch) if loss_of else model(batch).square().mean()
        optimizer.zero_grad()
        time.sleep(0.05 * ((step + RANK) % 2))  # So that each rank has to wait in some step.
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    return losses


@scenario
def ddp():
    join_group()
    return train(DistributedDataParallel(network()))


@scenario
def ddp_with_a_hook():
    join_group()
    model, calls = DistributedDataParallel(network()), []

    def hook(state, bucket):
        calls.append(bucket.index())
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: done.value()[0])

    model.register_comm_hook(None, hook)
    return train(model), len(calls)


@scenario
def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join_group()
    model = network()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return train(model)


@scenario
def accumulation():
    join_group()
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = iter(batches(2 * STEPS))
    for _ in range(STEPS):
        with model.no_sync():
            model(next(loader)).sum().backward()
        model(next(loader)).sum().backward()
        optimizer.step()
    return model.module[0].weight.sum().item().hex()


@scenario
def compiled():
    join_group()
    model = network()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def whole(batch):
        return model(batch + functional.all_reduce(batch, "sum", dist.group.WORLD)).mean()

    @torch.compile(backend="aot_eager")
    def step(loader):
        loss = whole(next(loader))
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        dist.barrier()
        loss.backward()
        optimizer.step()
        return loss

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = iter(batches())
    losses = [step(loader).item().hex() for _ in range(STEPS)]
    breaks = sum(counters["graph_break"].values())
    print("graphs and breaks:", counters["stats"]["unique_graphs"], breaks, file=sys.stderr)
    return losses


@scenario
def explicit():
    warnings.simplefilter("ignore", FutureWarning)
    join_group()
    group, other, seen = dist.group.WORLD, 1 - RANK, []
    for async_op in (False, True):
        mine, both = torch.full((4,), RANK + 1.0), torch.arange(8.0)
        pair = [torch.zeros(4), torch.zeros(4)]
        for function, *arguments in (
            (dist.all_reduce, mine),
            (dist.broadcast, mine, 0),
            (dist.all_gather, pair, mine),
            (dist.reduce_scatter_tensor, mine, both),
            (dist.all_gather_into_tensor, both, mine),
            (dist.all_to_all_single, torch.zeros(8), both),
            (dist.gather, mine, None if RANK else pair, 0),
            (dist.scatter, mine, None if RANK else pair, 0),
            (dist.reduce, torch.ones(4), 0),
            (dist.barrier,),
        ):
            work = function(*arguments, async_op=async_op)
            if async_op:
                work.wait()
            seen.append(mine.tolist())
    seen.append(functional.all_reduce(mine, "sum", group).tolist())
    for _ in range(3):
        (dist.recv if RANK else dist.send)(mine, other)
    (dist.irecv if RANK else dist.isend)(mine, other).wait()
    dist.monitored_barrier()
    try:
        dist.broadcast(mine, 7)
    except (RuntimeError, ValueError) as error:
        seen.append(type(error).__name__)
    dist.barrier()
    return seen


@scenario
def accelerate_job():
    from accelerate import Accelerator

    join_group()
    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches(2 * STEPS))
    for batch in loader:
        accelerator.backward(model(batch).sum())
        optimizer.step()


@scenario
def lightning_job():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return self.network(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    devices = int(os.environ["WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, strategy="ddp", max_epochs=1, **quiet
    )
    trainer.fit(Model(), batches(2 * STEPS))


if __name__ == "__main__":
    main()
