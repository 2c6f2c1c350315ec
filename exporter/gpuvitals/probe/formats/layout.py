"""The page: the file that one process writes and the exporter reads.

A page is an array of signed little-endian 64-bit words, and every offset here counts words.
Numbers that change often have a word of their own, so one store updates them and a reader
never sees half of one. Text changes rarely, and lives in checksummed JSON notes.

Durations are nanoseconds. Times are CLOCK_MONOTONIC nanoseconds unless their name says UNIX.
"""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

MAGIC = int.from_bytes(b"gpuvital", "little")
VERSION = 3
WORD = 8
UNKNOWN = -1

PAGE_SUFFIX = ".page"
DEFAULT_PARENT = "/dev/shm"
DEFAULT_FOLDER_PREFIX = "gpuvitals-"

MAX_GROUPS = 64
MAX_DEVICES = 16
MAX_SERIES = 192
MAX_SIGNALS = 128
RING_STEPS = 128
TOTALS_STEPS = 256
MAX_STEP_SHAPES = 32

# These named slots hold when each kind of work was last seen in a pause.
WORK_SLOTS = {kind: f"{kind}_work_at" for kind in ("forward", "io", "cpu", "helpers")}

# How the process was told to end. A SIGTERM that it has no handler for appends text to the page,
# which begins so. A signal that it handles goes into these two named slots.
SIGTERM_TRAILER = b"Stack (most recent call first)"
END_SIGNAL, END_SIGNAL_AT = "end_signal", "end_signal_at"


def page_folder(environ: Mapping[str, str] = os.environ) -> str:
    """Where this process writes. Each user has a folder, so none can remove another's pages."""
    default = f"{DEFAULT_PARENT}/{DEFAULT_FOLDER_PREFIX}{os.geteuid()}"
    return environ.get("GPUVITALS_PAGE_DIR") or default


def page_name(pid_namespace: int, pid: int, start_ticks: int) -> str:
    """Unique on a host, even when containers share a folder or a pid is reused."""
    return f"{pid_namespace}-{pid}-{start_ticks}{PAGE_SUFFIX}"


class Header(IntEnum):
    MAGIC = 0
    VERSION = 1
    STARTED_AT = 2
    STARTED_AT_UNIX = 3
    HEARTBEAT_AT = 4  # By the probe's thread: stops when the process or its GIL does.
    PROGRESS_AT = 5  # The last step, batch, graph replay or finished collective.
    PHASE = 6
    PHASE_SINCE = 7
    STEPS = 8
    BATCHES = 9
    EXIT = 10
    EXIT_CODE = 11
    EXITED_AT = 12
    EXITED_AT_UNIX = 13
    OWN_COST = 14  # Estimated time that the probe has taken from the job.
    STRIDE = 15  # Collectives are timed on one step in this many.
    DROPPED = 16  # Observations that a limit kept out.
    OUT_OF_MEMORY = 17  # Over all devices.
    GROUPS = 18  # How many slots of each table are in use.
    DEVICES = 19
    SERIES = 20
    NOTES_WRITTEN = 21  # Rises after each note, so a reader can skip them all.
    STEP_LOADER_WAIT = 22  # Sums over the steps that have a duration,
    TIMED_STEP_TIME = 23  # and over those of them that were timed.
    TIMED_COLLECTIVE_TIME = 24
    TIMED_LOADER_WAIT = 25
    TIMED_HIDDEN_LOADER_WAIT = 26  # The part of it during which the GPU still had work.
    TIMED_STEPS = 27  # How many entries the ring has been given.
    BLOCKED_SINCE = 28  # Since when communication is pending and none has completed; else 0.
    SIGNALS = 29  # How many of the named slots are in use.


HEADER_WORDS = 32


class Phase(IntEnum):
    STARTING = 0
    COMPUTE = 1
    LOADER = 2
    COLLECTIVE = 3
    OPTIMIZER = 4
    EXITED = 5


class Exit(IntEnum):
    NONE = 0  # Still running, or killed with no chance to say so.
    CLEAN = 1
    ERROR = 2  # An uncaught exception, or sys.exit with a failure.


