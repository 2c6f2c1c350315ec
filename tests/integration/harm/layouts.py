"""Training under each of torch's own parallel layouts. Each returns what must not change."""

import gc

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.integration.nccl import gpu

WIDTH = 1024  # A layer's weights take 4 MiB.
STEPS = 8


def layers(count=4):
    return nn.Sequential(*[nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(count)])


def train(model, rows=8, backward=None, after_step=lambda: None):
    """Returns the losses. The host reads none before the end, so it may run ahead of the GPU."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for seed in DataLoader(range(STEPS), batch_size=None):
        gpu.busy(30)
        batch = torch.full((rows, WIDTH), (seed + dist.get_rank() + 1) / STEPS, device="cuda")
        if backward:
            losses.append(backward(batch))
        else:
            loss = model(batch).square().mean()
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    # The emulator's kernels compute nothing, so its losses are whatever the memory held.
    return [] if gpu.on_emulator else [loss.item().hex() for loss in losses]


def release_finished_tensors():
    """torch holds the tensors of DDP's collectives until its watchdog has seen them finish and
    another collective starts. Forcing both keeps the watchdog's timing out of the peak.
    """
    torch.cuda.synchronize()
    dist.group.WORLD._wait_for_pending_works()
    # The probe does not see a call on the backend, so this does not prompt it to let go as well.
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    backend.allreduce([torch.empty(1, device="cuda")]).wait()


def ddp():
    gpu.join()
    model = layers()
    model.register_buffer("statistics", torch.zeros(16, device="cuda"))
    return train(DistributedDataParallel(model, bucket_cap_mb=4), after_step=first_steps_settle())


def first_steps_settle():
    """DDP replaces its buckets in its second step, and the old ones must be free by the third."""
    steps = iter(range(STEPS))
    return lambda: next(steps) < 2 and release_finished_tensors()


def ddp_deleted():
    """The memory of a model that is gone serves what comes next, such as an evaluation."""
    losses = ddp()
    release_finished_tensors()
    gc.collect()
    left = torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    gpu.payload(200)
    return losses, left


def ddp_with_hook():
    """The hook reduces a temporary copy of the bucket, which must not outlive its step."""
    gpu.join()
    model = DistributedDataParallel(layers(1))
    model.register_comm_hook(None, fp16_compress_hook)
    return train(model, after_step=release_finished_tensors)


def sharded(mesh):
    model = layers()
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return train(fully_shard(model, mesh=mesh))


def fsdp2():
    gpu.join(eager=True)
    return sharded(dist.init_device_mesh("cuda", (dist.get_world_size(),)))


def hsdp():
    gpu.join()
    return sharded(dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard")))


def tensor_parallel():
    gpu.join()
    mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    blocks = [parallelize_module(layers(2), mesh, plan) for _ in range(4)]
    return train(nn.Sequential(*blocks), rows=1024)


def pipeline_parallel():
    rank, stages, model = gpu.join(), dist.get_world_size(), layers(1)
    device = torch.device("cuda", torch.cuda.current_device())
    # With these examples the stages need not send each other their shapes.
    inputs = torch.empty(2, WIDTH, device=device, requires_grad=rank > 0)
    outputs = torch.empty(2, WIDTH, device=device, requires_grad=True)
    stage = pipelining.PipelineStage(model, rank, stages, device, (inputs,), (outputs,))
    if gpu.on_emulator:  # The stages vote on that by multiplying, which takes a real kernel.
        stage._warmup_forward_vote = lambda *_, **__: torch.ones(1, dtype=torch.int32).cuda()
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)

    def backward(batch):
        losses = []
        schedule.step(batch) if rank == 0 else schedule.step(target=batch, losses=losses)
        return losses[0].detach() if losses else batch[0, 0].clone()

    return train(model, backward=backward)


def gloo_with_cuda_tensors():
    rank = gpu.join(backend="gloo")
    sums = torch.full((2, 4), rank + 1.0).cuda()

    def reduce():
        dist.all_reduce(sums[0])
        dist.all_reduce(sums[1], async_op=True).wait()

    # This way DDP never replaces its bucket, which gloo's threads would free at no fixed moment.
    model = DistributedDataParallel(layers(1), find_unused_parameters=True)
    return train(model, after_step=reduce), sums.tolist()
