"""Writes a page. Needs no torch, and takes every time as an argument.

Recording takes no lock and makes no system call, so it is safe in a signal handler, in a
garbage collector's callback and after a fork.
"""

from __future__ import annotations

import itertools
import os
import struct
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from math import log
from typing import Any

from .descriptors import above_standard_streams
from .formats import layout
from .formats.layout import (
    BUCKET_COUNT,
    BUCKETS_PER_LOG,
    FIRST_EXPONENT,
    STEP_GROUP_WORDS,
    UNKNOWN,
    Device,
    Exit,
    Group,
    Header,
    Phase,
    Series,
    Step,
    TimedStep,
)
from .formats.proc_stat import parse_stat
from .page_file import PageFile

# Plain integers: looking up an enum member would double the cost of recording.
_COUNT, _SUM, _LOW, _HIGH, _TIMED_BYTES, _CALLS, _BYTES, _BUCKETS = map(int, Series)
_NUMBER, _DURATION, _WAIT, _COLLECTIVE_TIME, _GRAPH_TIME, _GROUPS = map(int, Step)
_PHASE, _PHASE_SINCE = int(Header.PHASE), int(Header.PHASE_SINCE)
_STEPS, _BATCHES, _PROGRESS_AT = int(Header.STEPS), int(Header.BATCHES), int(Header.PROGRESS_AT)
_STEP_LOADER_WAIT, _TIMED_STEP_TIME = int(Header.STEP_LOADER_WAIT), int(Header.TIMED_STEP_TIME)
_TIMED_COLLECTIVE_TIME, _TIMED_STEPS = int(Header.TIMED_COLLECTIVE_TIME), int(Header.TIMED_STEPS)
_ENQUEUED, _AT_STEP_END = int(Group.ENQUEUED), int(Group.AT_STEP_END)
_TOTALS_AT, _TOTALS = layout.REGIONS.totals_at, struct.Struct(f"<{layout.TOTALS_WORDS}q")


def process_identity() -> dict[str, Any]:
    """What tells this process from every other that the host has run."""
    with above_standard_streams, open("/proc/self/stat", "rb") as stat:
        start_ticks = getattr(parse_stat(stat.read()), "start_ticks", 0)
    return {
        "pid": os.getpid(),
        "start_ticks": start_ticks,
        "pid_namespace": os.stat("/proc/self/ns/pid").st_ino,
        "host": os.uname().nodename,
    }


class Histogram:
    __slots__ = ("words",)

    def __init__(self, words: memoryview) -> None:
        self.words = words
        words[_LOW] = BUCKET_COUNT

    def record(self, nanoseconds: int) -> None:
        words = self.words
        index = int(log(nanoseconds) * BUCKETS_PER_LOG) - FIRST_EXPONENT if nanoseconds > 99 else 0
        if not words[_LOW] <= index <= words[_HIGH]:
            index = self._widen(index)
        words[_BUCKETS + index] += 1
        words[_SUM] += nanoseconds
        words[_COUNT] += 1

    def count_call(self, size: int) -> None:
        self.words[_CALLS] += 1
        self.words[_BYTES] += size

    def record_transfer(self, nanoseconds: int, size: int) -> None:
        self.words[_TIMED_BYTES] += size
        self.record(nanoseconds)

    def _widen(self, index: int) -> int:
        index = min(index, BUCKET_COUNT - 1)
        self.words[_HIGH] = max(self.words[_HIGH], index)
        self.words[_LOW] = min(self.words[_LOW], index)
        return index


