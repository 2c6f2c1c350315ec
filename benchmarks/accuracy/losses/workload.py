"""One rank of a job that loses time. The causes are real, but sleep where they would compute."""

import gc
import os
import random
import time

import torch

from benchmarks.accuracy.losses.scenarios import quota_folder
from benchmarks.accuracy.workload import Rank

_QUOTA_PERIOD = 0.02
_SPIN_SECONDS = 0.012
_MEMORY_FRACTION = 0.01


def augment_on_cpu(seconds):
    time.sleep(seconds)


def read_shard(seconds):
    time.sleep(seconds)


class SlowGarbage:
    """A cycle, so that only the collector frees it."""

    def __init__(self, seconds):
        self.seconds, self.itself = seconds, self

    def __del__(self):
        time.sleep(self.seconds)


class LossRank(Rank):
    def __init__(self, plan, rank, ledger):
        super().__init__(plan, rank, ledger)
        self.mean_delay = plan.size * plan.step_seconds
        self.compiled = torch.compile(_double, backend=self.slow_compiler, dynamic=False)
        self.shape = 1

    def has(self, *kinds, alone=False):
        plan = self.plan
        if plan.kind not in kinds or plan.is_paired or self.step < plan.onset_step:
            return False
        self.ledger.injected_at = self.ledger.injected_at or time.monotonic()
        return not alone or self.rank == plan.rank

    def every(self, steps, share=1.0):
        """The delay of this step, for a fault that strikes once in so many."""
        return share * self.mean_delay * steps * (self.step % steps == 0)

    def load(self):
        if self.has("bursty_loader", "loader_and_gc", alone=True):
            read_shard(self.every(4))
        if self.has("starved", "starved_alone", "starved_and_late"):
            read_shard(self.mean_delay)
        if self.has("starved_in_bursts"):
            read_shard(self.every(8))
        if self.has("hidden_loader"):
            read_shard(0.6 * self.plan.step_seconds)

    def break_down(self):
        plan = self.plan
        if self.has("steady_on_host", "slight", alone=True):
            augment_on_cpu(self.mean_delay)
        if self.has("one_in_five", alone=True):
            augment_on_cpu(self.every(5))
        if self.has("starved_and_late", alone=True):
            augment_on_cpu(self.mean_delay / 2)
        if self.has("gc_on_one", alone=True):
            self.collect(self.every(6))
        if self.has("gc_on_any", "loader_and_gc"):
            turn = random.Random(plan.seed + self.step).randrange(plan.world_size)
            delay = self.every(4) if plan.kind == "gc_on_any" else self.mean_delay * 2
            is_due = plan.kind == "gc_on_any" or self.step % 4 == 2
            self.collect(delay if is_due and turn == self.rank else 0)
        if plan.kind == "cpu_quota":
            self.spin()
        if plan.kind == "recompiling":
            self.shape += self.has("recompiling") and self.step % 8 == 0
            with torch._dynamo.config.patch(recompile_limit=999):
                self.compiled(torch.ones(self.shape))

    def compute_seconds(self):
        plan, seconds = self.plan, super().compute_seconds()
        if self.has("slowdown"):
            return seconds + self.mean_delay
        if plan.kind not in ("imbalance", "heavy_stage"):
            return seconds
        # One rank has all of the extra work in each step, or each has its even share.
        extra = 3 * self.mean_delay if plan.kind == "imbalance" else 6 * self.mean_delay
        turn = random.Random(plan.seed + self.step).randrange(plan.world_size)
        if self.has(plan.kind):
            return seconds + extra * (
                self.rank == (turn if plan.kind == "imbalance" else plan.rank)
            )
        return seconds + extra / plan.world_size

    def end_step(self):
        if self.plan.kind == "allocator":
            self.allocate()
            time.sleep(0.85 * self.plan.step_seconds)  # Hidden, unless a retry drains the GPU.
        super().end_step()

    def allocate(self):
        """No cached block fits a tensor that keeps growing, and two do not fit in the memory."""
        if self.step == 0:
            torch.cuda.set_per_process_memory_fraction(_MEMORY_FRACTION)
        if self.has("allocator", alone=True) and self.step % 2:
            allowed = _MEMORY_FRACTION * torch.cuda.get_device_properties(self.rank).total_memory
            size = int(allowed / 2) + (self.step - self.plan.onset_step) * 2**20
            torch.empty(size, dtype=torch.uint8, device="cuda")

    def spin(self):
        plan = self.plan
        if self.has("cpu_quota", alone=True) and self.step == plan.onset_step:
            folder = quota_folder(plan)
            folder.mkdir(exist_ok=True)
            share = _SPIN_SECONDS / (_SPIN_SECONDS + self.mean_delay)
            (folder / "cpu.cfs_period_us").write_text(str(round(_QUOTA_PERIOD * 1e6)))
            (folder / "cpu.cfs_quota_us").write_text(
                str(max(round(share * _QUOTA_PERIOD * 1e6), 1000))
            )
            (folder / "cgroup.procs").write_text(str(os.getpid()))
        is_spinning = self.rank == plan.rank and self.step >= plan.onset_step and not plan.is_paired
        time.sleep(0 if is_spinning else _SPIN_SECONDS)  # The same time, and no load on the cores.
        end = time.thread_time() + _SPIN_SECONDS * is_spinning
        while time.thread_time() < end:
            pass

    def slow_compiler(self, graph, inputs):
        time.sleep(8 * self.mean_delay if self.step else 0)
        return graph.forward

    @staticmethod
    def collect(seconds):
        if seconds:
            SlowGarbage(seconds)
            gc.collect(0)


def _double(tensor):
    return tensor * 2
