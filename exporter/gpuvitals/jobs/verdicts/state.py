"""What a verdict is made from. Times are durations or ages, so no clock is shared.

These records are also the wire format between exporters. A new field travels with no other edit:
give it a default, and a bounded type such as `Count` or `Seconds`. Never rename or remove one,
because the first release needs every field that it knows. A gatherer makes thousands of records a
second, and they hold no cycles, so `gc=False` spares the garbage collector from visiting them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import chain
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpuvitals.probe.formats.layout import MAX_GROUPS, MAX_SIGNALS, MAX_STEP_SHAPES

MAX_FRAMES = 64
MAX_WAITS = 24  # When packed, so many just fit the longest text that a peer may send.
MAX_LINK_FAULTS = 4
MAX_COSTS = 128
UNTIMED = -1
MAX_PLACES = 48
MAX_XIDS = 4
_SILENT_SECONDS = 2.0  # This is eight missed heartbeats.
_transfers = attrgetter("transfers")
_WAIT, _WAIT_TICKS = struct.Struct("<II"), 100_000  # A step's number and its wait; ticks a second.

# The bounds are checked when a peer's report is decoded. They also refuse NaN and infinity.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Number = Annotated[float, Meta(ge=-1e30, le=1e30)]
Signals = Annotated[Mapping[str, Number], Meta(max_length=MAX_SIGNALS)]

Life = Literal[
    "running",
    "stopped",  # by a signal, a debugger or a frozen cgroup
    "finished",  # the interpreter exited with no uncaught exception
    "crashed",  # an uncaught exception, or an exit status other than 0
    "killed",  # gone without a trace, as after SIGKILL, SIGTERM or an abort
]
LIVES: tuple[Life, ...] = get_args(Life)


class Frame(NamedTuple):
    file: str
    line: Count
    function: str


Stack = Annotated[tuple[Frame, ...], Meta(max_length=MAX_FRAMES)]  # The innermost frame is first.


class Collective(NamedTuple):
    number: int
    op: str  # empty on a step that was not timed
    bytes: int | None


class GroupState(Struct, frozen=True, gc=False):
    """One rank's progress in one process group. Sends and receives are not counted."""

    name: str
    size: Count
    enqueued: Count
    completed: Count | None = None
    started: Count | None = None  # on the device; None where the backend does not say
    first_rank: Count = 0  # the lowest global rank among the members
    spacing: Count = field(default=0, name="stride")  # of the members' ranks, or 0 if uneven
    last_op: str = ""
    last_bytes: Count | None = None
    transfers: Count = 0  # sends and receives so far
    label: str = ""  # such as "mesh_tp"
    at_step_end: Count | None = None  # what `enqueued` was when the rank's last step ended
    pending: bool = False  # whether the backend has a collective, send or receive unfinished
    oldest_op: str = ""  # of the first collective that has not completed
    oldest_bytes: Count | None = None

    @property
    def current(self) -> Collective:
        """The collective that the rank is in. A host may have issued many more behind it."""
        # With sends and receives in the group, `completed` may be out of date.
        if self.completed is None or self.transfers or self.completed + 1 >= self.enqueued:
            return Collective(self.enqueued, self.last_op, self.last_bytes)
        return Collective(self.completed + 1, self.oldest_op, self.oldest_bytes)

    @property
    def key(self) -> str:
        """Identifies the group on every member. It differs for sibling groups that share a name."""
        return f"{self.name}@{self.first_rank}"


class GroupStep(NamedTuple):
    seconds: float  # spent waiting for the group's collectives
    bytes: int


class StepRecord(Struct, frozen=True, gc=False):
    """One timed step. Waiting that was hidden behind GPU work is left out."""

    number: int
    seconds: float
    loader_seconds: float
    collective_seconds: float  # for all groups, sends and receives included
    groups: Mapping[str, GroupStep] = {}  # by GroupState.name
    in_graphs: bool = False  # Then the waiting includes whole replays of CUDA graphs.


class CostFlag(IntEnum):
    PAUSED = 1  # The step held an evaluation or a checkpoint.
    ON_GPU = 2
    GPU_BUSY = 4  # Or nothing says that it was idle.


