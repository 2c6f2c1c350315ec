"""Decides where a step ends, and times the training thread's waits for its loader.

These hooks run once a step, with cold caches, where each Python call costs about 3 µs. So the usual
path tests for itself whether a call is needed, and writes the page's phase directly.
"""

from __future__ import annotations

import sys
import threading
from time import monotonic_ns
from typing import Any

from .collectives.timeline import Awaits, Wait
from .collectives.tracker import Collectives
from .cuda.watch import CudaWatch
from .formats.layout import Header, Phase
from .page import PageWriter
from .process import Process
from .step_markers import BACKWARD, BATCH, FORWARD, JOB, OPTIMIZER, StepMarkers
from .step_parts import OTHER, UNDECIDED, StepParts
from .throughput import Throughput
from .torch_compat import backward_pass_reader
from .totals import MAX_UNWRITTEN, TotalsWriter

_COMPUTE, _LOADER, _OPTIMIZER = int(Phase.COMPUTE), int(Phase.LOADER), int(Phase.OPTIMIZER)
_PHASE, _OWN_COST = int(Header.PHASE), int(Header.OWN_COST)
_BATCHES, _PHASE_SINCE = int(Header.BATCHES), int(Header.PHASE_SINCE)
_HOOK_COST = 50_000  # An estimate for the hooks of a step, apart from what is timed here.
# A step that is taken inside a backward pass ends with that pass, after DDP's own last callback
# and after the mark that we put behind that one.
_ROUNDS_OF_CALLBACKS = 3
# A job may try its model out before it makes an optimizer, and that must not end its start-up.
_TRIAL_PASSES = 2


