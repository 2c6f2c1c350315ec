"""What verdicts need of a rank that has paused or ended, beyond where it is."""

from __future__ import annotations

import signal

from msgspec.structs import replace

from gpuvitals.jobs.pages.metadata import STEP, DeadWorker, SeriesKey
from gpuvitals.jobs.pages.reader import Contents
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.jobs.verdicts.state import RankState, StepShape
from gpuvitals.probe.formats.layout import MAX_STEP_SHAPES, WORK_SLOTS, Device, Header
from gpuvitals.util.procfs import process_stat

_PAUSED_AFTER = 0.5
_FAULTS_PER_SECOND = 256
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}
_GIB = 2**30


class StoppageReader:
    def __init__(self, page: WatchedPage, procfs: str) -> None:
        self._page, self._procfs = page, procfs
        self._faults: tuple[float, int] | None = None  # With the time of the count.
        self._touched_memory_at: float | None = None

    def add_to(self, state: RankState, now: Moment) -> RankState:
        if state.idle_seconds < _PAUSED_AFTER and not state.ended:
            self._faults = None
            return state
        contents = self._page.contents
        identity = contents.text.identity
        worker = identity.dead_worker
        return replace(
            state,
            work_ages=self._work_ages(state, now),
            usual_step_seconds=_usual_step(contents),
            step_shapes=_step_shapes(contents),
            dead_worker=_how_it_ended(worker) if worker else "",
            dead_worker_pid=worker.pid if worker else None,
            out_of_memory=identity.out_of_memory,
            memory_evidence=_memory_evidence(contents),
        )

    def _work_ages(self, state: RankState, now: Moment) -> dict[str, float]:
        slots = self._page.contents.slots
        ages = {kind: now.age_of(slots[slot]) for kind, slot in WORK_SLOTS.items() if slot in slots}
        if state.silent and state.life == "running":
            self._watch_from_outside(now)
        if self._touched_memory_at is not None:
            age = now.monotonic - self._touched_memory_at
            ages["cpu"] = min(age, ages.get("cpu", age))
        return {kind: age for kind, age in ages.items() if age < state.idle_seconds}

    def _watch_from_outside(self, now: Moment) -> None:
        """Native code that holds the GIL silences the probe. Unpickling a large file does that,
        and so does an endless loop, but only the first keeps touching new memory."""
        stat, before = process_stat(self._page.pid, self._procfs), self._faults
        self._faults = stat and (now.monotonic, stat.faults)
        if (
            stat
            and before
            and stat.faults - before[1] > _FAULTS_PER_SECOND * (now.monotonic - before[0])
        ):
            self._touched_memory_at = now.monotonic


def _usual_step(contents: Contents) -> float:
    """The first step has no start, so the time that it took to get there stands for it."""
    header, steps = contents.header, contents.series.get(SeriesKey(STEP))
    if steps and steps.sketch:
        return steps.sketch.quantile(0.5) or 0.0
    began = max(header[Header.STARTED_AT], contents.text.identity.session_at)
    seconds = (header[Header.PROGRESS_AT] - began) / 1e9
    return min(max(seconds, 0.0), 1e9) if header[Header.STEPS] == 1 else 0.0


def _step_shapes(contents: Contents) -> tuple[StepShape, ...]:
    """A table that is full or out of date lacks steps, and would make its peers' look odd."""
    identity = contents.text.identity
    is_current = identity.shapes_at_step == contents.header[Header.STEPS]
    return identity.shapes if is_current and len(identity.shapes) < MAX_STEP_SHAPES else ()


def _how_it_ended(worker: DeadWorker) -> str:
    if worker.signal:
        return f"was killed by {_SIGNAL_NAMES.get(worker.signal, f'signal {worker.signal}')}"
    return f"exited with status {worker.code}" if worker.code else "ended unexpectedly"


def _memory_evidence(contents: Contents) -> str:
    kind = contents.text.identity.out_of_memory
    if kind != "gpu":
        return "the kernel refused it an allocation" if kind == "host" else ""
    rows = [
        row
        for _, row in contents.device_rows()
        if 0 <= row[Device.ALLOCATED] <= row[Device.RESERVED]
    ]
    if not rows:
        return "CUDA refused it an allocation"
    row = max(rows, key=lambda row: (row[Device.OUT_OF_MEMORY] > 0, row[Device.RESERVED]))
    total = f", of the GPU's {row[Device.CUDA_TOTAL] / _GIB:.1f} GiB" * (row[Device.CUDA_TOTAL] > 0)
    return (
        f"CUDA refused it an allocation; it had reserved {row[Device.RESERVED] / _GIB:.1f} GiB, "
        f"with {row[Device.ALLOCATED] / _GIB:.1f} GiB in tensors{total}"
    )
