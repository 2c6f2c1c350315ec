"""Splits the training thread's wall time by what it is doing, from `import torch` on."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from time import monotonic_ns
from typing import Any

# Where one lies inside another, as a checkpoint inside an evaluation, the first of these counts.
PAUSES = ("compile", "checkpoint", "evaluation")
ACTIVITIES = ("startup", "training", *PAUSES)
_MAX_FROZEN_MODULES = 1024


class Activities:
    """Each nanosecond goes to one activity. Totals include the activity that is under way."""

    def __init__(self, began_at: int) -> None:
        self._start(began_at)
        os.register_at_fork(after_in_child=lambda: self._start(monotonic_ns()))

    def _start(self, now: int) -> None:
        self.current, self.is_starting = "startup", True
        self.evaluated: weakref.ref[Any] | None = None  # A layer that has left training mode.
        self.frozen_modules: deque[int] = deque(maxlen=_MAX_FROZEN_MODULES)  # By id.
        self.paused = self.compiling = 0  # Totals without the activity that is under way.
        self._since = now
        self._totals = dict.fromkeys(ACTIVITIES, 0)
        self._depths = dict.fromkeys(PAUSES, 0)
        self._lock = threading.RLock()  # A signal's handler may save a checkpoint at any moment.

    def total(self, activity: str) -> int:
        if self.evaluated is not None:
            self.check_evaluated()
        if activity != self.current:
            return self._totals[activity]
        with self._lock:
            self._switch()
            return self._totals[activity]

    def first_step_ended(self) -> int:
        """Returns the time that it has taken to get there."""
        with self._lock:
            self.is_starting = False
            self._switch()
            return sum(self._totals.values())

    def enter(self, pause: str) -> bool:
        """Returns True, to tell it from a failure."""
        with self._lock:
            self._depths[pause] += 1
            self._switch()
        return True

    def leave(self, pause: str) -> None:
        with self._lock:
            self._depths[pause] = max(self._depths[pause] - 1, 0)
            self._switch()

    def begin_evaluating(self, model: Any) -> None:
        with self._lock:
            self.evaluated = weakref.ref(model)
            self._switch()

    def training_goes_on(self) -> None:
        """A module that is still out of training mode is frozen, and not being evaluated."""
        with self._lock:
            self.check_evaluated()
            if self.evaluated is not None:
                self.frozen_modules.append(id(self.evaluated()))
                self.evaluated = None
                self._switch()

    def check_evaluated(self) -> None:
        """Lightning puts a model back into training mode without calling its `train`."""
        evaluated = self.evaluated
        model = evaluated and evaluated()
        if model is None or vars(model).get("training"):
            with self._lock:
                if self.evaluated is evaluated:
                    self.evaluated = None
                    self._switch()

    def _switch(self) -> None:
        now = monotonic_ns()
        elapsed, self._since = now - self._since, now
        self._totals[self.current] += max(elapsed, 0)
        totals = self._totals
        self.paused, self.compiling = totals["evaluation"] + totals["checkpoint"], totals["compile"]
        usual = "startup" if self.is_starting else "training"
        current = usual if self.evaluated is None else "evaluation"
        for pause in reversed(PAUSES):
            if self._depths[pause]:
                current = pause
        self.current = current
