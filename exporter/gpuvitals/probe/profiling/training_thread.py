"""The thread that samples a rank's training thread."""

from __future__ import annotations

import itertools
import os
import threading
import time

from ..formats import profile
from ..formats.layout import Header, Phase
from ..page import PageWriter
from ..process import Process
from ..stacks import Position, positions
from . import schedule
from .sites import Sites

PART = "profile"
_PHASE = int(Header.PHASE)
_NOT_TRAINING = ("evaluation", "checkpoint")  # Their time is no loss, so they are not to blame.
_Sample = tuple[list[Position], int, bool]


class Profiler:
    """It calls nothing of torch's, so it may be left asleep when the interpreter shuts down."""

    def __init__(self, process: Process, page: PageWriter, ending: threading.Event) -> None:
        self.cost = 0  # The CPU time of its thread so far.
        self._process, self._page, self._ending = process, page, ending
        self._sites = Sites(os.path.dirname(process.torch.__file__))

    def start(self) -> None:
        parts = self._process.parts
        parts.on(PART)
        threading.Thread(
            target=parts.call, args=(PART, self._run), name="gpuvitals-profile", daemon=True
        ).start()

    def _run(self) -> None:
        slots = itertools.cycle(profile.THREAD_SLOTS)
        for samples, counts in schedule.batches(self._sample, self._site_of):
            if self._ending.is_set():
                return
            steps = self._page.words[Header.STEPS]
            note = profile.batch(counts, at=time.monotonic_ns(), steps=steps, samples=samples)
            self._page.write_note(next(slots), note)
            self.cost = time.thread_time_ns()

    def _sample(self, gil_was_free: bool) -> _Sample:
        skips = self._ending.is_set() or self._process.activities.current in _NOT_TRAINING
        stack = [] if skips else positions(self._process.training_thread)
        return stack, self._page.words[_PHASE], gil_was_free

    def _site_of(self, sample: _Sample) -> profile.Site | None:
        stack, phase, gil_was_free = sample
        if not stack:
            return None
        on_gpu = self._page.words[Header.DEVICES] > 0
        return self._sites.of_training_thread(stack, phase == Phase.LOADER, on_gpu, gil_was_free)
