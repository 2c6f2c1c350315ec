"""Pages written with the probe's own writer, on a clock that the test moves."""

import fcntl
import itertools
import os
import struct
import time

from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.jobs.pages.watched import Moment
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Group, TimedStep
from gpuvitals.probe.page import PageWriter
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY

MS = 1_000_000
_serial = itertools.count(1)


class Clock:
    def __init__(self):
        self.ns = time.monotonic_ns()
        self._epoch = time.time() - self.ns / 1e9

    def __call__(self):
        return Moment(self.ns / 1e9, self._epoch + self.ns / 1e9)

    def advance(self, seconds):
        self.ns += round(seconds * 1e9)


class FakeRank:
    """Lives, as far as the kernel's lock tells, until `die` or `finish`."""

    def __init__(self, folder, clock, job_id="job", attempt=0, backend="gloo", **identity):
        identity = {"rank": 0, "world_size": 1, "start_ticks": next(_serial), **identity}
        self.clock = clock
        self.page = PageWriter(str(folder), identity, clock.ns)
        self.path = self.page.path
        self.alive = True
        self._second_lock = None
        if job_id:
            self.page.write_note(layout.RENDEZVOUS, {"job_id": job_id, "attempt": attempt})
        self.page.add_group("0", range(max(identity["world_size"], 1)), backend)
        self._at = clock.ns
        self.page.end_step(self._at)

    def step(self, ms=100, loader_ms=10, all_reduce_ms=20, payload=1000, timed=True, times=1):
        page = self.page
        for _ in range(times):
            self._at += round(ms * MS)
            page.loader_waited(round(loader_ms * MS), self.clock.ns)
            page.groups[0][Group.ENQUEUED] += 1
            page.groups[0][Group.COMPLETED] = page.groups[0][Group.ENQUEUED]
            number = page.end_step(self._at)
            if timed:
                duration = round(all_reduce_ms * MS)
                page.collective_series(0, "all_reduce").count_call(payload)
                page.collective_series(0, "all_reduce").record_transfer(duration, payload)
                times = (round(ms * MS), round(loader_ms * MS), duration)
                page.add_timed_step(TimedStep(number, *times, {0: (duration, payload)}))
        page.words[layout.Header.PROGRESS_AT] = self.clock.ns
        page.heartbeat(self.clock.ns)
        return self

    def lock_again(self):
        """The monitor shares this process, so it releases the lock when it closes the page."""
        self._second_lock = os.open(self.path, os.O_RDWR)
        lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(self._second_lock, fcntl.F_OFD_SETLK, lock)

    def finish(self, code=0, exception=None):
        self.page.exited(code, self.clock.ns, exception)
        self.die()

    def die(self):
        """The process behind it is the test's, so its heart must have stopped for a while too."""
        if self.alive:
            self.alive = False
            self.page.close()
            if self._second_lock is not None:
                os.close(self._second_lock)


class Bench:
    """A page folder, a clock and a monitor of both."""

    def __init__(self, folder):
        os.makedirs(folder, exist_ok=True)
        self.folder, self.clock = folder, Clock()
        self.owner_of = lambda pid: NOBODY
        self.devices = ()
        self._ranks = []
        self._monitor = None
        self.restart()

    def restart(self, **settings):
        if self._monitor:
            self._monitor.close()
        self.settings = Settings(page_dir=str(self.folder), **{"keeps_state": True, **settings})
        self._monitor = JobMonitor(self.settings, lambda pid: self.owner_of(pid), clock=self.clock)

    def rank(self, **options):
        self._ranks.append(FakeRank(self.folder, self.clock, **options))
        return self._ranks[-1]

    def sample(self, after=1):
        self.clock.advance(after)
        return self._monitor.sample(self.devices)

    def is_calm(self):
        return self._monitor.is_calm()

    def only_rank(self, after=1):
        (job,) = self.sample(after).jobs
        (rank,) = job.ranks
        return rank

    def close(self):
        self._monitor.close()
        for rank in self._ranks:
            rank.die()
