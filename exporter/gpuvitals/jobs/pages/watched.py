"""A page and the process that writes it, followed from sample to sample."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from gpuvitals.jobs.pages.cost import StackMeter
from gpuvitals.jobs.pages.process import Writer
from gpuvitals.jobs.verdicts.state import Life
from gpuvitals.probe.formats.layout import Exit, Header, StepTotals, TimedStep

if TYPE_CHECKING:
    from gpuvitals.jobs.pages.metadata import SeriesKey
    from gpuvitals.jobs.pages.reader import Contents, PageReader, Words
    from gpuvitals.jobs.verdicts.profiles import Batch

_HEARTBEAT_LATE = 0.5  # Twice the probe's period.
_HEARTBEAT_LOST = 2.0


class Moment(NamedTuple):
    monotonic: float
    unix: float

    @classmethod
    def now(cls) -> Moment:
        return cls(time.monotonic(), time.time())

    def age_of(self, page_time: int) -> float:
        return max(self.monotonic - page_time / 1e9, 0.0)


class WatchedPage:
    """Raises PageError when it is made or refreshed, and has then closed the file.

    The file is also closed once the writer has gone, because an open file would keep the whole
    of a dead container's /dev/shm in memory.
    """

    def __init__(self, name: str, folder: int, procfs: str) -> None:
        from gpuvitals.jobs.pages.reader import PageReader  # A node with no jobs never needs it.

        reader = PageReader(name, folder)
        self._reader: PageReader | None = reader
        self.uid = reader.uid
        self.life: Life = "running"
        self.ended_at: float | None = None  # Monotonic.
        self.new_steps: list[TimedStep] = []
        self.new_totals: list[StepTotals] | None = None  # An older probe has none.
        self.new_batches: list[Batch] = []
        self.stacks = StackMeter()
        try:
            self.contents: Contents = reader.read()
            self._writer = Writer(reader.descriptor, self.uid, self.contents.text.identity, procfs)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int | None:
        return self._writer.pid

    @property
    def start_ticks(self) -> int | None:
        """When its process started, as the kernel has it."""
        return self._writer.start_ticks

    def is_alive(self, now: Moment) -> bool:
        if self._reader is None:
            return False
        return self._writer.is_alive(self._heartbeat_age(now) < _HEARTBEAT_LOST)

    def header_if_running(self, now: Moment) -> Words | None:
        """A quick look. None if the writer has ended or fallen silent."""
        if self._reader is None:
            return None
        header = self._reader.header()
        is_running = (
            header[Header.EXIT] == Exit.NONE
            and now.age_of(header[Header.HEARTBEAT_AT]) <= _HEARTBEAT_LATE
            and self._writer.is_alive(heart_beats=False)
        )
        return header if is_running else None

    def count_and_time(self, key: SeriesKey) -> Words:
        """A quick look at a series of a page that is running."""
        slot = self.contents.text.catalogue.series.index(key)
        return self._reader.count_and_time(slot) if self._reader else (0, 0)

    def refresh(self, now: Moment) -> None:
        self.new_steps = []
        self.new_totals = None
        self.new_batches = []
        if self._reader is None:
            return
        try:
            self._read(self._reader)
            alive = self.is_alive(now)
            if not alive:
                self._read(self._reader)  # Its last words may have come just now.
        except BaseException:
            self.close()
            raise
        self.stacks.add(self.new_batches)
        self.life = self._life(alive, now)
        if self.life not in ("running", "stopped"):
            self.ended_at = self._end_time(now)
            self.close()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def _read(self, reader: PageReader) -> None:
        self.contents = reader.read()
        self.new_steps += reader.new_steps(self.contents)
        if (totals := reader.new_totals(self.contents)) is not None:
            self.new_totals = (self.new_totals or []) + totals
        self.new_batches += reader.new_batches()

    def _heartbeat_age(self, now: Moment) -> float:
        return now.age_of(self.contents.header[Header.HEARTBEAT_AT])

    def _life(self, alive: bool, now: Moment) -> Life:
        exit_status = self.contents.header[Header.EXIT]
        if exit_status != Exit.NONE:
            return "finished" if exit_status == Exit.CLEAN else "crashed"
        if not alive:
            return "killed"
        is_late = self._heartbeat_age(now) > _HEARTBEAT_LATE
        return "stopped" if is_late and self._writer.is_stopped() else "running"

    def _end_time(self, now: Moment) -> float:
        header = self.contents.header
        last = max(
            header[Header.EXITED_AT], header[Header.HEARTBEAT_AT], header[Header.PROGRESS_AT]
        )
        if last / 1e9 <= now.monotonic + _HEARTBEAT_LOST:
            return min(last / 1e9, now.monotonic)
        # From before a reboot, or a lie: only the wall clock can say.
        last_unix = (header[Header.STARTED_AT_UNIX] + last - header[Header.STARTED_AT]) / 1e9
        return now.monotonic - max(now.unix - last_unix, 0.0)
