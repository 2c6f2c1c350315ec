"""Looks for signs of work while the job makes no step, batch or collective.

For each kind of work, a slot of the page holds when it was last seen. Nothing is read while the job
makes progress, and all of it happens on the probe's own thread.
"""

from __future__ import annotations

import os
import threading
import time
from typing import NamedTuple

from . import stacks
from .descriptors import above_standard_streams
from .formats.layout import WORK_SLOTS, Header
from .formats.proc_stat import parse_stat
from .page import PageWriter
from .process import Process

_SECOND = 1_000_000_000
_TICK = _SECOND // os.sysconf("SC_CLK_TCK")
_PAUSED_AFTER = _SECOND
_SAMPLE_EVERY = _SECOND * 7 // 10
_WARM_UP_STEPS = 3  # The pauses of start-up say nothing about those of training.
_MAX_CHILDREN = 64
_MODULE_FILES = ("torch/nn/modules/module.py", "_dynamo/eval_frame.py")

# A loop that polls for something stays well below each of these.
_BYTES_PER_SECOND = 128 * 1024
_FAULTS_PER_SECOND = 256
_BUSY_SHARE = 1 / 3  # Of the time, in which the thread ran or was ready to.
_RUNNING_SHARE = 0.01
_HELPER_SHARE = 0.1


class _Usage(NamedTuple):
    """Running totals. One that the kernel does not give stays 0."""

    at: int
    cpu: int  # This and the next three are the training thread's.
    cpu_wait: int
    faults: int
    own_bytes: int
    all_bytes: int
    helper_cpu: int


class WorkWatch:
    def __init__(self, process: Process, page: PageWriter) -> None:
        self._process, self._page = process, page
        self._usage: _Usage | None = None
        self._position: tuple[tuple[int, int], ...] = ()
        self._call: tuple[tuple[int, int], ...] = ()
        self._moved = False
        self._beat_at = self._worked_at = self._quiet = self._longest_pause = self._worked = 0
        self._process_cpu = 0

    def observe(self, now: int, may_hook: bool = True) -> None:
        """Call at every full heartbeat, which is every one while the job makes no progress."""
        progress_at = self._page.words[Header.PROGRESS_AT]
        if now - progress_at < _PAUSED_AFTER:
            self._usage, self._position = None, ()
        else:
            self._look_at_the_stack(now, may_hook)
            if self._usage is None or now - self._usage.at >= _SAMPLE_EVERY:
                self._look_at_usage(now)
        self._measure_pause(max(progress_at, self._worked_at), now)

    def _look_at_the_stack(self, now: int, may_hook: bool) -> None:
        places: list[tuple[int, int]] = []
        module_call = None  # Where in `places` the innermost call of a module is.
        for code, instruction, _ in stacks.positions(self._process.training_thread):
            if module_call is None and code.co_filename.endswith(_MODULE_FILES):
                module_call = len(places)
            places.append((id(code), instruction))
        before, self._position = self._position, tuple(places)
        # A loop that polls inside a module moves too, but stays within one call of it.
        call_before, self._call = (
            self._call,
            () if module_call is None else tuple(places[module_call:]),
        )
        # The first poll may tell of a call from before the pause.
        called = may_hook and self._process.forward_sensor.poll()
        if before:
            self._moved |= before != self._position
            if called or self._call != call_before:
                self._note("forward", now)

    def _look_at_usage(self, now: int) -> None:
        before, usage = self._usage, self._read_usage(now)
        moved, self._moved, self._usage = self._moved, False, usage
        if before is None:
            return
        rate = _Usage(
            *((new - old) * _SECOND // (now - before.at) for new, old in zip(usage, before))
        )
        if rate.own_bytes >= _BYTES_PER_SECOND:
            self._note("io", now)
        is_ready = rate.cpu + rate.cpu_wait >= _BUSY_SHARE * _SECOND
        if is_ready and rate.cpu >= _RUNNING_SHARE * _SECOND:
            # A host that waits for its GPU spins in one place, and touches no new memory.
            may_wait_for_gpu = self._process.torch.cuda.is_initialized()
            if moved or rate.faults >= _FAULTS_PER_SECOND or not may_wait_for_gpu:
                self._note("cpu", now)
        others_bytes = rate.all_bytes - rate.own_bytes
        if others_bytes >= _BYTES_PER_SECOND or rate.helper_cpu >= _HELPER_SHARE * _SECOND:
            self._note("helpers", now)
        if self._worked_at > before.at:
            self._worked += now - before.at

    def _note(self, kind: str, now: int) -> None:
        self._worked_at = now
        self._page.set_signal(WORK_SLOTS[kind], now)

    def _measure_pause(self, active_at: int, now: int) -> None:
        """The page keeps the longest pause, so that an exporter which starts later knows it."""
        gap, cpu = now - (self._beat_at or now), time.process_time_ns()
        was_stopped = gap > _SECOND and cpu - self._process_cpu < _HELPER_SHARE * gap
        if active_at >= self._beat_at:
            self._longest_pause, self._quiet = max(self._longest_pause, self._quiet), 0
        elif not was_stopped and self._page.words[Header.STEPS] >= _WARM_UP_STEPS:
            self._quiet += gap
        self._beat_at, self._process_cpu = now + 1, cpu
        self._page.set_signal("longest_pause", self._longest_pause)
        self._page.set_signal("paused_work", self._worked)

    def _read_usage(self, now: int) -> _Usage:
        threads = {thread.ident: thread.native_id for thread in threading.enumerate()}
        training = threads.pop(self._process.training_thread, None)
        threads.pop(threading.get_ident(), None)
        task = f"/proc/self/task/{training}"
        own, waits = parse_stat(_read(f"{task}/stat")), _read(f"{task}/schedstat").split()
        # Threads that Python does not know are left out, because NCCL's spin while they wait.
        helpers = [f"/proc/self/task/{n}" for n in threads.values()][:_MAX_CHILDREN]
        helpers += [
            f"/proc/{int(pid)}" for pid in _read(f"{task}/children").split()[:_MAX_CHILDREN]
        ]
        ticks = 0
        for folder in helpers:
            if helper := parse_stat(_read(f"{folder}/stat")):
                is_child = "/task/" not in folder
                ticks += helper.cpu_ticks + helper.children_ticks * is_child
        return _Usage(
            now,
            max(int(waits[0]) if waits else 0, own.cpu_ticks * _TICK if own else 0),
            int(waits[1]) if len(waits) > 1 else 0,
            own.faults if own else 0,
            _bytes_moved(task),
            _bytes_moved("/proc/self"),
            (ticks + (own.children_ticks if own else 0)) * _TICK,
        )


def _bytes_moved(folder: str) -> int:
    """Reads and writes, and what page faults fetch for a mapped file."""
    counts = dict(line.split(b":") for line in _read(f"{folder}/io").splitlines())
    return sum(int(counts.get(key, 0)) for key in (b"rchar", b"wchar", b"read_bytes"))


def _read(path: str) -> bytes:
    try:
        with above_standard_streams, open(path, "rb", buffering=0) as file:
            return file.read(4096) or b""
    except OSError:  # The thread or the process has ended, or this kernel lacks the file.
        return b""
