"""Trains with DDP on the emulator until it is stopped, and keeps the truth in `truth-RANK.json`."""

import itertools
import json
import time
from collections import deque
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.integration.nccl import gpu
from tests.support.emulator import truth

GPU_MILLISECONDS = 300
LOADER_SECONDS = (0.2, 0.3)  # By rank, as is the next.
BALLAST_MIB = (1000, 2000)
WARM_UP_STEPS = 4  # DDP replaces its buckets during these, and the probe times none of them.
STEPS_AHEAD = 3  # With this much queued on the GPU, a delay of the host changes no device time.


class SlowBatches(IterableDataset):
    def __init__(self, seconds):
        self.seconds, self.waits = seconds, []

    def __iter__(self):
        for step in itertools.count():
            began = time.monotonic()
            time.sleep(self.seconds)
            self.waits.append(time.monotonic() - began)
            yield step


def main():
    rank = gpu.join()
    # The layers' gradients take 4, 8 and 16 MiB, and each fills a bucket.
    widths = itertools.pairwise((1024, 1024, 2048, 2048))
    layers = nn.Sequential(*[nn.Linear(*pair, bias=False, device="cuda") for pair in widths])
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    _ballast = torch.empty(BALLAST_MIB[rank] << 20, dtype=torch.uint8, device="cuda")
    batches, step_ends, warm_since = SlowBatches(LOADER_SECONDS[rank]), deque(), 0

    for step in DataLoader(batches, batch_size=None):
        if step == WARM_UP_STEPS:
            warm_since = time.monotonic_ns()
        gpu.busy(GPU_MILLISECONDS * (STEPS_AHEAD if step == 2 else 1))
        model(torch.empty(8, 1024, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        step_ends.append(torch.cuda.current_stream().record_event())
        if len(step_ends) > STEPS_AHEAD:
            step_ends.popleft().synchronize()
        if warm_since:
            write_truth(rank, batches.waits, warm_since)


def write_truth(rank, loader_waits, since):
    all_reduces = [record for record in truth.collectives(since) if record.op == "all_reduce"]
    facts = {
        "all_reduce_seconds": [record.duration / 1e9 for record in all_reduces],
        "loader_seconds": loader_waits,
        "free_bytes": torch.cuda.mem_get_info()[0],
    }
    draft = Path(f"draft-{rank}.json")
    draft.write_text(json.dumps(facts))
    draft.replace(f"truth-{rank}.json")


if __name__ == "__main__":
    main()
