"""One rank of a real job, and the faults that are injected into it."""

import collections
import ctypes
import io
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import gpuvitals
from benchmarks.accuracy import network
from benchmarks.accuracy.layouts import LAYOUTS, WIDTH, Model, compute
from tests.support.emulator import truth

_EVALUATION_BATCHES = 12
_EVALUATION_BATCH_SECONDS = 0.6
_SLOW_WIRE_MB_S = 20
_FOR_EVER = 3600  # Seconds.
_TOO_MANY_BYTES = 1 << 50


class Batches(IterableDataset):
    def __init__(self, width, before_each=lambda: None):
        self.width, self.before_each = width, before_each

    def __iter__(self):
        while True:
            self.before_each()
            yield torch.ones(8, self.width)


class SlowDisk(io.BytesIO):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def write(self, data):
        time.sleep(self.seconds)
        self.seconds = 0
        return super().write(data)


class Rank:
    def __init__(self, plan, rank, ledger):
        self.plan, self.rank, self.ledger = plan, rank, ledger
        self.device = "cuda" if plan.backend == "nccl" else "cpu"
        self.draw = random.Random(plan.seed * plan.world_size + rank)
        self.weight = 1 + self.draw.uniform(-1, 1) * plan.stage_unevenness
        self.step = 0
        self.keeps_ledger = rank == (plan.rank + 1) % plan.world_size
        self.ledger_thread = ThreadPoolExecutor(1)
        self.steps_on_gpu = collections.deque()  # An event for the end of each.

    def suffers(self, kind):
        plan = self.plan
        if (kind, self.rank) != (plan.kind, plan.rank) or self.step < plan.onset_step:
            return False
        self.ledger.injected_at = self.ledger.injected_at or time.monotonic()
        return True

    def load(self):
        if self.suffers("slow_loader"):
            # A slow loader costs nothing until the GPU has run out of queued work.
            while self.steps_on_gpu:
                self.steps_on_gpu.popleft().synchronize()
            time.sleep(self.ledger.delay(self.plan))
        if self.suffers("stuck_loader"):
            time.sleep(_FOR_EVER)

    def compute_seconds(self):
        plan = self.plan
        share = self.weight * (1 + self.draw.uniform(-1, 1) * plan.unevenness)
        warm_up = self.draw.uniform(0, plan.warm_up_seconds) if self.step < 2 else 0
        delay = self.ledger.delay(plan) if self.suffers("slow_compute") else 0
        return share * plan.step_seconds + warm_up + delay

    def break_down(self):
        if self.step != self.plan.onset_step:
            return
        if self.suffers("stopped"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.suffers("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.suffers("raised"):
            raise ValueError("injected")
        if self.suffers("out_of_memory"):
            torch.empty(_TOO_MANY_BYTES, dtype=torch.uint8, device=self.device)
        if self.suffers("stuck"):
            time.sleep(_FOR_EVER)
        if self.suffers("stuck_gpu"):
            compute(self.device, _FOR_EVER)
        if self.suffers("holding_gil"):
            ctypes.PyDLL(None).sleep(_FOR_EVER)
        if self.suffers("slow_network"):
            if self.device == "cuda":
                truth.set_wire_speed(_SLOW_WIRE_MB_S)
            else:
                network.throttle()

    def end_step(self):
        """With no lead the host waits for its GPU here, as it does in `loss.item()`."""
        event = None
        if self.device == "cuda":
            event = torch.cuda.Event()
            event.record()
            self.steps_on_gpu.append(event)
        if self.keeps_ledger:
            self.ledger_thread.submit(self.note_end, event)
        while len(self.steps_on_gpu) > self.plan.lead:
            self.steps_on_gpu.popleft().synchronize()

    def note_end(self, event):
        if event is not None:
            event.synchronize()
        self.ledger.add_step(time.monotonic())

    def batches(self, *before_each):
        dataset = Batches(WIDTH[self.device], *before_each)
        for batch in DataLoader(dataset, batch_size=None):
            yield batch.to(self.device, non_blocking=True)

    def evaluate(self, model):
        alone = self.plan.evaluation_on_rank_0
        if self.rank == 0 or not alone:
            model, batches = Model(self.device) if alone else model, self.batches()
            with torch.no_grad():
                for _ in range(_EVALUATION_BATCHES):
                    model(next(batches), 3 * _EVALUATION_BATCH_SECONDS).sum().item()
        dist.barrier()

    def train(self):
        plan = self.plan
        layout = LAYOUTS[plan.layout](plan, self.device)
        optimizer = torch.optim.SGD(layout.model.parameters(), lr=1e-6)
        batches = self.batches(self.load)
        for self.step in range(plan.steps):
            batch = next(batches)
            self.break_down()
            layout.train(batch, self.compute_seconds())
            optimizer.step()
            optimizer.zero_grad()
            self.end_step()
            if self.step == plan.evaluation_step:
                self.evaluate(layout.model)
            if self.step == plan.checkpoint_step and self.rank == 0:
                torch.save(Model("cpu").state_dict(), SlowDisk(plan.checkpoint_seconds))


def run_rank(kind, plan, rank, ledger):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(plan.world_size))
    gpuvitals.watch()
    torch.set_num_threads(1)
    if plan.backend == "nccl":
        torch.cuda.set_device(rank)
    if (plan.kind, plan.rank) == ("never_joins", rank):
        ledger.injected_at = time.monotonic()
        time.sleep(_FOR_EVER)
    dist.init_process_group(plan.backend, timeout=plan.group_timeout)
    kind(plan, rank, ledger).train()
    dist.barrier()
    dist.destroy_process_group()
