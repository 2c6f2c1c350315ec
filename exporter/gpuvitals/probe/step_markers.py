"""Chooses, among the things that a job repeats, the one that marks its steps."""

from __future__ import annotations

from .parts import Parts

# The weakest evidence is first. Once one has marked a step, those before it no longer do.
FORWARD, BACKWARD, BATCH, OPTIMIZER, JOB = range(5)
_REMARKS = (
    "a step is a forward pass, since the job has no optimizer and no DataLoader",
    "a step is a backward pass, since the job has no optimizer and no DataLoader",
    "a step is a batch, since the job has no optimizer",
    "",
    "the job marks its steps with gpuvitals.step()",
)
_MAX_FOLLOWERS = 65536  # A job may have one optimizer for each parameter.


class StepMarkers:
    def __init__(self, parts: Parts) -> None:
        self.current = -1
        self.sole_marker: int | None = None  # The usual case: one optimizer, which marks the steps.
        self._parts = parts
        self._leader: int | None = None
        self._followers: set[int] = set()

    def accepts(self, marker: int) -> bool:
        if marker > self.current:
            self.current, self.sole_marker = marker, None
            self._parts.on("steps", _REMARKS[marker])
        return marker == self.current

    def accepts_optimizer(self, optimizer: int) -> bool:
        """The first optimizer to step marks the steps, until another steps twice without it."""
        followers = self._followers
        self.sole_marker = None
        if self._leader in (None, optimizer) or optimizer in followers:
            self._leader = optimizer
            followers.clear()
            if self.accepts(OPTIMIZER):
                self.sole_marker = optimizer
            return self.current == OPTIMIZER
        if len(followers) < _MAX_FOLLOWERS:
            followers.add(optimizer)
        return False
