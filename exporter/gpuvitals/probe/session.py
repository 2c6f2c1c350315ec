"""A process that reports: its page, and the thread that keeps it fresh while the job is stuck.

That thread calls no CUDA function, so that a stuck driver cannot stop it.
"""

from __future__ import annotations

import base64
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable

from . import rendezvous, stacks
from .collectives.buckets import Buckets
from .collectives.flight_recorder import FlightRecorderReader
from .collectives.tracker import Collectives
from .cuda.captures import CaptureGuard
from .cuda.watch import CudaWatch
from .formats import layout
from .formats.layout import Header
from .graphs import Graphs
from .page import PageWriter
from .parts import UnavailableError
from .process import Process
from .profiling import training_thread
from .steps import Steps

if TYPE_CHECKING:
    from .rendezvous.client import Membership, RendezvousClient

HEARTBEAT_SECONDS = 0.25
PAGE_TIMEOUT_SECONDS = 2.0
_STALLED_AFTER = 500_000_000
_STACK_EVERY = 1_000_000_000
_READ_GROUPS_EVERY = 1_000_000_000  # While steps are ending. Otherwise at every heartbeat.
_OWN_COST = int(Header.OWN_COST)


class Session:
    def __init__(self, process: Process, buckets: Buckets) -> None:
        self.process, self.torch, self.parts = process, process.torch, process.parts
        self.rank, self.world_size = _place(self.torch)
        self.page = page = _open_page(_identity(self.torch, self.rank, self.world_size))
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
        self._reading_groups = threading.Lock()
        self.parts.call("rendezvous", self._join_rendezvous)
        self._profiler = training_thread.Profiler(process, page, self._ending)
        self.parts.call(training_thread.PART, self._profiler.start)
        self._thread = threading.Thread(target=self._run, name="gpuvitals-probe", daemon=True)
        self._thread.start()
        # A forked child of multiprocessing ends without running `atexit`.
        util: Any = sys.modules.get("multiprocessing.util")
        if util is not None and util.process.parent_process() is not None:
            util.Finalize(None, process.at_exit, exitpriority=100)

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
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        self._thread.join(1.0)
        self.graphs.stop()
        self.read_groups(now)
        self.parts.call("collectives", self.collectives.finish, 0.0 if code else 2.0)
        self.parts.call("memory", self.cuda.read_allocator)
        self._write_signals()
        if is_out_of_memory(error) and not self.page.words[Header.OUT_OF_MEMORY]:
            self.page.words[Header.OUT_OF_MEMORY] = 1
        self.page.set_stack(stacks.of_traceback(error.__traceback__) if error else [], now)
        self.page.exited(code, now, type(error).__name__[:64] if error else None)

    def _run(self) -> None:
        spent = steps = read_at = issued = 0
        while not self._ending.wait(HEARTBEAT_SECONDS):
            now = time.monotonic_ns()
            self.page.heartbeat(now)
            issued = self._note_issued(issued, now)
            stepping, steps = self.page.words[Header.STEPS] != steps, self.page.words[Header.STEPS]
            if not stepping or now - read_at >= _READ_GROUPS_EVERY:
                read_at = now
                self.read_groups(now)
            self._write_signals()
            self.parts.call("cpu_limits", self.steps.totals.cpu.write_limits, now)
            self.parts.call("stack", self._note_stack, now)
            self.parts.call("rendezvous", self._follow_process_group)
            spent, before = time.thread_time_ns() + self._profiler.cost, spent
            self.page.words[_OWN_COST] += spent - before

    def _write_signals(self) -> None:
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
            self.page.set_stack(stacks.of_thread(self.process.training_thread), now)

    def _follow_process_group(self) -> None:
        """The first batch can come before the process group, which has the last word on rank."""
        place = _place_in_group(self.torch)
        if place is not None and place != (self.rank, self.world_size):
            self.rank, self.world_size = place
            self.page.update_identity(rank=self.rank, world_size=self.world_size)
            self._join_rendezvous()

    def _join_rendezvous(self) -> None:
        if self._rendezvous is not None:
            self._rendezvous.cancel()
        self._rendezvous = rendezvous.start(self.rank, self.world_size, self._publish)

    def _publish(self, membership: Membership) -> None:
        roster = base64.b64encode(membership.roster).decode()
        self.page.write_note(layout.RENDEZVOUS, {**membership._asdict(), "roster": roster})
        if membership.error:
            self.parts.off("rendezvous", membership.error)
        else:
            self.parts.on("rendezvous")


def is_out_of_memory(error: BaseException | None) -> bool:
    return type(error).__name__ == "OutOfMemoryError"


def _open_page(identity: dict[str, Any]) -> PageWriter:
    """On another thread, so that a folder on a dead file server delays the job only briefly."""
    folder = layout.page_folder()
    outcome: list[PageWriter | Exception] = []

    def create() -> None:
        try:
            outcome.append(PageWriter(folder, identity, time.monotonic_ns()))
        except Exception as error:
            outcome.append(error)

    creator = threading.Thread(target=create, name="gpuvitals-page", daemon=True)
    creator.start()
    creator.join(PAGE_TIMEOUT_SECONDS)
    result = outcome[0] if outcome else TimeoutError("it does not answer")
    if isinstance(result, Exception):
        reason = getattr(result, "strerror", None) or result
        raise UnavailableError(f"cannot write in {folder} (see GPUVITALS_PAGE_DIR): {reason}")
    return result


def _identity(torch: Any, rank: int, world_size: int) -> dict[str, Any]:
    return {
        "rank": rank,
        "world_size": world_size,
        "local_rank": _number("LOCAL_RANK", _number("SLURM_LOCALID", 0)),
        "restart_count": _number("TORCHELASTIC_RESTART_COUNT", 0),
        "gpu_uuid": None,
        "run_id": os.environ.get("GPUVITALS_RUN_ID", "")[:64] or None,
        "hang_after": os.environ.get("GPUVITALS_JOB_HANG_AFTER", "")[:32] or None,
        "torch": str(torch.__version__)[:64],
    }


def _place_in_group(torch: Any) -> tuple[int, int] | None:
    distributed = torch.distributed
    group = distributed.group.WORLD if distributed.is_available() else None
    return None if group is None else (group.rank(), group.size())


def _place(torch: Any) -> tuple[int, int]:
    rank, world_size = _number("RANK", -1), _number("WORLD_SIZE", 1)
    return _place_in_group(torch) or ((rank, world_size) if 0 <= rank < world_size else (0, 1))


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else default
