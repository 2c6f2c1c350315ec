"""The thread that samples a DataLoader's worker, and writes to the page of the worker's rank.

A worker that was spawned has no mapping of that page. So every worker finds the file by its
parent's pid, and holds it open only while it writes.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from typing import Any

from ..descriptors import above_standard_streams
from ..formats import layout, profile
from ..formats.proc_stat import parse_stat
from ..stacks import Position, positions
from . import schedule
from .sites import Sites

_WAIT_FOR_SETUP_SECONDS = 0.05


class WorkerProfiler:
    """Make it on the worker's own thread."""

    def __init__(self, torch: Any) -> None:
        self._thread = threading.get_ident()
        self._worker_info = torch.utils.data.get_worker_info
        self._sites = Sites(os.path.dirname(torch.__file__))
        self._folder = os.path.abspath(layout.page_folder())

    def run(self) -> None:
        while (worker := self._worker_info()) is None:
            time.sleep(_WAIT_FOR_SETUP_SECONDS)
        slots = profile.WORKER_SLOTS
        slot = slots[worker.id % len(slots)]
        # However many workers a loader has, together they cost no more than a few.
        rate = schedule.SAMPLES_PER_SECOND * min(len(slots) / worker.num_workers, 1)
        try:
            path = self._page_of_parent()
            for samples, counts in schedule.batches(self._sample, self._sites.of_worker, rate):
                if counts:  # The workers of a loader that is not in use would only dilute the rest.
                    note = profile.batch(counts, at=time.monotonic_ns(), samples=samples)
                    _write(path, slot, layout.pack_note(note))
        except OSError:  # The parent is not watched, or has ended. It warns of its own troubles.
            return

    def _sample(self, gil_was_free: bool) -> list[Position]:
        return positions(self._thread)

    def _page_of_parent(self) -> str:
        pid = getattr(multiprocessing.parent_process(), "pid", 0)
        with above_standard_streams, open(f"/proc/{pid}/stat", "rb") as stat:
            start_ticks = getattr(parse_stat(stat.read()), "start_ticks", 0)
        namespace = os.stat("/proc/self/ns/pid").st_ino
        return os.path.join(self._folder, layout.page_name(namespace, pid, start_ticks))


def _write(path: str, slot: layout.Note, data: bytes) -> None:
    with above_standard_streams:
        descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        os.pwrite(descriptor, data, slot.offset * layout.WORD)
    finally:
        os.close(descriptor)
