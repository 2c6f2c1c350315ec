"""What a seed stands for: a way of losing time, and how much it loses."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.scenarios import Scenario


class Kind(NamedTuple):
    state: str
    cause: str | None
    function: str | None = None  # In the job's code, where the time goes.
    backends: tuple[str, ...] = ("gloo", "nccl")


KINDS = {
    "steady_on_host": Kind("straggler", "compute", "augment_on_cpu"),
    "one_in_five": Kind("straggler", "compute", "augment_on_cpu"),
    "bursty_loader": Kind("straggler", "dataloader", "read_shard"),
    "starved": Kind("slow", "dataloader", "read_shard"),
    "starved_in_bursts": Kind("slow", "dataloader", "read_shard"),
    "starved_alone": Kind("slow", "dataloader", "read_shard"),
    "gc_on_any": Kind("slow", "gc"),
    "gc_on_one": Kind("straggler", "gc"),
    "imbalance": Kind("slow", "imbalance"),
    "heavy_stage": Kind("slow", "stage"),
    "slowdown": Kind("slow", "slowdown"),
    "cpu_quota": Kind("straggler", "cpu"),
    "recompiling": Kind("slow", "compile"),
    "allocator": Kind("straggler", "allocator", backends=("nccl",)),
    "loader_and_gc": Kind("straggler", "dataloader", "read_shard"),
    "starved_and_late": Kind("slow", "dataloader", "read_shard"),
    "slight": Kind("healthy", None),
    "hidden_loader": Kind("healthy", None, backends=("nccl",)),
}
# In these, a second fault of half the size has to be listed too.
SECOND_CAUSES = {"loader_and_gc": "gc", "starved_and_late": "compute"}
FAULT_SECONDS, PAIRED_SECONDS = 36, 6
_HEALTHY_SECONDS = 12


@dataclass(frozen=True)
class LossScenario(Scenario):
    """`size` is what the fault adds to a step on average, as a share of a healthy step."""

    is_paired: bool = False  # Then there is no fault, and uneven work is dealt evenly.

    @property
    def state(self):
        return KINDS[self.kind].state

    @property
    def expected(self):
        kind = KINDS[self.kind]
        is_named = kind.state == "straggler" or kind.cause == "stage"
        return kind.state, kind.cause, (self.rank,) if is_named else ()


def quota_folder(plan):
    """A cgroup of version 1."""
    return Path(f"/sys/fs/cgroup/cpu/gpuvitals-accuracy-{plan.backend}-{plan.seed}")


def loss_scenario(seed, backend):
    draw = random.Random(seed)
    kinds = [name for name, kind in KINDS.items() if backend in kind.backends]
    kind = kinds[seed % len(kinds)]
    layout = draw.choice(("ddp", "ddp", "fsdp2"))
    world_size = {"starved_alone": 1, "recompiling": 2, "allocator": 2}.get(kind, 4)
    step, lead = draw.uniform(0.15, 0.25), 0
    if kind in ("starved_alone", "allocator", "hidden_loader"):
        layout = "alone" if world_size == 1 else "ddp"
    if (backend, layout) == ("gloo", "fsdp2") and kind != "heavy_stage":
        # These ranks all want a CPU at once. With more ranks than cores, even the paired run would
        # lose time to that, and would be no truth for a job without a fault.
        world_size = 2
    if kind in ("allocator", "hidden_loader"):
        lead = 2  # Work on the host then passes while the GPU is busy.
    elif kind in ("imbalance", "slowdown") and backend == "nccl":
        lead = draw.choice((0, 4))
    size = draw.choice((0.01, 0.02, 0.03) if kind == "slight" else (0.4, 0.6, 1.0))
    return LossScenario(
        seed=seed,
        backend=backend,
        layout="pipeline" if kind == "heavy_stage" else layout,
        kind=kind,
        world_size=world_size,
        rank=draw.randrange(world_size),
        size=size,
        onset_step=0 if kind == "heavy_stage" else round(_HEALTHY_SECONDS / step),
        step_seconds=step,
        warm_up_seconds=0.5,
        lead=lead,
        reduces_loss=True,
        batches_transfers=False,
        unevenness=draw.uniform(0, 0.02),
        steps=100_000,
    )
