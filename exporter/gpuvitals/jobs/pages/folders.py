"""Finds the folders that hold pages: here, and inside every container."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from itertools import islice

from gpuvitals.jobs.pages.process import process_ids
from gpuvitals.probe.formats.layout import DEFAULT_FOLDER_PREFIX, DEFAULT_PARENT

SEARCH_EVERY = 4.0  # Seconds between looks for new containers, and into those without pages.
FORGET_EVERY = 60.0  # A known process may have changed its namespace, or its pid been reused.
PATIENCE = 0.25
MAX_STUCK = 8
MAX_PARENT_ENTRIES = 16384
MAX_FOLDERS = 256

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY

Visited = set[tuple[int, int]]


class Folders:
    """With `page_dir`, that folder alone. Otherwise each user's default one, in each container."""

    def __init__(self, page_dir: str | None, procfs: str) -> None:
        self._page_dir, self._procfs = page_dir, procfs
        self._namespace_of: dict[int, str] = {}
        self._newcomers: set[int] = set()
        self._gpu_pids: set[int] = set()
        self._to_visit: list[int] = []
        self._stuck: dict[
            _ContainerScanThread, str | None
        ] = {}  # And the namespace that each is stuck in.
        self._search_at = self._forget_at = 0.0

    def open_each(self, now: float, gpu_pids: Iterable[int] = ()) -> Iterator[int]:
        """A descriptor for each folder, valid until the next. A kept one would pin its mount."""
        if self._page_dir is not None:
            with _opened(self._page_dir, _DIRECTORY) as folder:
                if folder is not None:
                    yield folder
            return
        gpu_pids = set(gpu_pids)
        if now >= self._search_at or not gpu_pids <= self._gpu_pids:
            self._to_visit = self._search(now, gpu_pids)
            self._search_at = now + SEARCH_EVERY
        self._gpu_pids = gpu_pids
        visited: Visited = set()
        yield from _folders_under("/", visited)
        found = self._visit_containers(visited)
        try:
            yield from found
        finally:
            for descriptor in found:
                os.close(descriptor)

    def _visit_containers(self, visited: Visited) -> list[int]:
        self._stuck = {scan: name for scan, name in self._stuck.items() if scan.is_alive()}
        pids = [p for p in self._to_visit if self._namespace_of.get(p) not in self._stuck.values()]
        if not pids or len(self._stuck) >= MAX_STUCK:
            return []
        scan = _ContainerScanThread(self._procfs, pids, visited)
        found, left = scan.within(PATIENCE)
        if left:
            self._stuck[scan] = self._namespace_of.get(left[0])
        self._to_visit = [*dict.fromkeys(found.values()), *left]  # At every sample.
        return list(found)

    def _search(self, now: float, gpu_pids: set[int]) -> list[int]:
        """One process in each other mount namespace, and every process on a GPU."""
        known = dict(self._namespace_of)
        if now >= self._forget_at:
            known, self._forget_at = {}, now + FORGET_EVERY
        for pid in self._newcomers:  # A container's first process is born outside it.
            known.pop(pid, None)
        pids = process_ids(self._procfs)
        self._newcomers = set(pids).difference(self._namespace_of)
        self._namespace_of = {
            pid: known[pid] if pid in known else self._mount_namespace(pid) for pid in pids
        }
        oldest = {name: pid for pid, name in reversed(self._namespace_of.items()) if name}
        oldest.pop(self._mount_namespace("self"), None)
        return sorted({*oldest.values(), *gpu_pids})

    def _mount_namespace(self, pid: int | str) -> str:
        try:
            return os.readlink(f"{self._procfs}/{pid}/ns/mnt")
        except OSError:  # Gone, or another user's.
            return ""


class _ContainerScanThread(threading.Thread):
    """Opens folders in containers. A root on FUSE or NFS can block the thread that enters it."""

    def __init__(self, procfs: str, pids: list[int], visited: Visited) -> None:
        super().__init__(name="gpuvitals-containers", daemon=True)
        self._procfs, self._left, self._visited = procfs, pids, visited
        self._found: dict[int, int] = {}
        self._wanted = True
        self._handing_over = threading.Lock()

    def within(self, seconds: float) -> tuple[dict[int, int], list[int]]:
        """The pid behind each descriptor, and the pids that there was no time for."""
        self.start()
        self.join(seconds)
        with self._handing_over:
            self._wanted = False
            return self._found, self._left

    def run(self) -> None:
        while self._left and self._wanted:
            pid = self._left[0]
            for folder in _folders_under(f"{self._procfs}/{pid}/root", self._visited):
                with self._handing_over, contextlib.suppress(OSError):
                    if self._wanted and len(self._found) < MAX_FOLDERS:
                        self._found[os.dup(folder)] = pid
            self._left = self._left[1:]


def _folders_under(root: str, visited: Visited) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(_opened(root, os.O_PATH | os.O_DIRECTORY))
        # One step at a time: a link inside a container would resolve against our own root.
        for name in DEFAULT_PARENT.strip("/").split("/"):
            if parent is not None:
                parent = stack.enter_context(_opened(name, _DIRECTORY | os.O_NOFOLLOW, parent))
        if parent is None:
            return
        for name in _folder_names(parent, visited):
            with _opened(name, _DIRECTORY | os.O_NOFOLLOW, parent) as folder:
                if folder is not None:
                    yield folder


def _folder_names(parent: int, visited: Visited) -> list[str]:
    try:
        status = os.fstat(parent)
        if (status.st_dev, status.st_ino) in visited:  # A pod's containers share theirs.
            return []
        visited.add((status.st_dev, status.st_ino))
        with os.scandir(parent) as entries:
            names = [entry.name for entry in islice(entries, MAX_PARENT_ENTRIES)]
    except OSError:
        return []
    ours = [
        name
        for name in names
        if name.startswith(DEFAULT_FOLDER_PREFIX) and name[len(DEFAULT_FOLDER_PREFIX) :].isdecimal()
    ]
    return ours[:MAX_FOLDERS]


@contextlib.contextmanager
def _opened(name: str, flags: int, parent: int | None = None) -> Iterator[int | None]:
    try:
        descriptor = os.open(name, flags, dir_fd=parent)
    except OSError:
        descriptor = None
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)
