"""What a seed stands for: a kind of job, and what goes wrong in it and when."""

import datetime
import random
from dataclasses import dataclass

from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES

LAYOUTS = {
    "gloo": ("ddp", "fsdp2", "mesh", "pipeline"),
    "nccl": ("ddp", "fsdp2", "mesh", "pipeline", "graph"),
}
MANY_COLLECTIVES = "500_collectives"  # A layout that is drawn only with a late rank.
# The verdict that each fault should get: its state and cause.
EXPECTED = {
    "slow_loader": ("straggler", "dataloader"),
    "slow_compute": ("straggler", "compute"),
    "slow_network": ("straggler", "network"),
    "stopped": ("hung", "stopped"),
    "stuck": ("hung", "compute"),
    "stuck_loader": ("hung", "dataloader"),
    "stuck_gpu": ("hung", "gpu"),
    "holding_gil": ("hung", "compute"),
    "never_joins": ("hung", "rendezvous"),
    "killed": ("failed", "exited"),
    "out_of_memory": ("failed", "oom"),
    "raised": ("failed", "exited"),
}
LATE_RANK = ("slow_loader", "slow_compute")
NOT_DRAWN = (
    "a slow GPU or network inside a CUDA graph, and a GPU that is stuck in a kernel outside DDP"
)
# The number of kinds shares no factor with that of the layouts, so seeds in a row pair them all.
_KINDS = (
    *("healthy", "slow_loader", "slow_compute", "stopped", MANY_COLLECTIVES, "killed", "healthy"),
    *("slow_compute", "stuck", "slow_loader", "slow_network", "healthy", "stuck_loader"),
    *("slow_compute", "stuck_gpu", MANY_COLLECTIVES, "raised", "slow_loader", "healthy"),
    *("holding_gil", "slow_compute", "never_joins", "out_of_memory"),
)
_DEFAULT_TIMEOUT = 600  # Seconds, as torch has it for NCCL.
_SHORT_TIMEOUTS, _LONG_TIMEOUTS = (12, 18), (36, 40)  # Beside the hang threshold of 30 s.


@dataclass(frozen=True)
class Scenario:
    seed: int
    backend: str
    layout: str
    kind: str
    world_size: int
    rank: int  # the faulty one
    size: float  # of a slowdown, as a share of the steps just before it
    onset_step: int
    step_seconds: float  # of compute in a healthy step
    warm_up_seconds: float  # at most; each rank draws its own for each of the first two steps
    lead: int  # the steps by which a host may run ahead of its GPU
    reduces_loss: bool  # whether a pipeline or a graph is followed by an all-reduce of its own
    batches_transfers: bool  # whether a pipeline uses batch_isend_irecv
    unevenness: float  # Each rank's compute varies by up to this share from step to step.
    steps: int
    timeout: float = _DEFAULT_TIMEOUT  # from the onset of a hang
    stage_unevenness: float = 0.0  # A pipeline's stages differ by up to this share, for good.
    evaluation_step: int | None = None
    evaluation_on_rank_0: bool = False
    checkpoint_step: int | None = None
    checkpoint_seconds: float = 0.0

    @property
    def state(self):
        """The state that the verdict should reach."""
        return EXPECTED[self.kind][0] if self.kind in EXPECTED else "healthy"

    @property
    def times_out(self):
        """NCCL's watchdog does not see the collectives in a graph, so those hang for ever."""
        if self.kind == "never_joins":  # The others wait for ten minutes.
            return False
        if (self.backend, self.kind, self.rank) == ("nccl", "stopped", 0):
            return False  # The watchdogs block on the store, which that rank serves.
        return self.state == "hung" and (self.layout != "graph" or self.reduces_loss)

    @property
    def hang_threshold(self):
        is_absent = self.kind == "never_joins"
        return DEFAULT_RULES.hang_seconds_absent if is_absent else DEFAULT_RULES.hang_seconds

    @property
    def group_timeout(self):
        """NCCL's watchdog counts from when a host issued the work, which is early by its lead."""
        bubble = 1.75 if self.layout == "pipeline" else 1
        return datetime.timedelta(seconds=self.timeout + self.lead * self.step_seconds * bubble)

    @property
    def fails_first(self):
        """Whether a timeout ends the hang before it has lasted long enough to be called one."""
        return self.times_out and self.timeout in _SHORT_TIMEOUTS


def scenario(seed, backend):
    draw = random.Random(seed)
    layout, kind = _layout_and_kind(seed, backend, draw)
    # With more ranks, 500 collectives would need more CPU than the runs can share.
    world_size = 2 if layout == MANY_COLLECTIVES else 4
    step = draw.uniform(0.1, 0.3) if layout in ("ddp", "graph") else draw.uniform(0.25, 0.5)
    lead = draw.choice((0, 0, 4, 12)) if backend == "nccl" else 0
    rank = draw.randrange(world_size)
    if (layout, kind) == ("pipeline", "slow_loader"):
        rank = 0  # A later stage's loader is hidden while the pipeline fills, and costs nothing.
    common = {
        "seed": seed,
        "backend": backend,
        "layout": layout,
        "kind": kind,
        "world_size": world_size,
        "rank": rank,
        "size": draw.choice((0.2, 0.25, 0.3, 0.4, 0.6, 1.0)),
        "onset_step": _earliest_onset(layout, step) + lead + round(draw.uniform(1, 4) / step),
        "step_seconds": step,
        "warm_up_seconds": draw.uniform(0.5, 2),
        "lead": lead,
        "reduces_loss": draw.random() < 0.5,
        "batches_transfers": draw.random() < 0.5,
    }
    if kind != "healthy":
        if EXPECTED[kind][0] == "hung" and kind != "never_joins":
            common["timeout"] = draw.choice(_SHORT_TIMEOUTS + _LONG_TIMEOUTS)
        # Uneven steps hide a part of a delay, so more would blur the truth of lateness itself.
        return Scenario(**common, unevenness=draw.uniform(0, 0.02), steps=100_000)
    steps = round(20 / step)
    return Scenario(
        **common,
        unevenness=draw.choice((0.05, 0.2, 0.3, 0.4)),
        steps=steps,
        stage_unevenness=draw.choice((0.0, 0.2)) if layout == "pipeline" else 0.0,
        evaluation_step=round(steps * draw.uniform(0.3, 0.5)),
        evaluation_on_rank_0=draw.random() < 0.5,
        checkpoint_step=round(steps * draw.uniform(0.6, 0.8)),
        checkpoint_seconds=draw.choice((2, 4, 8, 35)),  # The last is past the hang threshold.
    )


def _layout_and_kind(seed, backend, draw):
    layout, kind = LAYOUTS[backend][seed % len(LAYOUTS[backend])], _KINDS[seed % len(_KINDS)]
    if kind == MANY_COLLECTIVES:
        return kind, draw.choice(LATE_RANK)
    if kind == "stuck_gpu":
        return ("ddp", kind) if backend == "nccl" else (layout, "stuck")
    if (layout, kind) == ("graph", "slow_network"):
        return "ddp", kind
    return layout, kind


def _earliest_onset(layout, step_seconds):
    """Faults begin after the opening steps, all of which the probe times: 12, or at most 64."""
    if layout == MANY_COLLECTIVES:
        return 48  # Such a job has only the 12.
    return 66 if step_seconds < 0.26 else 20
