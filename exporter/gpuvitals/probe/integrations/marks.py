"""The job's own calls of `gpuvitals.step` and `gpuvitals.phase`."""

from __future__ import annotations

import numbers
import sys
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any, Callable

from ..hooking import warn
from .base import Integration

Ending = Callable[[bool], object]  # It is told whether the block ran to its end.


class MarksIntegration(Integration):
    """A wrong argument gets one warning. An exception would end a job only when it is watched."""

    part = "marks"
    runs_in_compiled_code = True
    _warned: frozenset[str] = frozenset()

    def install(self, module: Any) -> None:
        recorder = self.recorder

        def step(tokens: object, samples: object) -> None:
            recorder.guarded(self.part, self._step, tokens, samples)

        def begin_phase(name: object) -> Ending | None:
            return recorder.guarded(self.part, self._begin_phase, name)

        hooks = {hook.__name__: recorder.uncompiled(hook) for hook in (step, begin_phase)}
        vars(sys)["_gpuvitals_marks"] = SimpleNamespace(**hooks)

    def _step(self, tokens: object, samples: object) -> None:
        session = self.recorder.session or self.recorder.active()
        if session is None or self.recorder.process.captures:
            return
        for unit, count in (("tokens", tokens), ("samples", samples)):
            # Reading a tensor would make the host wait for the GPU.
            if isinstance(count, numbers.Real) and 0 <= float(count) < 2**63:
                session.steps.throughput.add_given(unit, round(float(count)), session.world_size)
            elif count is not None:
                self._warn(f"step() ignores {unit}: give a plain number that is not negative")
        self.recorder.guarded("steps", session.steps.job_stepped)

    def _begin_phase(self, name: object) -> Ending | None:
        recorder, activities = self.recorder, self.recorder.process.activities
        if not (isinstance(name, str) and name in ("dataloader", "evaluation", "checkpoint")):
            self._warn("phase() ignores a name other than dataloader, evaluation or checkpoint")
            return None
        if name == "dataloader":
            return self._begin_loading()
        if not recorder.process.on_training_thread():
            return None
        activities.enter(name)
        return recorder.uncompiled(lambda _: recorder.guarded(self.part, activities.leave, name))

    def _begin_loading(self) -> Ending | None:
        guarded, session = self.recorder.guarded, self.recorder.session or self.recorder.active()
        if session is None or not guarded("dataloader", session.steps.loader_entered):
            return None
        began, left = monotonic_ns(), session.steps.loader_left
        return self.recorder.uncompiled(lambda done: guarded("dataloader", left, began, int(done)))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warn(message)