class Steps:
    def __init__(
        self, process: Process, page: PageWriter, collectives: Collectives, cuda: CudaWatch
    ) -> None:
        self.optimizers_in_capture: list[int] = []
        self._process, self._page, self._collectives, self._cuda = process, page, collectives, cuda
        self._timer = collectives.timer
        self._guarded, self._words = process.parts.call, page.words
        self._failed, self._absorb = process.parts.failed, process.parts.absorb
        self._backward_pass = backward_pass_reader()
        self.totals = TotalsWriter(process, page, collectives, cuda)
        self.throughput = Throughput(process)
        self._parts = StepParts(process, self._timer, cuda, lambda: self.totals.training_time)
        self._activities = process.activities
        self._markers = StepMarkers(process.parts)
        self._depth = 0
        self._in_loader = False
        self._phase_before_loader = _COMPUTE
        self._batch_in_hand = False
        self._loader_wait: Wait | None = None

    def job_stepped(self) -> None:
        self._process.training_thread = threading.get_ident()
        # At the first call, an optimizer or a backward pass may have ended the same step already.
        is_counted = self._markers.current in (BACKWARD, OPTIMIZER)
        if self._markers.accepts(JOB) and not is_counted:
            self._end_step()

    def _step_without_optimizer(self, marker: int) -> None:
        trains = self._process.has_optimizer or self._activities.current == "evaluation"
        # A pass that one rank makes alone would put its step numbers out of line with the rest.
        if (
            trains
            or marker < self._markers.current
            or self._guarded("collectives", self._collectives.working_alone)
        ):
            self.upkeep(monotonic_ns())
        elif self._markers.accepts(marker):
            self._guarded("steps", self._end_step)

    def forward_started(self) -> None:
        process = self._process
        is_all_there_is = not (process.backward_passes or self._words[_BATCHES])
        if is_all_there_is and process.on_training_thread() and not process.captures:
            self._step_without_optimizer(FORWARD)

    def backward_started(self) -> bool:
        """Returns whether `backward_finished` has anything to do for this pass."""
        process = self._process
        is_training = process.has_optimizer and process.backward_passes
        if is_training and self._parts.marks is None and self._activities.evaluated is None:
            return False  # The usual pass tells nothing new.
        is_nested = self._backward_pass() >= 0  # As under activation checkpointing.
        if is_nested or process.captures or not process.on_training_thread():
            return False
        process.backward_passes += 1
        if self._activities.evaluated is not None:
            self._activities.training_goes_on()
        if self._parts.marks is None:
            return not process.has_optimizer
        self._guarded("step_parts", self._parts.ended, "forward")
        return True

    def backward_finished(self) -> None:
        self._guarded("step_parts", self._parts.ended, "backward")
        process = self._process
        is_all_there_is = not (process.has_optimizer or self._words[_BATCHES])
        if is_all_there_is and process.backward_passes > _TRIAL_PASSES:
            self._step_without_optimizer(BACKWARD)

    def optimizer_started(self) -> None:
        if self._process.optimizers_hidden:
            return
        # A step that raised has left the depth too high; only the stack can tell.
        self._depth = self._depth + 1 if self._depth and _optimizer_steps_on_stack() > 1 else 1
        thread = threading.get_ident()
        # Inside a backward pass, this may be autograd's thread.
        if thread != self._process.training_thread and self._backward_pass() < 0:
            self._process.training_thread = thread
        self._words[_PHASE_SINCE], self._words[_PHASE] = monotonic_ns(), _OPTIMIZER

    def optimizer_finished(self, optimizer: int) -> None:
        if self._process.optimizers_hidden:
            return
        if self._depth > 1:
            self._depth -= 1
            return
        self._depth = 0
        self._words[_PHASE_SINCE], self._words[_PHASE] = monotonic_ns(), _COMPUTE
        if self._process.captures:  # It will step when the graph is replayed.
            self.optimizers_in_capture.append(optimizer)
        else:
            self.optimizer_stepped(optimizer)

    def optimizer_stepped(self, optimizer: int) -> None:
        in_backward = self._backward_pass() >= 0
        if self._activities.evaluated is not None:
            self._activities.training_goes_on()
        if self._parts.marks is not None and not in_backward:
            self._guarded("step_parts", self._parts.ended, "optimizer")
        if optimizer == self._markers.sole_marker or self._markers.accepts_optimizer(optimizer):
            if in_backward:
                self._end_step_after(_ROUNDS_OF_CALLBACKS)
            else:
                self._end_step()

    def _end_step_after(self, rounds: int) -> None:
        if rounds:
            self._process.at_end_of_backward("steps", self._end_step_after, rounds - 1)
        else:
            self._end_step()

    def _end_step(self) -> None:
        now = monotonic_ns()
        loader_wait, timed = self._page.step_loader_wait, self._timer.step is not None
        if self._parts.marks is not None:
            self._guarded("step_parts", self._parts.close_step)
        if self._activities.is_starting:
            self._first_step_ended(now)
        failed = self._failed
        try:
            if "collectives" not in failed:
                self._collectives.close_step()
        except Exception as error:
            self._absorb("collectives", error)
        number = self._page.count_step(now)
        try:
            if "totals" not in failed:
                self.totals.end_step(number, now, loader_wait, timed)
        except Exception as error:
            self._absorb("totals", error)
        try:
            if "collectives" not in failed:
                self._collectives.open_step(number + 1, now)
        except Exception as error:
            self._absorb("collectives", error)
        parts = self._parts
        if "collectives" in failed:
            self._guarded("cleanup", self._process.dispatcher.release_all)
        elif parts.unread or (self._timer.step is not None and now >= parts.mark_at):
            self._guarded("step_parts", parts.open_step, now)
        if now >= self._cuda.due_at:
            self.upkeep(now)
        else:
            self._words[_OWN_COST] += monotonic_ns() - now + _HOOK_COST

    def _first_step_ended(self, now: int) -> None:
        self._page.set_phase(self._words[_PHASE] or _COMPUTE, now)
        self._page.set_signal("first_step", self._activities.first_step_ended())
        while self._process.after_first_step:
            self._guarded(*self._process.after_first_step.pop())

    def upkeep(self, began: int) -> None:
        if began >= self._cuda.due_at:
            self._guarded("cuda", self._cuda.upkeep, began)
            # With no collective to say which GPU is the job's, steps would be timed on the host,
            # where a wait for the loader that the GPU's work hides looks like a loss.
            if self._cuda.ordinal is not None and self._page.identity["world_size"] == 1:
                self._guarded("collectives", self._timer.follows, self._cuda.ordinal)
        self._words[_OWN_COST] += monotonic_ns() - began + _HOOK_COST

    def loader_entered(self) -> bool:
        """False for a wait that is not the job's: inside another, or on a prefetching thread."""
        if threading.get_ident() != self._process.training_thread:
            self._process.parts.on("dataloader", "a loader read by another thread is not timed")
            return False
        if self._in_loader:
            return False
        if self._activities.evaluated is not None:
            self._activities.check_evaluated()
        if self._batch_in_hand:
            self._batch_in_hand = False
            if not self._process.has_optimizer or monotonic_ns() >= self._cuda.due_at:
                self._step_without_optimizer(BATCH)
        if self._parts.marks is not None:
            self._guarded("step_parts", self._parts.ended, UNDECIDED)
        self._phase_before_loader = self._words[_PHASE] or _COMPUTE
        self._words[_PHASE_SINCE], self._words[_PHASE] = monotonic_ns(), _LOADER
        if self._timer.step is not None:
            open_wait = self._collectives.open_wait
            self._loader_wait = self._guarded("collectives", open_wait, Awaits.LOADER)
        self._in_loader = True  # Last, since an interrupt before here skips `loader_left`.
        return True

    def loader_left(self, began: int, batches: int) -> None:
        now = monotonic_ns()
        self._in_loader = False
        self._batch_in_hand = batches > 0
        wait, self._loader_wait = self._loader_wait, None
        if wait is not None:
            self._guarded("collectives", self._timer.close_wait, wait)
        if self._parts.marks is not None:
            self._guarded("step_parts", self._parts.ended, OTHER)
        waited = now - began
        self._page.count_batches(waited, now, batches)
        if batches and "totals" not in self._failed:
            unwritten = self.totals.loader_waits
            unwritten.append(waited)
            if len(unwritten) > MAX_UNWRITTEN:
                self._guarded("totals", self.totals.write)
        self._words[_PHASE_SINCE], self._words[_PHASE] = now, self._phase_before_loader


def _optimizer_steps_on_stack() -> int:
    frame: Any = sys._getframe()
    count = 0
    while frame is not None:
        code = frame.f_code
        count += "wrapper" in code.co_name and code.co_filename.endswith("optim/optimizer.py")
        frame = frame.f_back
    return count
