"""What a job itself knows of its run, in a file that its processes and the recorder all map.

Nothing here comes from the probe, so it is the truth that verdicts are scored against.
"""

import ctypes
import itertools
import mmap
import statistics

_MAX_STEPS = 4096
_STEPS_BEFORE = 12
_SETTLING_STEPS = 2


class Ledger(ctypes.Structure):
    """Times are those of `time.monotonic()`, and 0 until the event."""

    _fields_ = (
        ("injected_at", ctypes.c_double),
        ("steps", ctypes.c_int),
        ("step_ends", ctypes.c_double * _MAX_STEPS),  # On a rank with no fault, and on its GPU.
        ("stop_requested", ctypes.c_bool),
        ("ended", ctypes.c_bool),  # Every rank is gone.
    )

    @classmethod
    def open(cls, folder):
        with open(folder / "ledger", "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def add_step(self, ended_at):
        if self.steps < _MAX_STEPS:
            self.step_ends[self.steps] = ended_at
            self.steps += 1

    def onset(self, plan):
        """A host that runs ahead injects a slowdown or a hang before the GPUs get to that step."""
        if not self.injected_at:
            return None
        if plan.state == "failed" or plan.kind in ("stopped", "slow_network", "never_joins"):
            return self.injected_at
        if self.steps < plan.onset_step:
            return None
        return max(self.injected_at, self.step_ends[plan.onset_step - 1])

    def healthy_step(self, plan):
        end = min(self.steps, plan.onset_step)
        return self._median_step(max(end - _STEPS_BEFORE - 1, 0), end)

    def delay(self, plan):
        """What a late rank is given in each step."""
        return plan.size * self.healthy_step(plan)

    def true_lateness(self, plan):
        """What the late rank costs the job in each step.

        On NCCL, streams and queued work can hide a part of the delay, so the truth is the median
        step under the fault, less the median step before it. On gloo it is the delay itself, which
        is always drawn on the step's critical path. The step's growth would not do there, since it
        also holds every change in the load on the cores that the runs share.
        """
        if plan.backend == "gloo":
            return self.delay(plan) if self.injected_at else None
        first = plan.onset_step + _SETTLING_STEPS
        if self.steps < first + 2:
            return None
        return self._median_step(first, self.steps) - self.healthy_step(plan)

    def mean_step(self, first):
        first += _SETTLING_STEPS
        return (self.step_ends[self.steps - 1] - self.step_ends[first]) / (self.steps - 1 - first)

    def _median_step(self, first, end):
        return statistics.median(b - a for a, b in itertools.pairwise(self.step_ends[first:end]))
