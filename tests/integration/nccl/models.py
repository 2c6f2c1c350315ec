"""Real models whose GPU time is made of kernels of a known length."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.integration.nccl.gpu import busy

LAYERS = 4
LAYER_MS = 8.39  # What a layer's 8 MiB of gradients take on the emulator's wire.


class Compute(torch.autograd.Function):
    """A third of a layer's time forward, and two thirds backward."""

    @staticmethod
    def forward(context, tensor, milliseconds):
        context.milliseconds = milliseconds
        busy(milliseconds / 3)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        busy(context.milliseconds * 2 / 3)
        return gradient, None


class Layer(nn.Linear):
    def __init__(self, milliseconds):
        super().__init__(1024, 2048, bias=False, device="cuda")
        self.milliseconds = milliseconds

    def forward(self, tensor):
        return Compute.apply(super().forward(tensor)[:, :1024], self.milliseconds)


def layers(milliseconds):
    return nn.Sequential(*(Layer(milliseconds / LAYERS) for _ in range(LAYERS)))


class Checkpointed(nn.Sequential):
    def forward(self, tensor):
        return checkpoint(super().forward, tensor, use_reentrant=True)


def ddp_model(milliseconds, checkpointed=False):
    """Each layer is one bucket."""
    model = Checkpointed(layers(milliseconds)) if checkpointed else layers(milliseconds)
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=8)


def fsdp_model(milliseconds):
    from torch.distributed.fsdp import fully_shard

    model = layers(milliseconds)
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


def slow_down(model, factor):
    for module in model.modules():
        if isinstance(module, Layer):
            module.milliseconds *= factor
