"""A made-up job of any size, whose ranks carry what real ones do, on a clock that the caller moves.

Each rank is in the world's group and in its node's, as with tensor parallelism. Thousands of real
`JobWatch` objects would each hold the whole roster, so a section's members can be stood in for.
"""

import os
import random
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from gpuvitals.http.server import job_routes
from gpuvitals.jobs.peers import peer, relays
from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.peers.report import Report
from gpuvitals.jobs.peers.sections import sections_of
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.jobs.verdicts.losses.costs import CostLog
from gpuvitals.jobs.verdicts.pace import StepStatsTracker
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import Frame, GroupState, GroupStep, RankState, StepRecord
from gpuvitals.probe.formats import roster
from gpuvitals.probe.formats.layout import StepFlag, StepTotals

STEP, DELAY = 0.25, 0.048  # The late rank waits so long for its loader in each step.
_STEPS_A_SECOND, _FIRST_STEPS = 4, 24
_PATTERNS = 16  # Of noise. Ranks that have the same one share their statistics.
_SIGNALS = [signal.key for signal in SIGNALS]
_ENOUGH_CPU = {"cpu_wait_seconds": 0.0071, "cpu_throttled_seconds": 0.0}
_STACK = tuple(
    Frame(f"/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module{n}.py", 1700 + n, "call")
    for n in range(24)
)


class LargeJob:
    def __init__(self, nodes, ranks_per_node, late, address=None, network=""):
        self.size, self.late, self._per_node = nodes * ranks_per_node, late, ranks_per_node
        self.fault = None  # "hung" or "killed", of the late rank.
        self.now = time.monotonic()
        self._numbers = range(1, 1)
        self._trackers, self._statistics, self._steps = {}, {}, {}
        address = address or (lambda index: f"node-{index}:9477")
        entries = (roster.entry(r, address(r // ranks_per_node), network) for r in range(self.size))
        everyone = roster.from_entries(entries, self.size)
        self.nodes, self._roster = everyone.nodes, roster.encode(everyone)
        self.members = {node for section in sections_of(self.nodes) for node in section.members}

    @contextmanager
    def clock(self):
        """Makes the exchange read `now`, so that no report expires on a slow machine."""
        with ExitStack() as stack:
            for module in (peer, relays, job_routes):
                own = SimpleNamespace(monotonic=lambda: self.now)
                stack.enter_context(patch.object(module, "time", own))
            yield

    def advance(self):
        self.now += 1
        done = self._numbers.stop
        count = 0 if self.fault else _STEPS_A_SECOND if done > 1 else _FIRST_STEPS
        self._numbers, self._statistics, self._steps = range(done, done + count), {}, {}

    def local_job(self, node):
        records = {rank: self._records(self._kind(rank)) for rank in node.ranks}
        totals = {rank: _totals(steps) for rank, steps in records.items()}
        ranks = tuple(map(self._state, node.ranks))
        return LocalJob("job", self.size, ranks, records, 0, (self._roster,), totals=totals)

    def report_of(self, node):
        """What the node's own `JobWatch` would say of its ranks."""
        return Report(tuple(replace(self._state(r), **self._stats(r)) for r in node.ranks))

    def _kind(self, rank):
        is_near = rank // self._per_node == self.late // self._per_node
        return rank == self.late, is_near, rank % _PATTERNS

    def _records(self, kind):
        if kind in self._steps:
            return self._steps[kind]
        is_late, is_near, pattern = kind
        records = self._steps[kind] = []
        for number in self._numbers:
            noise = random.Random(number * _PATTERNS + pattern).random
            in_node = 0.002 + DELAY * (is_near and not is_late) + noise() / 1e3
            in_world = 0.002 + DELAY * (not is_near) + noise() / 1e3
            waits = {"0": GroupStep(in_world, 1 << 30), "tp": GroupStep(in_node, 1 << 24)}
            loader = DELAY * is_late + noise() / 1e4
            records.append(StepRecord(number, STEP, loader, in_node + in_world, waits))
        return records

    def _stats(self, rank):
        kind = self._kind(rank)
        if kind not in self._trackers:
            self._trackers[kind] = StepStatsTracker(DEFAULT_RULES), CostLog(self.size, 1.0)
        if kind not in self._statistics:
            (tracker, log), records = self._trackers[kind], self._records(kind)
            pace = tracker.update(self.now, records)
            self._statistics[kind] = {
                "pace": pace and replace(pace, long_wait=pace.wait),  # As after 256 steps.
                "costs": log.update(self.now, _totals(records), records),
            }
        return self._statistics[kind]

    def _state(self, rank):
        steps, (node, gpu) = self._numbers.stop - 1, divmod(rank, self._per_node)
        waits = bool(self.fault) and rank != self.late
        last = {"spacing": 1, "last_op": "allreduce", "last_bytes": 1 << 24, "at_step_end": steps}
        in_node = {"first_rank": rank - gpu, "label": "mesh_tp", **last}
        state = RankState(
            rank,
            node=f"gpu-node-{node:04}",
            pid=os.getpid(),
            gpu=gpu,
            gpu_uuid=f"GPU-{rank:08x}-6f1c-4b7e-9a55-0c2d7e41b3a9",
            gpu_clock_ratio=1755 / 1980,
            gpu_busy_ratio=0.97,
            gpu_tensor_ratio=0.4312,
            steps=steps,
            batches=steps,
            idle_seconds=400.0 if self.fault else STEP / 3,
            heartbeat_seconds=STEP / 7,
            stack=_STACK if self.fault else (),
            groups=(
                GroupState("0", self.size, steps + waits, steps, steps, pending=waits, **last),
                GroupState("tp", self._per_node, steps, steps, steps, **in_node),
            ),
            signals=dict.fromkeys(_SIGNALS, steps / 21) | _ENOUGH_CPU,
            joined="yes",
        )
        if self.fault == "killed" and rank == self.late:
            ages = {"ended_seconds": 399.0, "heartbeat_seconds": 399.0}
            return replace(state, life="killed", error="SIGKILL", **ages)
        return state


def _totals(records):
    return [
        StepTotals(
            r.number, int(r.seconds * 1e9), int(r.loader_seconds * 1e9), 9000, 7000, 0, 0, 0,
            StepFlag.TIMED | StepFlag.ON_GPU,
        )
        for r in records
    ]  # fmt: skip
