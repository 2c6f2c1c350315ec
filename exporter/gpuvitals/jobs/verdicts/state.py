"""What a verdict is made from. Times are durations or ages, so no clock is shared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

Life = Literal[
    "running",
    "stopped",  # by a signal, a debugger or a frozen cgroup
    "finished",  # the interpreter exited with no uncaught exception
    "crashed",  # an uncaught exception, or an exit status other than 0
    "killed",  # gone without a trace, as after SIGKILL, SIGTERM or an abort
]


LIVES: tuple[Life, ...] = get_args(Life)
_SILENT_SECONDS = 2.0  # eight missed heartbeats


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Collective(NamedTuple):
    number: int
    op: str  # empty on a step that was not timed
    bytes: int | None


@dataclass(frozen=True, slots=True)
class GroupState:
    """One rank's progress in one process group. Sends and receives are not counted."""

    name: str
    size: int
    enqueued: int
    completed: int | None = None
    started: int | None = None  # on the device; None where the backend does not say
    first_rank: int = 0  # the lowest global rank among the members
    stride: int = 0  # between the members' global ranks; 0 if they are unevenly spaced
    last_op: str = ""
    last_bytes: int | None = None
    transfers: int = 0  # sends and receives so far
    label: str = ""  # such as "mesh_tp"
    at_step_end: int | None = None  # what `enqueued` was when the rank's last step ended
    pending: bool = False  # whether the backend has a collective, send or receive unfinished
    oldest_op: str = ""  # of the first collective that has not completed
    oldest_bytes: int | None = None

    @property
    def current(self) -> Collective:
        """The collective that the rank is in. A host may have issued many more behind it."""
        # With sends and receives in the group, `completed` may be out of date.
        if self.completed is None or self.transfers or self.completed + 1 >= self.enqueued:
            return Collective(self.enqueued, self.last_op, self.last_bytes)
        return Collective(self.completed + 1, self.oldest_op, self.oldest_bytes)

    @property
    def key(self) -> str:
        """The same on every member, and different for sibling groups that share a name."""
        return f"{self.name}@{self.first_rank}"


class GroupStep(NamedTuple):
    seconds: float  # spent waiting for the group's collectives
    bytes: int


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One timed step. Waiting that was hidden behind GPU work is left out."""

    number: int
    seconds: float
    loader_seconds: float
    collective_seconds: float  # for all groups, sends and receives included
    groups: Mapping[str, GroupStep] = field(default_factory=dict)  # by GroupState.name
    in_graphs: bool = False  # Then the waiting includes whole replays of CUDA graphs.


class Spread(NamedTuple):
    """The 20th, 50th and 80th percentiles of some seconds per step."""

    low: float
    median: float
    high: float


@dataclass(frozen=True, slots=True)
class GroupPace:
    name: str
    wait: Spread
    usual_wait: float | None = None  # the lowest median so far, for the same bytes per step


@dataclass(frozen=True, slots=True)
class Pace:
    """A rank's last few seconds of steps, summarised."""

    steps: int
    step_seconds: float
    loader_seconds: float
    wait: Spread  # in the collectives of all groups
    waits: tuple[tuple[int, float], ...]  # the same for each of the last steps, by its number
    groups: tuple[GroupPace, ...] = ()
    work_grown: float = 0.0  # the median time outside collectives, minus the lowest so far
    long_wait: Spread | None = None  # over the last `Rules.long_window_steps`
    step_grown: float | None = None  # like `work_grown`, for the whole step
    in_graphs: bool = False


@dataclass(frozen=True, slots=True)
class RankState:
    rank: int
    life: Life = "running"
    node: str = ""  # the host name
    pid: int | None = None
    gpu: int | None = None  # NVML's index
    gpu_uuid: str = ""
    gpu_throttle: str = ""  # why its clocks are held down now, such as "thermal slowdown"
    gpu_clock_ratio: float | None = None  # SM clock over its maximum
    gpu_fault: str = ""  # such as "XID 79" or "lost"
    phase: str = "compute"  # or "dataloader", "collective", "optimizer", "starting"
    steps: int = 0
    batches: int = 0
    idle_seconds: float = 0.0  # since the last step, batch, or collective issued or completed
    blocked_seconds: float = 0.0  # for which communication has been pending, and none completed
    heartbeat_seconds: float = 0.0  # since the probe's background thread last ran
    ended_seconds: float | None = None  # since the process ended
    ended_precisely: bool = False  # False where that age is of the last heartbeat
    error: str = ""  # the type of the uncaught exception, or the signal that killed it
    stack: tuple[Frame, ...] = ()  # the training thread's, innermost first
    groups: tuple[GroupState, ...] = ()
    pace: Pace | None = None  # filled in from the step records by `PaceTracker`
    longest_pause_seconds: float = 0.0  # likewise: the longest idle time that has ended
    signals: Mapping[str, float] = field(default_factory=dict)  # by the keys of signals.py

    @property
    def ended(self) -> bool:
        return self.life in ("finished", "crashed", "killed")

    @property
    def silent(self) -> bool:
        """Whether the probe's thread has stopped, which leaves what it reports out of date."""
        return self.heartbeat_seconds - (self.ended_seconds or 0.0) > _SILENT_SECONDS

    @property
    def pipelined(self) -> bool:
        return any(group.transfers for group in self.groups)
