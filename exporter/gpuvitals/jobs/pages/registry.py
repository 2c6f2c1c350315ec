"""Every page on the node: opens new ones, counts bad ones, removes old ones."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from gpuvitals.jobs.pages.budget import Budget, Charge
from gpuvitals.jobs.pages.cost import Cost, job_series, rank_cost
from gpuvitals.jobs.pages.errors import REASONS, PageError
from gpuvitals.jobs.pages.folders import Folders
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.probe.formats.layout import PAGE_SUFFIX
from gpuvitals.probe.page_file import own_files
from gpuvitals.util.descriptors import affordable

log = logging.getLogger(__name__)

MAX_PAGES = 256
MAX_SERIES = 50_000
MAX_BYTES = 192 << 20
_DESCRIPTORS_PER_PAGE = 3  # The page, and one to see the exit of its process and of its Slurm task.
MAX_FOLDER_ENTRIES = 2048
MAX_EXTRA_ENTRIES = 65536  # In each sample, shared by the folders that have more.
MAX_REMEMBERED = 4096  # Files that were skipped.
MAX_OPENS_PER_SAMPLE = 512  # Of running ranks' pages, and as many again of other files.
_SERIES_PER_OPEN = 250  # A large page takes longer to read, so it counts as several.
OPENS_FOR_EACH_USER = 16  # Even after others have used those up.
MAX_WARNINGS = 32
RETRY_AFTER = 10.0
FORGET_AFTER = 30.0  # Since a file was last listed.


class FileId(NamedTuple):
    device: int
    inode: int
    name: str


class _Omitted(NamedTuple):
    tenant: str
    cost: Cost


class PageRegistry:
    def __init__(
        self,
        page_dir: str | None,
        procfs: str,
        deletes: bool,
        namespace_of: Callable[[int], str],
        seconds_to_open: float,
    ) -> None:
        """Unless it `deletes`, retired pages stay for an exporter that keeps their reports."""
        self._deletes, self._namespace_of = deletes, namespace_of
        pages = affordable(MAX_PAGES, _DESCRIPTORS_PER_PAGE)
        self._budget: Budget[FileId] = Budget(Cost(pages, MAX_SERIES, MAX_BYTES))
        self._tenants: dict[FileId, str] = {}
        self._omitted: dict[FileId, _Omitted] = {}  # Running ranks that wait for room.
        self.pages: dict[FileId, WatchedPage] = {}
        self.skipped: dict[str, int] = dict.fromkeys(REASONS, 0)  # Each file counts once.
        self._procfs = procfs
        self._folders = Folders(page_dir, procfs)
        self._retry_at: dict[FileId, float] = {}  # When each skipped file may be opened again.
        self._remove_at: dict[FileId, float] = {}  # When each retired page may be deleted.
        self._undeletable: set[FileId] = set()
        self._backlog: set[FileId] = set()  # Files without a lock, which wait to be opened.
        self._listed_at: dict[FileId, float] = {}  # When each of all those files was last seen.
        self._opens_left = {True: 0, False: 0}  # By whether a running rank holds the file.
        self._seconds_to_open, self._open_until = seconds_to_open, 0.0
        self._opens_of_user: Counter[int] = Counter()
        self._extra_entries_left = 0

    @property
    def series(self) -> int:
        """The most series that the pages can make."""
        return self._budget.used.series

    @property
    def omitted(self) -> Counter[str]:
        """The running ranks that the budget has no room for, by tenant."""
        return Counter(each.tenant for each in self._omitted.values())

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def refresh(self, now: Moment, gpu_pids: Iterable[int] = ()) -> None:
        for file, page in list(self.pages.items()):
            try:
                page.refresh(now)
            except PageError as error:
                self._close(file)
                self._skip(file, error, now.monotonic)
            else:
                self._charge(file, page)
        self._make_room(now.monotonic)
        self._opens_of_user.clear()
        self._open_until = time.monotonic() + self._seconds_to_open
        self._opens_left = dict.fromkeys((True, False), MAX_OPENS_PER_SAMPLE)
        self._extra_entries_left = MAX_EXTRA_ENTRIES
        for folder in self._folders.open_each(now.monotonic, gpu_pids):
            with contextlib.suppress(OSError):  # It went, or may not be listed.
                self._visit(folder, now)
        self._forget(now.monotonic)

    def retire(self, file: FileId, now: float) -> None:
        """Stops showing an ended page. Its file goes at the next look into its folder."""
        self._close(file)
        self._remove_at[file] = self._listed_at[file] = now

    def count_conflict(self, file: FileId, detail: str) -> None:
        self._count(file, PageError("conflict", detail))

    def close(self) -> None:
        for file in list(self.pages):
            self._close(file)

    def _close(self, file: FileId) -> Charge:
        self.pages.pop(file).close()
        del self._tenants[file]
        return self._budget.release(file)

    def _visit(self, folder: int, now: Moment) -> None:
        """Running ranks have their own budget, so no number of ended pages can delay them."""
        at, waiting = now.monotonic, []
        for file in self._list(folder):
            if file in self.pages:
                continue
            if file in self._listed_at:
                self._listed_at[file] = at
            if file in self._remove_at:
                self._remove(file, folder, at)
            elif at >= self._retry_at.get(file, at):
                waiting.append(file)
        if len(waiting) > self._opens_left[False]:
            waiting.sort(key=_start_ticks, reverse=True)  # The latest jobs matter most.
        for file in waiting:
            uid = _owner(file.name, folder) if file not in self._backlog else None
            is_running = uid is not None and _may_be_running(file.name, folder)
            if is_running and self._must_wait(file):
                self._retry_at[file] = at + RETRY_AFTER
            elif self._take_turn(is_running, uid):
                self._backlog.discard(file)
                self._open(file, folder, now)
            elif not is_running:
                self._backlog.add(file)
                self._listed_at[file] = at

    def _take_turn(self, is_running: bool, uid: int | None) -> bool:
        if time.monotonic() > self._open_until:  # The jobs that are known must not go stale.
            self._opens_left = {True: 0, False: min(self._opens_left[False], OPENS_FOR_EACH_USER)}
        if self._opens_left[is_running] > 0:
            self._opens_left[is_running] -= 1
            return True
        if not is_running or uid is None:
            return False
        self._opens_of_user[uid] += 1
        return self._opens_of_user[uid] <= OPENS_FOR_EACH_USER

    def _must_wait(self, file: FileId) -> bool:
        """Whether a page that was left out would only be left out again, unread."""
        known = self._omitted.get(file)
        if known is None or self._budget.admits(*known):
            return False
        return self._longest_ended(known.tenant) is None

    def _list(self, folder: int) -> list[FileId]:
        device = os.fstat(folder).st_dev
        with os.scandir(folder) as listing:
            entries = list(islice(listing, MAX_FOLDER_ENTRIES + self._extra_entries_left))
        self._extra_entries_left -= max(len(entries) - MAX_FOLDER_ENTRIES, 0)
        return [FileId(device, e.inode(), e.name) for e in entries if e.name.endswith(PAGE_SUFFIX)]

    def _open(self, file: FileId, folder: int, now: Moment) -> None:
        self._omitted.pop(file, None)
        try:
            page = WatchedPage(file.name, folder, self._procfs)
            page.refresh(now)
        except PageError as error:
            self._skip(file, error, now.monotonic)
            return
        # In Kubernetes most jobs run as root, and the namespace says whose they are.
        namespace = self._namespace_of(page.pid) if page.pid and page.ended_at is None else ""
        self.pages[file], self._tenants[file] = page, namespace or str(page.uid)
        series = self._charge(file, page).alone().series
        self._opens_left[page.ended_at is None] -= series // _SERIES_PER_OPEN
        self._opens_of_user[page.uid] += (page.ended_at is None) * series // _SERIES_PER_OPEN
        self._make_room(now.monotonic)

    def _charge(self, file: FileId, page: WatchedPage) -> Charge:
        cost = rank_cost(page.contents, page.stacks.bytes)
        charge = Charge(self._tenants[file], cost, job_series(page.contents))
        self._budget.charge(file, charge)
        return charge

    def _make_room(self, now: float) -> None:
        """The tenant who uses the most loses their ended pages first, and then their newest."""
        while excess := self._budget.excess():
            what, tenant = excess
            if ended := self._longest_ended(tenant):
                self.skipped["evicted"] += 1
                self.retire(ended, now)
                continue
            file = self._budget.pages_of(tenant)[-1]
            charge, limit = self._close(file), getattr(self._budget.limits, what)
            detail = f"the node's jobs are at their {limit} {what}, and {tenant} has the most"
            self._skip(file, PageError("limit", detail), now)
            if file in self._retry_at:
                self._omitted[file] = _Omitted(tenant, charge.alone())

    def _longest_ended(self, tenant: str) -> FileId | None:
        times = ((self.pages[file].ended_at, file) for file in self._budget.pages_of(tenant))
        ended = [(at, file) for at, file in times if at is not None]
        return min(ended)[1] if ended else None

    def _remove(self, file: FileId, folder: int, now: float) -> None:
        if not self._deletes or now < self._remove_at[file]:
            return
        try:
            os.unlink(file.name, dir_fd=folder)
        except FileNotFoundError:  # Its user's next probe, or another exporter, was quicker.
            pass
        except OSError as error:  # It is another user's, or on a read-only mount.
            self._remove_at[file] = now + RETRY_AFTER
            self._count_undeletable(file, error)
            return
        self._drop(file)

    def _count_undeletable(self, file: FileId, error: OSError) -> None:
        if not self.skipped["undeletable"]:
            log.warning(
                "cannot delete the ended page %s (%s); such pages stay until their user's next"
                " job clears them, and further ones are only counted",
                file.name,
                error.strerror,
            )
        self.skipped["undeletable"] += file not in self._undeletable
        self._undeletable.add(file)

    def _skip(self, file: FileId, error: PageError, now: float) -> None:
        if file not in self._retry_at:
            self._count(file, error)
        if file in self._retry_at or len(self._retry_at) < MAX_REMEMBERED:
            self._retry_at[file] = now + RETRY_AFTER
            self._listed_at[file] = now

    def _count(self, file: FileId, error: PageError) -> None:
        self.skipped[error.reason] += 1
        logged = sum(self.skipped.values()) - self.skipped["undeletable"] - self.skipped["evicted"]
        level = logging.WARNING if logged <= MAX_WARNINGS else logging.DEBUG
        log.log(level, "skipping page %s (%s): %s", file.name, error.reason, error)

    def _forget(self, now: float) -> None:
        for file in [file for file, at in self._listed_at.items() if now - at > FORGET_AFTER]:
            self._drop(file)

    def _drop(self, file: FileId) -> None:
        del self._listed_at[file]
        self._retry_at.pop(file, None)
        self._remove_at.pop(file, None)
        self._undeletable.discard(file)
        self._backlog.discard(file)
        self._omitted.pop(file, None)


def _start_ticks(file: FileId) -> int:
    ticks = file.name.removesuffix(PAGE_SUFFIX).rpartition("-")[2]
    return int(ticks) if ticks.isdecimal() else 0


def _owner(name: str, folder: int) -> int | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False).st_uid
    except OSError:
        return None


def _may_be_running(name: str, folder: int) -> bool:
    """Whether a writer holds the file's lock, which is far cheaper to ask than to read a page."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if not stat.S_ISREG(status.st_mode):
            return False
        has_our_pid = name.split("-")[1:2] == [str(os.getpid())]
        if has_our_pid or (status.st_dev, status.st_ino) in own_files:  # The demo's have others.
            return True  # Closing a page of this very process would release its lock.
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError:
        return False
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False