class StepCost(NamedTuple):
    """One step of one rank, in microseconds. It travels as an array, so it cannot gain a field."""

    number: Count
    duration: Count
    wait: Annotated[int, Meta(ge=UNTIMED, le=2**63 - 1)]  # For other ranks.
    loader: Count
    compiling: Count
    allocator: Count
    gc: Count
    cpu: Count  # Waiting for one.
    flags: Count

    @property
    def measured(self) -> tuple[int, int, int]:
        """The host's pauses that are known as the step felt them."""
        return self[3:6]

    @property
    def hideable(self) -> tuple[int, int]:
        """Those that may have passed while the GPU had work."""
        return self[6:8]


class Spread(NamedTuple):
    """The 20th, 50th and 80th percentiles of some seconds per step."""

    low: Seconds
    median: Seconds
    high: Seconds


class GroupStats(Struct, frozen=True, gc=False):
    name: str
    wait: Spread
    usual_wait: Seconds | None = None  # the lowest median so far, for the same bytes per step


class StepStats(Struct, frozen=True, gc=False):
    """Medians and spreads of a rank's last few seconds of steps."""

    steps: Count
    step_seconds: Seconds
    loader_seconds: Seconds
    wait: Spread  # in the collectives of all groups
    waits: Annotated[tuple[tuple[Count, Seconds], ...], Meta(max_length=MAX_WAITS)]  # by step
    groups: Annotated[tuple[GroupStats, ...], Meta(max_length=MAX_GROUPS)] = ()
    work_grown: Seconds = 0.0  # the median time outside collectives, minus its recent lowest
    long_wait: Spread | None = None  # over the last `Rules.long_window_steps`
    step_grown: Seconds | None = None  # like `work_grown`, for the step; 0 if within chance
    in_graphs: bool = False
    # A relay sends `waits` like this, since the gatherer reads those of very few ranks.
    packed_waits: Annotated[bytes, Meta(max_length=MAX_WAITS * _WAIT.size)] = b""

    def wait_by_step(self) -> Iterable[tuple[int, float]]:
        if not self.packed_waits or len(self.packed_waits) % _WAIT.size:
            return self.waits
        return [(n, ticks / _WAIT_TICKS) for n, ticks in _WAIT.iter_unpack(self.packed_waits)]

    def packed(self) -> StepStats:
        try:
            rows = [_WAIT.pack(n, round(wait * _WAIT_TICKS)) for n, wait in self.wait_by_step()]
        except struct.error:  # A step's number, or a wait of half a day, does not fit.
            return self
        return replace(self, waits=(), packed_waits=b"".join(rows))


class StepShape(NamedTuple):
    """What some of a rank's steps consisted of. See skips.py."""

    batches: Count
    forward: Count  # passes
    collectives: Count
    steps: Count  # How many had this shape,
    last_step: Count  # and the number of the last of them.


class Samples(NamedTuple):
    """Numbers of stack samples, in three windows."""

    recent: Count
    long: Count
    earlier: Count  # when the rank's steps were last at their quickest


class Place(NamedTuple):
    """A line or a function, and the stack samples that were in it or in what it calls."""

    frame: Frame  # For a function, the line is its busiest.
    is_function: bool
    caller: Frame | None  # the nearest in the job's own code
    depth: Number  # how many frames were inside it, on average
    samples: Samples
    waiting_for_gpu: Count  # of the recent samples
    waiting_for_others: Count  # for peers or for loader workers


class Tally(Struct, frozen=True, gc=False):
    samples: Samples = Samples(0, 0, 0)  # all of them, in a listed place or not
    places: Annotated[tuple[Place, ...], Meta(max_length=MAX_PLACES)] = ()


class Profile(Struct, frozen=True, gc=False):
    """Where a rank's sampled stacks were. See places.py."""

    thread: Tally = Tally()  # the training thread's
    loader: Tally = Tally()  # that thread's while it made batches
    workers: Tally = Tally()  # the loader workers' while they did
    waiting_for_gpu: Count = 0  # of the training thread's recent samples
    waiting_for_workers: Count = 0
    since_verdict: Count = 0  # the training thread's samples since a verdict has called for them