class Group(IntEnum):
    """A process group. Its first collective is number 1; sends and receives are not numbered."""

    ENQUEUED = 0
    STARTED = 1  # UNKNOWN unless the backend reports it.
    COMPLETED = 2  # May be UNKNOWN.
    LAST_OP = 3  # An index into OPS, or UNKNOWN.
    LAST_BYTES = 4
    LAST_NUMBER = 5  # The collective that LAST_OP describes; may be behind ENQUEUED.
    TRANSFERS = 6  # Sends and receives.
    AT_STEP_END = 7  # What ENQUEUED was when the last step ended.
    PENDING = 8  # 1 while a collective, send or receive is unfinished, 0 if none is, or UNKNOWN.
    OLDEST_OP = 9  # Like LAST_OP, for the oldest collective that has not completed.
    OLDEST_BYTES = 10
    OLDEST_NUMBER = 11


GROUP_WORDS = len(Group)

OPS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "all_to_all",
    "reduce",
    "gather",
    "scatter",
    "barrier",
    "send",
    "recv",
)


def bus_factor(op: str, ranks: int) -> float:
    """Bytes times this over seconds is bus bandwidth, as nccl-tests defines it."""
    if op == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if op in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
        return (ranks - 1) / ranks
    return 1.0


class Device(IntEnum):
    """A GPU on which the process has a context. Any of these may be UNKNOWN."""

    ALLOCATED = 0
    RESERVED = 1
    PEAK_ALLOCATED = 2
    OUT_OF_MEMORY = 3
    CUDA_FREE = 4
    CUDA_TOTAL = 5
    CUDA_READ_AT_UNIX = 6


DEVICE_WORDS = 8


class Step(IntEnum):
    """A ring entry. The nth timed step, counted from 0, is in slot n % RING_STEPS.

    A step enters the ring when the GPU has finished it, however far ahead the host is by then.
    """

    NUMBER = 0  # Among all steps, counted from 1. It is 0 while the entry is being rewritten.
    DURATION = 1
    LOADER_WAIT = 2
    COLLECTIVE_TIME = 3
    GRAPH_TIME = 4
    GROUPS = 8  # Then each group slot's collective time and bytes.


STEP_GROUP_WORDS = 2
STEP_WORDS = Step.GROUPS + STEP_GROUP_WORDS * MAX_GROUPS


class TimedStep(NamedTuple):
    """What a ring entry holds. Waiting that was hidden behind GPU work is left out."""

    number: int
    duration: int
    loader_wait: int
    collective_time: int  # Spent waiting for any group, sends and receives included.
    groups: Mapping[int, tuple[int, int]]  # By slot: time without sends and receives, and bytes.
    # The part of `collective_time` that went to replays of CUDA graphs with collectives in them.
    # It is waiting and computing mixed, since nothing inside a graph can be seen.
    graph_time: int = 0


class StepTotals(NamedTuple):
    """What every step leaves, timed or not, as the host saw it. Step n is in slot n % TOTALS_STEPS.

    A part that was not measured is UNKNOWN.
    """

    number: int  # It is 0 while the entry is being rewritten.
    duration: int
    loader_wait: int = UNKNOWN
    gc: int = UNKNOWN
    cpu_wait: int = UNKNOWN  # For which the training thread could have run but had no CPU.
    compiling: int = UNKNOWN
    paused: int = UNKNOWN  # Evaluation and checkpoints, which are not training.
    retries: int = UNKNOWN  # How often the CUDA allocator freed its cache and tried again.
    flags: int = 0


class StepFlag(IntEnum):
    TIMED = 1  # The step will enter the ring too, once the GPU has finished it.
    ON_GPU = 2  # What holds the host up may then be hidden behind the GPU's work.


TOTALS_WORDS = len(StepTotals._fields)


class Series(IntEnum):
    """A cumulative histogram of durations."""

    COUNT = 0  # Written last, so the buckets may be ahead of it by one.
    SUM = 1
    LOW = 2  # Every bucket outside LOW..HIGH, inclusive, is zero.
    HIGH = 3
    TIMED_BYTES = 4  # Collectives: the payload of those in COUNT.
    CALLS = 5  # Collectives: those seen, including any that could not be timed.
    BYTES = 6  # Collectives: the payload of those in CALLS.
    BUCKETS = 8


