"""What a seed stands for: a fault, its size and its rhythm."""

import random
from typing import NamedTuple

# Each of these is also the name of the function that should be named.
HOST_FAULTS = ("read_shard", "tokenize", "parse_json", "resize_on_cpu", "run_ffmpeg")
PLACES = ("loop", "forward", "loader", "workers")
# The host waits at the step's end, before the collective too, or only on a full launch queue.
GPU_FAULTS = ("waits_last", "waits_early", "fills_the_queue")
STEP_SECONDS = 0.1
ONSET_STEP = 30


class Plan(NamedTuple):
    seed: int
    fault: str
    place: str  # The faulty function is called from there.
    size: float  # The extra time, as a share of a healthy step, on average.
    every: int  # It strikes one step in so many.

    @property
    def function(self):
        return self.fault if self.fault in HOST_FAULTS else None


def plan_for(seed, backend):
    draw = random.Random(seed)
    size, every = draw.choice((0.3, 0.5, 1.0)), draw.choice((1, 1, 5))
    if backend == "nccl" and seed % 7 == 6:
        return Plan(seed, GPU_FAULTS[seed // 7 % len(GPU_FAULTS)], "gpu", size, every)
    return Plan(seed, HOST_FAULTS[seed % len(HOST_FAULTS)], PLACES[seed % len(PLACES)], size, every)
