"""Finds the ranks that Slurm killed without a warning, because their task had ended.

Slurm sends SIGTERM only to the process that it started, the task. Where that is a shell script, the
shell dies, and Slurm kills the rest with SIGKILL. Such a rank leaves no trace. But a shell outlives
a rank that crashes, so the order in which the two ended tells a cancel from a crash.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from msgspec.structs import replace

from gpuvitals.jobs.peers.exits import RankExitMonitor
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.util.procfs import process_stat

_MAX_ANCESTORS = 16


class SlurmTasks:
    def __init__(self, exits: RankExitMonitor) -> None:
        self._exits = exits
        self._task_of: dict[int, int | None] = {}  # Both are pids.

    def follow(self, running: Collection[int], keep: Collection[int]) -> set[int]:
        """Takes the pids of ranks, and returns those of their tasks, whose exits are needed."""
        known = {pid: task for pid, task in self._task_of.items() if pid in keep}
        self._task_of = known | {pid: _task_above(pid) for pid in running if pid not in known}
        return {task for task in self._task_of.values() if task}

    def with_end_signal(self, rank: RankState) -> RankState:
        task = self._task_of.get(rank.pid or 0)
        theirs = self._exits.exit_of(task) if task and rank.ended else None
        if theirs is None or rank.end_signal:
            return rank
        own = self._exits.exit_of(rank.pid or 0)
        if own is not None and own.order < theirs.order:
            return rank
        age = max(time.monotonic() - theirs.at, 0.0)
        return replace(rank, end_signal="SIGKILL", end_signal_seconds=age)


def _task_above(pid: int) -> int | None:
    """Returns the ancestor that Slurm started, or None if there is none, or it is the process."""
    below, current = None, pid
    for _ in range(_MAX_ANCESTORS):
        if (stat := process_stat(current)) is None:
            break
        if stat.name == "slurmstepd":
            return None if below == pid else below
        below, current = current, stat.parent
    return None
