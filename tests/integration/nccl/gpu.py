"""What a job needs to run alike on the emulator and on real GPUs. Import it inside the job."""

import datetime
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist

on_emulator = "EMULATOR_NCCL_US" in os.environ
_CALIBRATION_CYCLES = 50_000_000


def join(timeout=120, eager=False, backend="nccl"):
    """Joins the other ranks through a file in the current folder, and returns this rank."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if gpus < ranks:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    device = torch.device("cuda", rank % gpus)
    torch.cuda.set_device(device)
    _cycles_per_millisecond()
    dist.init_process_group(
        backend,
        f"file://{Path.cwd()}/store",
        datetime.timedelta(seconds=timeout),
        ranks,
        rank,
        device_id=device if eager else None,
    )
    return rank


def busy(milliseconds):
    """Keeps the current stream busy, and returns at once."""
    torch.cuda._sleep(round(milliseconds * _cycles_per_millisecond()))


def payload(milliseconds):
    """A tensor that takes this long on the emulator's wire. Real links are faster."""
    return torch.empty(round(milliseconds * 250_000), device="cuda")


@functools.cache
def _cycles_per_millisecond():
    if on_emulator:
        return 1_000_000
    times = []
    for _ in range(5):  # The shortest counts, since another rank may share the GPU.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(_CALIBRATION_CYCLES)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return _CALIBRATION_CYCLES / min(times)
