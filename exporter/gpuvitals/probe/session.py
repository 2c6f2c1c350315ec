"""A process that reports: its page, and the thread that keeps it fresh while the job is stuck.

That thread calls no CUDA function, so that a stuck driver cannot stop it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable

from . import endings, page_opening, rendezvous, stacks
from .collectives.buckets import Buckets
from .collectives.flight_recorder import FlightRecorderReader
from .collectives.tracker import Collectives
from .cuda.captures import CaptureGuard
from .cuda.watch import CudaWatch
from .formats import layout
from .formats.layout import Header
from .graphs import Graphs
from .page import PageWriter
from .process import Process
from .profiling import training_thread
from .rendezvous.target import Target
from .steps import Steps
from .work import WorkWatch

if TYPE_CHECKING:
    from .rendezvous.client import Membership, RendezvousClient

HEARTBEAT_SECONDS = 0.25
_STALLED_AFTER = 500_000_000
_STACK_EVERY = 1_000_000_000
_BEAT = int(HEARTBEAT_SECONDS * 1e9)
_FULL_BEAT_EVERY = 900_000_000  # While the job makes progress. Otherwise every beat is full.
_LONG_BLOCKED = 1_500_000_000
_OWN_COST, _BLOCKED_SINCE = int(Header.OWN_COST), int(Header.BLOCKED_SINCE)
_PROGRESS_AT, _STEPS = int(Header.PROGRESS_AT), int(Header.STEPS)


class Session:
    def __init__(self, process: Process, buckets: Buckets, early: PageWriter | None) -> None:
        """`early` is the page that the process has had while it joined its group, if any."""
        self.process, self.torch, self.parts = process, process.torch, process.parts
        self.rank, self.world_size = page_opening.place(self.torch)
        self.page = page = self._take_page(early)
        self._work = WorkWatch(process, page)
        self.parts.report_to(page)
        guard = CaptureGuard(self.torch, process.captures)
        self.cuda = CudaWatch(process, page, guard)
        self.collectives = Collectives(process, page, guard, buckets)
        self.steps = Steps(process, page, self.collectives, self.cuda)
        self.graphs = Graphs(process, self.collectives, self.steps, guard)
        self._flight_recorder = FlightRecorderReader(page, self.collectives.groups, self.parts)
        self._rendezvous: RendezvousClient | None = None
        self._stack_at: int | None = None
        self._ending = threading.Event()
        self._may_stop = threading.Lock()  # Waiting for it runs no Python, unlike for an event.
        self._may_stop.acquire()
        self._reading_groups = threading.Lock()
        self.parts.call("end_signals", process.end_signals.start)
        self.parts.call("end_signals", process.end_signals.poll, page)
        self.parts.call("rendezvous", self._join_rendezvous)
        self._profiler = training_thread.Profiler(process, page, self._ending)
        self.parts.call(training_thread.PART, self._profiler.start)
        self._thread = threading.Thread(target=self._run, name="gpuvitals-probe", daemon=True)
        self._thread.start()
        # A forked child of multiprocessing ends without running `atexit`.
        util: Any = sys.modules.get("multiprocessing.util")
        if util is not None and util.process.parent_process() is not None:
            util.Finalize(None, process.at_exit, exitpriority=100)

    def _take_page(self, early: PageWriter | None) -> PageWriter:
        now = time.monotonic_ns()
        identity = page_opening.identity(self.torch, self.rank, self.world_size)
        identity["joined"] = "yes" if page_opening.place_in_group(self.torch) else "no"
        if early is None:
            return page_opening.open_page(identity)
        early.words[Header.PROGRESS_AT] = now
        early.heartbeat(now)
        early.update_identity(**identity, session_at=now)
        return early

    def read_groups(self, now: int) -> None:
        if self._reading_groups.acquire(timeout=HEARTBEAT_SECONDS):
            try:
                self.parts.call("collectives", self.collectives.groups.refresh)
                self.parts.call("progress", self._flight_recorder.poll, now)
            finally:
                self._reading_groups.release()

    def end(self, code: int, error: BaseException | None) -> None:
        if self._ending.is_set():
            return
        now = time.monotonic_ns()
        self._ending.set()
        with contextlib.suppress(RuntimeError):  # Another thread may be ending the session too.
            self._may_stop.release()
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        self._thread.join(1.0)
        self.graphs.stop()
        self.parts.call("totals", self.steps.totals.write)
        self.read_groups(now)
        self.parts.call("collectives", self.collectives.finish, 0.0 if code else 2.0)
        self.parts.call("memory", self.cuda.read_allocator)
        self._write_signals()
        ending = self.parts.call("ending", endings.describe, error) or {}
        self.page.update_identity(**ending)
        self.parts.call("work", self._write_step_shapes)
        if ending.get("out_of_memory") == "gpu" and not self.page.words[Header.OUT_OF_MEMORY]:
            self.page.words[Header.OUT_OF_MEMORY] = 1
        self.page.set_stack(stacks.of_traceback(error.__traceback__) if error else [], now)
        self.page.exited(code, now, type(error).__name__[:64] if error else None)

    def _run(self) -> None:
        """The thread takes the GIL from the job, so most beats do little while the job moves."""
        words, end_signals = self.page.words, self.process.end_signals
        spent = full_at = issued = steps = 0
        while not self._may_stop.acquire(timeout=HEARTBEAT_SECONDS):
            now = time.monotonic_ns()
            self.page.heartbeat(now)
            self.parts.call("totals", self.steps.totals.write)
            if words[_STEPS] != steps:
                steps, issued = words[_STEPS], self.collectives.issued_at_step_end
            if now - words[_PROGRESS_AT] >= _BEAT:
                issued = self._note_issued(issued, now)
            is_moving = now - words[_PROGRESS_AT] < _BEAT and self._stack_at is None
            # A death while the rank seems blocked reads as a timeout. Only a full beat clears that.
            seems_blocked = 0 < words[_BLOCKED_SINCE] < now - _LONG_BLOCKED
            if is_moving and now < full_at and steps and not seems_blocked:
                self.parts.call("end_signals", end_signals.note_received, self.page)
                continue
            full_at = now + _FULL_BEAT_EVERY
            self._full_beat(now)
            spent, before = time.thread_time_ns() + self._profiler.cost, spent
            words[_OWN_COST] += spent - before

    def _full_beat(self, now: int) -> None:
        self.read_groups(now)
        self._write_signals()
        self.parts.call("cpu", self.steps.totals.cpu.look, now)
        self.parts.call("cpu_limits", self.steps.totals.cpu.write_limits, now)
        self.parts.call("stack", self._note_stack, now)
        self.parts.call("work", self._work.observe, now)
        self.parts.call("rendezvous", self._follow_process_group)

    def _write_signals(self) -> None:
        self.parts.call("end_signals", self.process.end_signals.poll, self.page)
        for slot, read in list(self.process.signals.items()):
            self.parts.call(slot, self._write_signal, slot, read)

    def _write_signal(self, slot: str, read: Callable[[], int]) -> None:
        self.page.set_signal(slot, read())

    def _note_issued(self, before: int, now: int) -> int:
        """A new collective is progress, also on a step on which none is intercepted."""
        issued = self.parts.call("collectives", self.collectives.groups.refresh) or 0
        if issued > before:
            self.page.words[Header.PROGRESS_AT] = max(now, self.page.words[Header.PROGRESS_AT])
        return issued

    def _note_stack(self, now: int) -> None:
        if now - self.page.words[Header.PROGRESS_AT] < _STALLED_AFTER:
            if self._stack_at is not None:
                self._stack_at = None
                self.page.set_stack([], now)
        elif self._stack_at is None or now - self._stack_at >= _STACK_EVERY:
            self._stack_at = now
            self.parts.call("work", self._write_step_shapes)
            self.page.set_stack(stacks.of_thread(self.process.training_thread), now)

    def _write_step_shapes(self) -> None:
        """Only a job that has stopped needs them, so they are written with its stack."""
        steps = self.page.words[Header.STEPS]
        if not self.parts.failed & {"collectives", "totals"}:
            rows = self.collectives.shapes.rows()
            self.page.update_identity(shapes={"steps": steps, "rows": rows})

    def joining(self, rank: int, world_size: int, target: Target | None) -> None:
        """For a process that has begun its work before `init_process_group`."""
        self.rank, self.world_size = rank, world_size
        self.page.words[Header.PROGRESS_AT] = time.monotonic_ns()
        self.page.update_identity(rank=rank, world_size=world_size, joined="joining")
        self.parts.call("rendezvous", self._join_rendezvous, target)

    def _follow_process_group(self) -> None:
        """The first batch can come before the process group, which has the last word on rank."""
        place = page_opening.place_in_group(self.torch)
        if place is not None and self.page.identity["joined"] == "no":
            self.page.update_identity(joined="yes")
        if place is not None and place != (self.rank, self.world_size):
            self.rank, self.world_size = place
            self.page.update_identity(rank=self.rank, world_size=self.world_size)
            self._join_rendezvous()

    def _join_rendezvous(self, target: Target | None = None) -> None:
        if self._rendezvous is not None:
            self._rendezvous.cancel()
        self._rendezvous = rendezvous.start(self.rank, self.world_size, self._publish, target)

    def _publish(self, membership: Membership) -> None:
        self.page.write_note(layout.RENDEZVOUS, membership.as_note())
        if membership.error:
            self.parts.off("rendezvous", membership.error)
        else:
            self.parts.on("rendezvous")