class LinkFault(Struct, frozen=True, gc=False):
    """Trouble on a port or link that a rank uses. hardware.py weighs it."""

    kind: str  # down, slow, errors, retries or numa
    component: str  # such as "mlx5_0 port 1"
    what: str  # such as "counted 412 symbol_error"
    began_seconds: Seconds | None = None  # None if it has been so for as long as we know
    ended_seconds: Seconds = 0.0  # 0 while it lasts
    errors: Count = 0
    between_nodes: bool = False  # Then a job on one node does not use the link.


class RankState(Struct, frozen=True, gc=False):
    rank: Count
    life: Life = "running"
    node: str = ""  # the host name
    pid: Count | None = None
    gpu: Count | None = None  # NVML's index
    gpu_uuid: str = ""
    gpu_throttle: str = ""  # why its clocks are held down now, such as "thermal slowdown"
    gpu_clock_ratio: Number | None = None  # SM clock over its maximum
    gpu_busy_ratio: Number | None = None  # the driver's utilisation
    gpu_tensor_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None  # tensor cores at work
    gpu_fault: str = ""  # such as "XID 79" or "lost"
    phase: str = "compute"  # or "dataloader", "collective", "optimizer", "starting"
    steps: Count = 0
    batches: Count = 0
    idle_seconds: Seconds = 0.0  # since the last step, batch, or collective issued or completed
    blocked_seconds: Seconds = 0.0  # for which communication has been pending, and none completed
    heartbeat_seconds: Seconds = 0.0  # since the probe's background thread last ran
    ended_seconds: Seconds | None = None  # since the process ended
    ended_precisely: bool = False  # False where that age is of the last heartbeat
    error: str = ""  # the type of the uncaught exception, or the signal that killed it
    stack: Stack = ()  # the training thread's
    groups: Annotated[tuple[GroupState, ...], Meta(max_length=MAX_GROUPS)] = ()
    pace: StepStats | None = None  # filled in from the step records by `StepStatsTracker`
    longest_pause_seconds: Seconds = 0.0  # likewise: the longest idle time that has ended
    costs: Annotated[tuple[StepCost, ...], Meta(max_length=MAX_COSTS)] = ()  # the last seconds'
    signals: Signals = {}  # See signals.py.
    links: Annotated[tuple[LinkFault, ...], Meta(max_length=MAX_LINK_FAULTS)] = ()
    joined: str = ""  # the process group: "no", "joining" or "yes"; empty if the probe cannot say
    # Since each kind of work was last seen in a pause. pauses.py lists the kinds.
    work_ages: Annotated[Mapping[str, Seconds], Meta(max_length=8)] = {}
    usual_step_seconds: Seconds = 0.0  # the median of all its steps; given only in a pause
    step_shapes: Annotated[tuple[StepShape, ...], Meta(max_length=MAX_STEP_SHAPES)] = ()  # likewise
    gpu_xids: Annotated[tuple[str, ...], Meta(max_length=MAX_XIDS)] = ()  # from when it stopped
    dead_worker: str = ""  # how its loader's worker ended, such as "was killed by SIGBUS"
    dead_worker_pid: Count | None = None  # in the rank's pid namespace
    out_of_memory: str = ""  # "host" or "gpu", if that ended the rank or its loader's worker
    memory_evidence: str = ""  # the sentence that shows it
    profile: Profile | None = None  # only while a verdict needs it
    end_signal: str = ""  # such as "SIGTERM", if the probe noted that the rank was told to end
    end_signal_seconds: Seconds | None = None  # since then
    pod: Annotated[str, Meta(max_length=253)] = ""  # its name, on Kubernetes
    stopped_seconds: Seconds = 0.0  # in all, so far
    resumed_seconds: Seconds | None = None  # since it was last resumed, while it runs

    @property
    def ended(self) -> bool:
        return self.life in ("finished", "crashed", "killed")

    @property
    def silent(self) -> bool:
        """Whether the probe's thread has stopped, which leaves what it reports out of date."""
        return self.heartbeat_seconds - (self.ended_seconds or 0.0) > _SILENT_SECONDS

    @property
    def pipelined(self) -> bool:
        return any(map(_transfers, self.groups))


def any_pipelined(ranks: Iterable[RankState]) -> bool:
    """This runs no Python for each rank, which matters in a job of thousands."""
    return any(map(_transfers, chain.from_iterable(map(attrgetter("groups"), ranks))))