class PageWriter:
    """One process's page."""

    def __init__(self, folder: str, identity: Mapping[str, Any], now: int) -> None:
        self.identity = {**process_identity(), **identity}
        name = layout.page_name(
            *(self.identity[k] for k in ("pid_namespace", "pid", "start_ticks"))
        )
        self.groups: list[memoryview] = []
        self.devices: list[memoryview] = []
        self._catalogue: dict[str, list[dict[str, Any]]] = {
            "groups": [],
            "devices": [],
            "series": [],
            "signals": [],
        }
        self._series: dict[tuple[Any, ...], Histogram] = {}
        self._signals: dict[str, memoryview] = {}
        self._parts: dict[str, dict[str, str]] = {}
        self._catalogue_lock = threading.RLock()  # Never taken to record.
        self._notes_written = itertools.count(1)
        self._step_started_at = UNKNOWN
        self.step_loader_wait = 0  # So far in the step that is under way.
        self._file = PageFile(folder, name, layout.PAGE_BYTES, layout.SERIES_AT * layout.WORD)
        self.path, self._memory = self._file.path, self._file.memory
        try:
            self._write_header(now)
            self._file.publish()
        except BaseException:
            self._file.discard()
            raise

    def _write_header(self, now: int) -> None:
        words = self.words = memoryview(self._memory).cast("q")
        words[Header.MAGIC], words[Header.VERSION] = layout.MAGIC, layout.VERSION
        words[Header.STARTED_AT_UNIX] = time.time_ns()
        words[Header.STRIDE] = 1
        for field in (Header.STARTED_AT, Header.HEARTBEAT_AT, _PROGRESS_AT, _PHASE_SINCE):
            words[field] = now
        self.write_note(layout.IDENTITY, self.identity)
        self._step_time = self.series("step")
        self.loader_wait = self.series("dataloader_wait")

    def write_note(self, note: layout.Note, value: Mapping[str, Any]) -> None:
        data = layout.pack_note(value)
        if len(data) > note.words * layout.WORD:
            raise ValueError(f"a note of {len(data)} bytes does not fit the page")
        start = note.offset * layout.WORD
        self._memory[start : start + len(data)] = data
        self.words[Header.NOTES_WRITTEN] = next(self._notes_written)

    def update_identity(self, **changes: Any) -> None:
        if any(self.identity.get(key) != value for key, value in changes.items()):
            self.identity.update(changes)
            self.write_note(layout.IDENTITY, self.identity)

    def descriptor_at_end(self) -> int:
        """A descriptor that writes after the page's last word. See end_signals.py."""
        return self._file.descriptor_at_end()

    def has_descriptor(self) -> bool:
        return self._file.has_descriptor()

    def set_part(self, part: str, status: str, reason: str = "") -> None:
        """`status` is `on`, `off` (by choice, or nothing to measure) or `failed`."""
        entry = {"status": status, "reason": reason.encode("ascii", "replace").decode()[:160]}
        if self._parts.get(part) != entry:
            self._parts[part] = entry
            self.write_note(layout.PARTS, dict(self._parts))

    def set_stack(self, frames: Sequence[tuple[str, int, str]], now: int) -> None:
        """File, line and function, innermost first. Empty once the process moves again."""
        self.write_note(layout.STACK, {"at": now, "frames": frames})

    def series(self, kind: str, **labels: Any) -> Histogram:
        """Finds or adds a histogram. Past the limit, one that no reader sees."""
        key = (kind, *labels.values())
        with self._catalogue_lock:
            if key not in self._series:
                slot = self._add("series", {"kind": kind, **labels}, self._series_limit())
                row = self._row(layout.SERIES_AT, layout.SERIES_WORDS, slot)
                self._series[key] = Histogram(row)
                self._publish("series", Header.SERIES)
            return self._series[key]

    def _series_limit(self) -> int:
        """A series takes its space when it is added, so a full file system lowers the limit."""
        used = len(self._catalogue["series"])
        size = layout.SERIES_WORDS * layout.WORD
        start = layout.SERIES_AT * layout.WORD + used * size
        return used + (used < layout.MAX_SERIES and self._file.reserve(start, size))

    def set_signal(self, name: str, value: int) -> None:
        """Writes a named slot, and adds it if it is new."""
        if name in self._signals:
            self._signals[name][0] = value
            return
        with self._catalogue_lock:
            slot = self._add("signals", {"name": name}, layout.MAX_SIGNALS)
            self._signals[name] = self._row(layout.REGIONS.signals_at, 1, slot)
            self._signals[name][0] = value  # Before its name, so that no reader sees a zero.
            self._publish("signals", Header.SIGNALS)

    def collective_series(self, group: int, op: str) -> Histogram:
        return self.series("collective", group=group, op=op)

    def add_group(self, name: str, ranks: Iterable[int], backend: str, label: str = "") -> int:
        """Returns an index into `groups`, or UNKNOWN past the limit."""
        entry: dict[str, Any] = {"name": name[:64], "label": label[:64], "backend": backend[:32]}
        entry["ranks"] = layout.rank_runs(ranks)
        with self._catalogue_lock:
            slot = self._add("groups", entry, layout.MAX_GROUPS)
            if slot != UNKNOWN:
                row = self._row(layout.GROUPS_AT, layout.GROUP_WORDS, slot)
                row[Group.STARTED] = row[Group.COMPLETED] = row[Group.PENDING] = UNKNOWN
                row[Group.LAST_OP] = row[Group.OLDEST_OP] = UNKNOWN
                self.groups.append(row)
                self._publish("groups", Header.GROUPS)
            return slot

    def add_device(self, uuid: str, ordinal: int) -> int:
        """Returns an index into `devices`, or UNKNOWN past the limit."""
        with self._catalogue_lock:
            slot = self._add("devices", {"uuid": uuid, "ordinal": ordinal}, layout.MAX_DEVICES)
            if slot != UNKNOWN:
                row = self._row(layout.DEVICES_AT, layout.DEVICE_WORDS, slot)
                for field in Device:
                    row[field] = UNKNOWN
                self.devices.append(row)
                self._publish("devices", Header.DEVICES)
            return slot

    def _add(self, table: str, entry: dict[str, Any], limit: int) -> int:
        entries = self._catalogue[table]
        size = len(layout.pack_note({**self._catalogue, "": entry}))
        if len(entries) >= limit or size > layout.CATALOGUE.words * layout.WORD:
            self.words[Header.DROPPED] += 1
            return UNKNOWN
        entries.append(entry)
        return len(entries) - 1

    def _row(self, table_at: int, width: int, slot: int) -> memoryview:
        if slot == UNKNOWN:
            return memoryview(bytearray(width * layout.WORD)).cast("q")
        return self.words[table_at + slot * width : table_at + (slot + 1) * width]

    def _publish(self, table: str, count: Header) -> None:
        self.write_note(layout.CATALOGUE, self._catalogue)
        self.words[count] = len(self._catalogue[table])

    def set_phase(self, phase: int, now: int) -> None:
        self.words[_PHASE_SINCE] = now
        self.words[_PHASE] = phase

    def work_done(self) -> int:
        return self.words[_STEPS] + self.words[_BATCHES]

    def heartbeat(self, now: int) -> None:
        self.words[Header.HEARTBEAT_AT] = now

    def loader_waited(self, wait: int, now: int, batches: int = 1) -> None:
        """For a simulated rank. The probe counts at once, and records a moment later."""
        self.count_batches(wait, now, batches)
        if batches:
            self.loader_wait.record(wait)

    def count_batches(self, wait: int, now: int, batches: int) -> None:
        """With `batches=0`, time spent starting or ending an epoch: only the step counts it."""
        self.step_loader_wait += wait
        if batches:
            self.words[_BATCHES] += batches
            self.words[_PROGRESS_AT] = now

    def end_step(self, now: int) -> int:
        """For a simulated rank, like `loader_waited`."""
        if self._step_started_at != UNKNOWN:  # The first step has no start.
            self.record_step(now - self._step_started_at, self.step_loader_wait)
        return self.count_step(now)

    def record_step(self, duration: int, loader_wait: int) -> None:
        self.words[_STEP_LOADER_WAIT] += loader_wait
        self._step_time.record(duration)

    def count_step(self, now: int) -> int:
        """Closes a step and returns its number. Set each group's ENQUEUED first."""
        words = self.words
        for group in self.groups:
            group[_AT_STEP_END] = group[_ENQUEUED]
        words[_STEPS] += 1
        words[_PROGRESS_AT] = self._step_started_at = now
        self.step_loader_wait = 0
        return words[_STEPS]

    def add_totals(self, number: int, *rest: int) -> None:
        """Takes the fields of a `StepTotals`, in their order."""
        at = _TOTALS_AT + number % layout.TOTALS_STEPS * layout.TOTALS_WORDS
        _TOTALS.pack_into(self._memory, at * layout.WORD, 0, *rest)
        self.words[at] = number

    def add_timed_step(self, step: TimedStep, hidden_loader_wait: int = 0) -> None:
        """Call in the order of the steps, once each one's times are known."""
        words = self.words
        at = layout.RING_AT + words[_TIMED_STEPS] % layout.RING_STEPS * layout.STEP_WORDS
        words[at + _NUMBER] = 0
        words[at + _DURATION], words[at + _WAIT] = step.duration, step.loader_wait
        words[at + _COLLECTIVE_TIME] = step.collective_time
        words[at + _GRAPH_TIME] = step.graph_time
        for slot in range(len(self.groups)):
            cell = at + _GROUPS + STEP_GROUP_WORDS * slot
            words[cell], words[cell + 1] = step.groups.get(slot, (0, 0))
        words[at + _NUMBER] = step.number
        words[Header.TIMED_LOADER_WAIT] += step.loader_wait + hidden_loader_wait
        words[Header.TIMED_HIDDEN_LOADER_WAIT] += hidden_loader_wait
        if not step.graph_time:  # Otherwise the share that went to collectives is not known.
            words[_TIMED_STEP_TIME] += step.duration
            words[_TIMED_COLLECTIVE_TIME] += step.collective_time
        words[_TIMED_STEPS] += 1  # Last, so that a reader finds the sums with it.

    def exited(self, code: int, now: int, exception: str | None = None) -> None:
        """`exception` is a type's name, never its message, which may hold the job's data."""
        self.update_identity(exception=exception)
        self.words[Header.EXIT_CODE] = code
        self.words[Header.EXITED_AT] = now
        self.words[Header.EXITED_AT_UNIX] = time.time_ns()
        self.words[Header.EXIT] = Exit.ERROR if code else Exit.CLEAN
        self.set_phase(Phase.EXITED, now)

    def close(self) -> None:
        """Releases the lock, as the process's death would. The file stays for the reader."""
        self._file.close()
