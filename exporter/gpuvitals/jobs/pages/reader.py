"""Reads one page, a little at a time.

The file is read and never mapped, so its owner cannot kill the exporter by truncating it.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from gpuvitals.jobs.pages import metadata, version1
from gpuvitals.jobs.pages.errors import PageError
from gpuvitals.jobs.pages.samples import BatchReader
from gpuvitals.jobs.pages.totals import NOTHING, Totals
from gpuvitals.jobs.sketch import Sketch
from gpuvitals.jobs.verdicts.profiles import Batch
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import (
    UNKNOWN,
    WORD,
    Header,
    Series,
    Step,
    StepTotals,
    TimedStep,
)

T = TypeVar("T")
Words = tuple[int, ...]

RECENT_STEPS = 20

_SIGNATURE = struct.Struct("<2q")
_HEADER = struct.Struct(f"<{layout.HEADER_WORDS}q")
_SERIES_HEAD = struct.Struct(f"<{Series.BUCKETS}q")
_REGIONS = {
    version1.VERSION: version1.REGIONS,
    2: layout.VERSION_2_REGIONS,
    layout.VERSION: layout.REGIONS,
}
_COUNTERS = (
    Header.STEPS,
    Header.BATCHES,
    Header.OWN_COST,
    Header.DROPPED,
    Header.OUT_OF_MEMORY,
    Header.STEP_LOADER_WAIT,
    Header.TIMED_STEP_TIME,
    Header.TIMED_COLLECTIVE_TIME,
    Header.TIMED_LOADER_WAIT,
    Header.TIMED_HIDDEN_LOADER_WAIT,
    Header.TIMED_STEPS,
)
# These had words of their own before there were named slots.
_HEADER_SLOTS = {
    word.name.lower(): word
    for word in (Header.OUT_OF_MEMORY, Header.OWN_COST, Header.STRIDE, Header.DROPPED)
}
_TIMES = (Header.STARTED_AT, Header.STARTED_AT_UNIX, Header.HEARTBEAT_AT, Header.PROGRESS_AT)
# O_NONBLOCK: a FIFO or a leased file would otherwise hold the sampler up.
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_TRIES = 3
_LONGEST_STEP = 10**15


class Text(NamedTuple):
    identity: metadata.Identity
    catalogue: metadata.Catalogue
    membership: metadata.Membership
    parts: tuple[metadata.Part, ...]
    stack: metadata.Stack


class Contents(NamedTuple):
    """A page at one moment."""

    header: Words
    text: Text
    series: dict[metadata.SeriesKey, Totals]
    groups: list[Words]
    devices: list[Words]
    slots: dict[str, int]  # By name.
    sigterm_at_unix: float | None = None  # When a SIGTERM came that the process has no handler for.

    def group_rows(self) -> list[tuple[metadata.ProcessGroup, Words]]:
        return list(zip(self.text.catalogue.groups, self.groups, strict=True))

    def device_rows(self) -> list[tuple[str, Words]]:
        return list(zip(self.text.catalogue.devices, self.devices, strict=True))


class PageReader:
    """An open page. Its methods raise PageError, and nothing else, for a bad one."""

    def __init__(self, name: str, folder: int | None = None) -> None:
        try:
            # Checked before opening too, since merely opening a device can have effects.
            _check_kind(os.stat(name, dir_fd=folder, follow_symlinks=False))
            self.descriptor = os.open(name, _OPEN, dir_fd=folder)
        except OSError as error:
            linked = error.errno == errno.ELOOP
            raise PageError("linked" if linked else "unreadable", str(error.strerror)) from error
        self._text: Text | None = None
        self._notes_written = UNKNOWN
        self._notes: dict[layout.Note, tuple[bytes, Any]] = {}
        self._series: dict[int, tuple[bytes, Totals]] = {}
        self._counters = (0,) * len(_COUNTERS)
        self._sigterm_at: float | None = None
        self._next_entry = self._last_total = 0
        self._batches = BatchReader()
        self._version, self._regions = layout.VERSION, layout.REGIONS
        try:
            self.uid = self._check_file()
        except PageError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self.descriptor)

    def read(self) -> Contents:
        for _ in range(_TRIES):  # A read that raced with a write does not fail twice alike.
            try:
                return self._read()
            except ValueError as error:
                problem = str(error)
        raise PageError("corrupt", problem)

    def header(self) -> Words:
        """As it is now, unchecked."""
        return _HEADER.unpack(self._bytes(0, _HEADER.size))

    def count_and_time(self, slot: int) -> Words:
        """Those of one series as they are now, unchecked."""
        at = self._regions.series_at + slot * layout.SERIES_WORDS
        return _SERIES_HEAD.unpack(self._bytes(at, _SERIES_HEAD.size))[:2]

    def new_steps(self, contents: Contents) -> list[TimedStep]:
        """The newest steps that have been timed since the last call, oldest first."""
        is_old = self._version == version1.VERSION
        steps = self._version1_steps(contents) if is_old else self._timed_steps(contents)
        return [step for step in steps if _is_possible(step)][-RECENT_STEPS:]

    def new_totals(self, contents: Contents) -> list[StepTotals] | None:
        """Those of the steps since the last call, oldest first. None if the page has none."""
        regions, steps = self._regions, contents.header[Header.STEPS]
        if not regions.totals_steps:
            return None
        # The slot after the newest is the next to be overwritten.
        number, found = max(self._last_total + 1, steps - regions.totals_steps + 8), []
        while number <= steps:
            slot = number % regions.totals_steps
            count = min(steps + 1 - number, regions.totals_steps - slot)
            at = regions.totals_at + slot * layout.TOTALS_WORDS
            for expected, row in enumerate(self._table(at, layout.TOTALS_WORDS, count), number):
                if row[0] == expected and 0 < row[1] < _LONGEST_STEP:
                    found.append(StepTotals(*row))
            number += count
        self._last_total = found[-1].number if found else self._last_total
        return found

    def new_batches(self) -> list[Batch]:
        """The stack samples that have been written since the last call, oldest first."""
        at, words = self._regions.profile
        return self._batches.new_batches(self._bytes(at, words * WORD)) if words else []

    def _timed_steps(self, contents: Contents) -> Iterator[TimedStep]:
        end = contents.header[Header.TIMED_STEPS]
        first, self._next_entry = max(self._next_entry, end - RECENT_STEPS), end
        width = Step.GROUPS + len(contents.groups) * layout.STEP_GROUP_WORDS
        for index in range(first, end):
            entry = self._ring_entry(index, width)
            cells = entry[Step.GROUPS :]
            yield TimedStep(
                entry[Step.NUMBER],
                entry[Step.DURATION],
                entry[Step.LOADER_WAIT],
                entry[Step.COLLECTIVE_TIME],
                dict(enumerate(zip(cells[::2], cells[1::2], strict=True))),
                entry[Step.GRAPH_TIME],
            )

    def _version1_steps(self, contents: Contents) -> Iterator[TimedStep]:
        newest = contents.header[Header.STEPS]
        reach = min(layout.RING_STEPS - 2, RECENT_STEPS * max(contents.header[Header.STRIDE], 1))
        for number in range(max(self._next_entry, newest - reach, 1), newest + 1):
            entry = self._ring_entry(number, self._regions.step_words)
            if version1.is_pending(entry) and newest - number < reach - 1:
                return
            self._next_entry = number + 1
            if step := version1.timed_step(entry, number, len(contents.groups)):
                yield step

    def _ring_entry(self, index: int, width: int) -> Words:
        at = self._regions.ring_at + index % layout.RING_STEPS * self._regions.step_words
        return struct.unpack(f"<{width}q", self._bytes(at, width * WORD))

    def _table(self, at: int, width: int, rows: int) -> list[Words]:
        data = self._bytes(at, rows * width * WORD) if rows else b""
        return list(struct.iter_unpack(f"<{width}q", data))

    def _check_file(self) -> int:
        status = os.fstat(self.descriptor)
        _check_kind(status)
        magic, version = _SIGNATURE.unpack(self._bytes(0, _SIGNATURE.size))
        # Before the size, which another version is free to change.
        if magic == layout.MAGIC and version > layout.VERSION:
            raise PageError("newer_version", f"version {version}; upgrade the exporter")
        if version in _REGIONS:
            self._version, self._regions = version, _REGIONS[version]
        if status.st_size != self._regions.page_bytes and not self._has_sigterm_trailer():
            large = status.st_size > self._regions.page_bytes
            raise PageError("oversized" if large else "truncated", f"{status.st_size} bytes")
        return status.st_uid

    def _has_sigterm_trailer(self) -> bool:
        try:
            trailer = os.pread(
                self.descriptor, len(layout.SIGTERM_TRAILER), self._regions.page_bytes
            )
        except OSError as error:
            raise PageError("unreadable", str(error.strerror)) from error
        return trailer == layout.SIGTERM_TRAILER

    def _sigterm_time(self) -> float | None:
        """The file's time as it was first seen, since later stores to the page can move it."""
        if self._sigterm_at is None and self._has_sigterm_trailer():
            self._sigterm_at = os.fstat(self.descriptor).st_mtime
        return self._sigterm_at

    def _bytes(self, word: int, size: int, skip: int = 0) -> bytes:
        try:
            data = os.pread(self.descriptor, size, word * WORD + skip)
        except OSError as error:
            raise PageError("unreadable", str(error.strerror)) from error
        if len(data) < size:
            raise PageError("truncated", "the file ends early")
        return data

    def _read(self) -> Contents:
        header = self.header()
        if (header[Header.MAGIC], header[Header.VERSION]) != (layout.MAGIC, self._version):
            raise ValueError("not a page")
        counters = tuple([header[field] for field in _COUNTERS])
        if any(map(int.__lt__, counters, self._counters)):
            raise ValueError("a counter fell")
        if min([header[field] for field in _TIMES]) < 0:
            raise ValueError("a time is negative")
        text = self._read_text(header)
        series: dict[metadata.SeriesKey, Totals] = {}
        for slot, key in enumerate(text.catalogue.series):
            # A job that makes its process group anew has two slots with one key.
            series[key] = series.get(key, NOTHING) + self._read_series(slot)
        self._counters = counters
        regions, catalogue = self._regions, text.catalogue
        groups = self._table(layout.GROUPS_AT, regions.group_words, len(catalogue.groups))
        if self._version == version1.VERSION:
            unknown = (UNKNOWN,) * (layout.GROUP_WORDS - version1.GROUP_FIELDS)
            groups = [row[: version1.GROUP_FIELDS] + unknown for row in groups]
        devices = self._table(regions.devices_at, layout.DEVICE_WORDS, len(catalogue.devices))
        slots = {name: header[word] for name, word in _HEADER_SLOTS.items()}
        values = self._table(
            regions.signals_at, 1, min(len(catalogue.signals), regions.max_signals)
        )
        slots.update(
            (name, value) for name, (value,) in zip(catalogue.signals, values, strict=False)
        )
        return Contents(header, text, series, groups, devices, slots, self._sigterm_time())

    def _read_text(self, header: Words) -> Text:
        known, written = self._text, header[Header.NOTES_WRITTEN]
        if known is not None and written == self._notes_written:
            return known
        regions = self._regions
        identity = self._note(regions.identity, metadata.identity, None)
        catalogue = self._note(regions.catalogue, metadata.catalogue, None)
        if identity is None or catalogue is None:
            raise ValueError("the identity or the catalogue is missing or damaged")
        if len(catalogue.groups) > regions.max_groups or len(catalogue.series) > regions.max_series:
            raise ValueError("the catalogue lists more than the page has room for")
        if known and known.catalogue.series != catalogue.series[: len(known.catalogue.series)]:
            raise ValueError("a series changed its meaning")
        # A slot is named before it is filled in, and counted in the header after.
        groups, devices = max(header[Header.GROUPS], 0), max(header[Header.DEVICES], 0)
        self._text = Text(
            identity,
            catalogue._replace(
                groups=catalogue.groups[:groups], devices=catalogue.devices[:devices]
            ),
            self._note(regions.rendezvous, metadata.membership, metadata.Membership()),
            self._note(regions.parts, metadata.parts, ()),
            self._note(regions.stack, metadata.stack, metadata.Stack()),
        )
        if len(catalogue.groups) <= groups and len(catalogue.devices) <= devices:
            self._notes_written = written
        return self._text

    def _note(self, note: layout.Note, parse: Callable[[dict[str, Any]], T], default: T) -> T:
        """The note, or its last whole version while it is being rewritten."""
        last_head, value = self._notes.get(note, (b"", default))
        head = self._bytes(note.offset, layout.NOTE_HEAD.size)
        length, checksum = layout.NOTE_HEAD.unpack(head)
        if head != last_head and 0 < length <= note.words * WORD - len(head):
            text = self._bytes(note.offset, length, len(head))
            if zlib.crc32(text) == checksum:
                value = parse(metadata.decode(text))
                self._notes[note] = head, value
        return value  # type: ignore[no-any-return]

    def _read_series(self, slot: int) -> Totals:
        at = self._regions.series_at + slot * layout.SERIES_WORDS
        head = self._bytes(at, _SERIES_HEAD.size)
        last_head, last = self._series.get(slot, (b"", NOTHING))
        if head == last_head:
            return last
        count, nanoseconds, low, high, timed_bytes, calls, size, _ = _SERIES_HEAD.unpack(head)
        sketch = Sketch()
        if count:
            if not 0 <= low <= high < layout.BUCKET_COUNT:
                raise ValueError("impossible bucket range")
            words = self._bytes(at + Series.BUCKETS + low, (high + 1 - low) * WORD)
            sketch = Sketch.from_words(low, words)
        totals = Totals(count, nanoseconds, timed_bytes, calls, size, sketch)
        _ = totals - last  # Raises if anything fell.
        self._series[slot] = head, totals
        return totals


def _is_possible(step: TimedStep) -> bool:
    times = (step.loader_wait, step.collective_time, step.graph_time)
    least = min(chain(times, *step.groups.values()))
    return step.number > 0 and step.duration > 0 and least >= 0


def _check_kind(status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise PageError("linked", "a symbolic link")
    if not stat.S_ISREG(status.st_mode):
        raise PageError("not_a_file", "not a regular file")
    if status.st_nlink > 1:
        raise PageError("linked", "a hard link")
