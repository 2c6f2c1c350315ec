"""The ways in which a job is spread over its ranks.

Layers sleep instead of computing, on the host or in a kernel, so that runs can share cores.
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.accuracy.scenarios import MANY_COLLECTIVES

# Emulated GPUs compute nothing, so tensors there can be large enough to take time on the wire.
WIDTH = {"cpu": 32, "cuda": 512}
_ACTIVATION_FLOATS = {"cpu": 4096, "cuda": 256 * 1024}
_BLOCKS = 2
_MICROBATCHES = 4


def compute(device, seconds):
    if device == "cuda":
        torch.cuda._sleep(int(seconds * 1e9))  # An emulated cycle is a nanosecond.
    else:
        time.sleep(seconds)


class Busy(torch.autograd.Function):
    """A third of a layer's time forward, and two thirds backward."""

    @staticmethod
    def forward(context, tensor, seconds):
        context.seconds = seconds
        compute(tensor.device.type, seconds / 3)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        compute(gradient.device.type, context.seconds * 2 / 3)
        return gradient, None


class Block(nn.Module):
    def __init__(self, device):
        super().__init__()
        width = WIDTH[device]
        self.up = nn.Linear(width, 2 * width, device=device)
        self.down = nn.Linear(2 * width, width, device=device)

    def forward(self, tensor, seconds):
        return self.down(Busy.apply(self.up(tensor).relu(), seconds))


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.blocks = nn.ModuleList(Block(device) for _ in range(_BLOCKS))

    def forward(self, tensor, seconds):
        for block in self.blocks:
            tensor = block(tensor, seconds / _BLOCKS)
        return tensor


class Layout:
    """`model` is what the optimizer and an evaluation use."""

    def __init__(self, plan, device):
        self.plan, self.device = plan, device
        self.model = self.wrap(Model(device))
        self.loss = torch.zeros(1, device=device)

    def wrap(self, model):
        return model

    def train(self, batch, seconds):
        """One forward and backward pass, with so many seconds of compute."""
        self.model(batch, seconds).sum().backward()


class Ddp(Layout):
    def wrap(self, model):
        # With a bucket for each layer, all but the last are reduced beside the backward pass.
        layer_mib = model.blocks[0].up.weight.nbytes / 2**20
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=layer_mib)


class Fsdp2(Layout):
    def wrap(self, model):
        return _shard(model, init_device_mesh(self.device, (self.plan.world_size,)))


class Mesh(Layout):
    def wrap(self, model):
        mesh = init_device_mesh(self.device, (2, 2), mesh_dim_names=("dp", "tp"))
        for group in mesh.get_all_groups():  # They do not inherit the default group's timeout.
            dist.distributed_c10d._set_pg_timeout(self.plan.group_timeout, group)
        for block in model.blocks:
            styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], styles, src_data_rank=None)
        return _shard(model, mesh["dp"])


def _shard(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


class Pipeline(Layout):
    """Each rank is a stage. All microbatches go forward, and then all go backward."""

    def __init__(self, plan, device):
        super().__init__(plan, device)
        self.activation = torch.empty(_ACTIVATION_FLOATS[device], device=device)
        dist.all_reduce(self.loss)  # Batched transfers need the group's communicator to exist.

    def train(self, batch, seconds):
        stage = dist.get_rank()
        for direction, share in ((1, 1 / 3), (-1, 2 / 3)):
            for _ in range(_MICROBATCHES):
                self.transfer(dist.irecv, stage - direction)
                compute(self.device, seconds * share / _MICROBATCHES)
                self.transfer(dist.isend, stage + direction)
        if self.plan.reduces_loss:
            dist.all_reduce(self.loss)

    def transfer(self, operation, peer):
        if not 0 <= peer < self.plan.world_size:
            return
        if self.plan.batches_transfers:
            for work in dist.batch_isend_irecv([dist.P2POp(operation, self.activation, peer)]):
                work.wait()
        else:
            operation(self.activation, peer).wait()


class Graph(Layout):
    """Most of the compute and the gradients' all-reduce are replayed. The rest comes before."""

    def __init__(self, plan, device):
        super().__init__(plan, device)
        self.captured_seconds = plan.step_seconds / 2
        self.gradients, self.graph = torch.empty(2**20, device=device), torch.cuda.CUDAGraph()
        dist.all_reduce(self.gradients)
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph):
            compute(device, self.captured_seconds)
            dist.all_reduce(self.gradients)

    def train(self, batch, seconds):
        compute(self.device, seconds - self.captured_seconds)
        self.graph.replay()
        if self.plan.reduces_loss:
            dist.all_reduce(self.loss)


class ManyCollectives(Layout):
    def train(self, batch, seconds):
        for _ in range(10):
            compute(self.device, seconds / 10)
            for _ in range(50):
                dist.all_reduce(self.loss)


LAYOUTS = {
    "alone": Layout,
    "ddp": Ddp,
    "fsdp2": Fsdp2,
    "mesh": Mesh,
    "pipeline": Pipeline,
    "graph": Graph,
    MANY_COLLECTIVES: ManyCollectives,
}