# Bucket i holds durations from GROWTH ** (i + FIRST_EXPONENT) up to the next one: about 100 ns
# to 3 hours. Durations outside count in the first or last.
GROWTH = 1.02
FIRST_EXPONENT = 232
BUCKET_COUNT = 1288
BUCKETS_PER_LOG = 1 / math.log(GROWTH)
SERIES_WORDS = Series.BUCKETS + BUCKET_COUNT


def bucket_of(nanoseconds: float) -> int:
    index = int(math.log(max(nanoseconds, 1)) * BUCKETS_PER_LOG) - FIRST_EXPONENT
    return min(max(index, 0), BUCKET_COUNT - 1)


def bucket_seconds(index: int) -> float:
    """The value within 1% of every duration in the bucket."""
    return GROWTH ** (index + FIRST_EXPONENT) * 2 * GROWTH / (1 + GROWTH) / 1e9


class Note(NamedTuple):
    """A region that holds NOTE_HEAD and then one JSON object. docs/probe.md lists their keys."""

    offset: int
    words: int


NOTE_HEAD = struct.Struct("<II")  # The JSON's length, 0 if never written, and its CRC-32.


class Regions:
    """Where each region of a page starts. Versions differ in their sizes, not in their order."""

    def __init__(
        self,
        groups: int,
        group_words: int,
        signals: int,
        step_words: int,
        catalogue_words: int,
        series: int,
        totals_steps: int = 0,
        profile_words: int = 0,
    ) -> None:
        self.max_groups, self.group_words, self.max_series = groups, group_words, series
        self.step_words, self.max_signals = step_words, signals
        self.devices_at = HEADER_WORDS + groups * group_words
        self.signals_at = self.devices_at + MAX_DEVICES * DEVICE_WORDS
        self.ring_at = self.signals_at + signals
        self.identity = Note(self.ring_at + RING_STEPS * step_words, 512)
        self.catalogue = Note(sum(self.identity), catalogue_words)
        self.parts = Note(sum(self.catalogue), 512)
        self.stack = Note(sum(self.parts), 1024)
        self.rendezvous = Note(sum(self.stack), 16384)
        self.totals_at, self.totals_steps = sum(self.rendezvous), totals_steps
        self.profile = Note(self.totals_at + totals_steps * TOTALS_WORDS, profile_words)
        self.series_at = sum(self.profile)
        self.page_bytes = (self.series_at + series * SERIES_WORDS) * WORD


_SIZES = (MAX_GROUPS, GROUP_WORDS, MAX_SIGNALS, STEP_WORDS, 4096, MAX_SERIES)
REGIONS = Regions(*_SIZES, TOTALS_STEPS, 2048)
VERSION_2_REGIONS = Regions(*_SIZES)  # It has no step totals and no profile.
GROUPS_AT, DEVICES_AT, RING_AT = HEADER_WORDS, REGIONS.devices_at, REGIONS.ring_at
IDENTITY, CATALOGUE, PARTS = REGIONS.identity, REGIONS.catalogue, REGIONS.parts
STACK, RENDEZVOUS, PROFILE = REGIONS.stack, REGIONS.rendezvous, REGIONS.profile
SERIES_AT, PAGE_BYTES = REGIONS.series_at, REGIONS.page_bytes


def pack_note(value: Mapping[str, Any]) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return NOTE_HEAD.pack(len(text), zlib.crc32(text)) + text


def rank_runs(ranks: Iterable[int]) -> list[list[int]]:
    """Ranks as `range` arguments, which keeps a group of thousands to a few bytes."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] - runs[-1][0] == 1:
            runs[-1][1:] = [rank + 1, rank - runs[-1][0]]
        elif runs and rank == runs[-1][1] - 1 + runs[-1][2]:
            runs[-1][1] = rank + 1
        else:
            runs.append([rank, rank + 1, 1])
    return runs
