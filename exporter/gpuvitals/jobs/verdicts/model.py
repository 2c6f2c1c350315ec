"""What a verdict says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from gpuvitals.jobs.verdicts.state import Count, Frame, RankState, Seconds, Stack

MAX_CULPRITS = 1024
MAX_EVIDENCE = 16
MAX_STACK_GROUPS = 16

State = Literal[
    "starting",
    "healthy",
    "straggler",
    "slow",
    "hung",
    "suspended",
    "failed",
    "cancelled",
    "finished",
    "unknown",
]
Cause = Literal[
    "dataloader",
    "compute",
    "gpu",
    "network",
    "stopped",
    "exited",
    "mismatch",
    "gc",
    "cpu",
    "imbalance",
    "stage",
    "slowdown",
    "allocator",
    "compile",
    "rendezvous",
    "oom",
    "unknown",
]
STATES: tuple[State, ...] = get_args(State)
CAUSES: tuple[Cause, ...] = get_args(Cause)


class StackGroup(Struct, frozen=True):
    """Ranks that have the same stack."""

    ranks: Annotated[tuple[Count, ...], Meta(max_length=MAX_CULPRITS)]  # the lowest of them
    count: Count
    stack: Stack


class Verdict(Struct, frozen=True):
    """The bounds apply to a verdict that comes from a peer."""

    state: State = "unknown"
    summary: str = ""  # one line
    ranks: Annotated[tuple[Count, ...], Meta(max_length=MAX_CULPRITS)] = ()  # the worst first
    cause: Cause | None = None
    evidence: Annotated[tuple[str, ...], Meta(max_length=MAX_EVIDENCE)] = ()
    group: str | None = None
    stack: Stack = ()  # the first culprit's
    lost_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None  # of the job's GPU time
    location: Frame | None = None  # Where in the job's own code the time goes, or it is stuck.
    advice: str = ""  # One sentence.
    stacks: Annotated[tuple[StackGroup, ...], Meta(max_length=MAX_STACK_GROUPS)] = ()
    ended_by: str = ""  # The signal that ended the job from outside, such as "SIGTERM".


class Loss(Struct, frozen=True):
    """Wall time that the job has lost to one cause."""

    cause: Cause
    ranks: Annotated[tuple[Count, ...], Meta(max_length=MAX_CULPRITS)]  # Empty if all alike.
    seconds: Seconds
    ratio: Annotated[float, Meta(ge=0, le=1)]  # Of the job's time in training steps.


class Judgement(Struct, frozen=True):
    verdict: Verdict
    lateness: Mapping[int, float] = {}  # seconds per step, by rank
    stall: tuple[RankState, ...] = ()  # for the next judgement; see stalls.py
