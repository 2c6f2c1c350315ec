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
        if plan.state == "failed" or plan.kind in ("stopped", "slow_network"):
            return self.injected_at
        if self.steps < plan.onset_step:
            return None
        return max(self.injected_at, self.step_ends[plan.onset_step - 1])

    def healthy_step(self, plan):
        end = min(self.steps, plan.onset_step)
        return self._median_step(max(end - _STEPS_BEFORE - 1, 0), end)

    def step_growth(self, plan):
        """The truth of lateness: the median step under the fault, less the median step before it.

        That is what the job loses. It leaves out whatever part of the injected delay is hidden
        behind communication, a pipeline's bubble or the work that a host has queued.
        """
        first = plan.onset_step + _SETTLING_STEPS
        if self.steps < first + 2:
            return None
        return self._median_step(first, self.steps) - self.healthy_step(plan)

    def _median_step(self, first, end):
        return statistics.median(b - a for a, b in itertools.pairwise(self.step_ends[first:end]))
