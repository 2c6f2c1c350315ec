"""Reports for a rank from `import torch` until it has joined its process group.

Many processes import torch, and few are ranks. One is a candidate if its environment gives it a
rank, and it is neither a launcher nor the child of a process with a page. A candidate's page has no
job id until another rank waits for it, so the exporter does not show it. A process that calls
`init_process_group` is a rank, whatever its environment. Its session later takes the page over.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING

from . import endings, page_opening, rendezvous, stacks
from .descriptors import above_standard_streams
from .formats import layout
from .formats.layout import Header
from .formats.proc_stat import parse_stat
from .page import PageWriter
from .process import Process
from .rendezvous.target import URL_VARIABLE, Target, is_launcher, meeting_place
from .work import WorkWatch

if TYPE_CHECKING:
    from .rendezvous.client import Membership, RendezvousClient

_HEARTBEAT_SECONDS = 0.25
_MEET_AFTER = 1_000_000_000  # Most ranks join sooner, and never ask the store from here.
_STACK_EVERY = 1_000_000_000
_RAISING_SECONDS = 3.0  # An exception from joining has ended the process by then, or was caught.
_PLACE_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)

_Place = tuple[int, int, "Target | None"]  # The rank, the world size and the job's store.


class Arrival:
    """Until `stop`, only its own thread writes the page."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._page: PageWriter | None = None
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._place: _Place = (0, 1, None)
        self._joining_until = 0.0
        self._client: RendezvousClient | None = None
        self._is_awaited = False

    def torch_imported(self) -> None:
        for names in _PLACE_VARIABLES:
            rank, world_size = (page_opening.number(name, -1) for name in names)
            if 0 <= rank < world_size:
                # Without MASTER_ADDR, the place that the user names is taken for the job's store.
                urls = (None, os.environ.get(URL_VARIABLE))
                target = next(
                    filter(None, (meeting_place(u, None, os.environ) for u in urls)), None
                )
                if world_size > 1 and target is not None and not _is_launcher():
                    self._start((rank, world_size, target))
                return

    def joining(self, rank: int, world_size: int, target: Target | None) -> None:
        self._joining_until = float("inf")
        self._start((rank, world_size, target))

    def failed_to_join(self) -> None:
        self._joining_until = time.monotonic() + _RAISING_SECONDS

    def stop(self) -> PageWriter | None:
        """Returns the page, if there is one."""
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(page_opening.TIMEOUT_SECONDS)
            if self._thread.is_alive() and self._page is None:
                raise page_opening.unavailable(TimeoutError("it does not answer"))
        if self._client is not None:
            self._client.cancel()
        return self._page

    def end(self, code: int, error: BaseException | None) -> None:
        """For a process that ends without a session."""
        page = self._page
        if page is not None and not self._stopping.is_set():
            self.stop()
            now = time.monotonic_ns()
            self._note_end_signals(page)
            page.update_identity(**endings.describe(error))
            page.set_stack(stacks.of_traceback(error.__traceback__) if error else [], now)
            page.exited(code, now, type(error).__name__[:64] if error else None)

    def _start(self, place: _Place) -> None:
        self._place = place
        if not (self._stopping.is_set() or (self._thread and self._thread.is_alive())):
            self._process.parts.call("end_signals", self._process.end_signals.start)
            self._process.parts.call("rendezvous", rendezvous.load)
            self._thread = threading.Thread(target=self._run, name="gpuvitals-arrival", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        # Whatever fails here, the session tries it again and reports it.
        with contextlib.suppress(Exception):
            if self._joining_until or not _parent_has_page():
                self._page = self._page or self._open()
                self._report(self._page)

    def _open(self) -> PageWriter:
        identity = page_opening.identity(self._process.torch, *self._place[:2])
        early = {**identity, "joined": "no", "session_at": layout.UNKNOWN}
        return PageWriter(layout.page_folder(), early, time.monotonic_ns())

    def _report(self, page: PageWriter) -> None:
        work = WorkWatch(self._process, page)
        shown: tuple[_Place, bool] | None = None
        changed_at = stack_at = 0
        while not self._stopping.wait(_HEARTBEAT_SECONDS if shown else 0):
            now = time.monotonic_ns()
            page.heartbeat(now)
            self._note_end_signals(page)
            place, is_joining = self._place, time.monotonic() < self._joining_until
            if shown != (place, is_joining):
                shown, changed_at = (place, is_joining), now
                self._show(page, place, is_joining, now)
            if self._client is None and now - changed_at >= _MEET_AFTER:
                rank, world_size, target = place
                self._client = rendezvous.start(rank, world_size, self._publish, target, is_joining)
            if is_joining or self._is_awaited:
                work.observe(now, may_hook=False)
                if now - stack_at >= _STACK_EVERY:
                    stack_at = now
                    page.set_stack(stacks.of_thread(self._process.training_thread), now)

    def _note_end_signals(self, page: PageWriter) -> None:
        self._process.parts.call("end_signals", self._process.end_signals.poll, page)

    def _show(self, page: PageWriter, place: _Place, is_joining: bool, now: int) -> None:
        if self._client is not None:
            self._client.cancel()
        self._client = None
        page.words[Header.PROGRESS_AT] = now
        joined = "joining" if is_joining else "no"
        page.update_identity(rank=place[0], world_size=place[1], joined=joined)

    def _publish(self, membership: Membership) -> None:
        self._is_awaited = bool(membership.job_id)
        if self._page is not None:
            self._page.write_note(layout.RENDEZVOUS, membership.as_note())


def _is_launcher() -> bool:
    """On Kubernetes a launcher's own environment has RANK and WORLD_SIZE, for its node."""
    with (
        contextlib.suppress(OSError),
        above_standard_streams,
        open("/proc/self/cmdline", "rb") as file,
    ):
        return is_launcher(file.read(4096).decode(errors="replace").split("\0")[:4])
    return False


def _parent_has_page() -> bool:
    """A rank's loader workers and compile workers inherit its variables."""
    parent = os.getppid()
    with (
        contextlib.suppress(OSError),
        above_standard_streams,
        open(f"/proc/{parent}/stat", "rb") as file,
    ):
        if stat := parse_stat(file.read()):
            name = layout.page_name(os.stat("/proc/self/ns/pid").st_ino, parent, stat.start_ticks)
            return os.path.exists(os.path.join(layout.page_folder(), name))
    return False
