"""A simulated training job. It writes real pages, and the real monitor reads them."""

from __future__ import annotations

import dataclasses
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpuvitals.demo import stacks
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.jobs.pages.watched import Moment
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import OPS, Group, Header, Phase, Series, StepFlag, TimedStep
from gpuvitals.probe.formats.layout import Device as Memory
from gpuvitals.probe.page import PageWriter

if TYPE_CHECKING:
    from gpuvitals.devices.model import Device
    from gpuvitals.jobs.model import Training
    from gpuvitals.node.model import Node
    from gpuvitals.settings import Settings
    from gpuvitals.workloads.model import Owner

JOB_ID = "simulated-llm-pretrain"
RANKS = 6  # The node's other two GPUs show MIG and idleness.
STRAGGLER = 4  # Its loader cannot keep up.

_MS = 1_000_000
_HISTORY = 45  # Seconds that the job has been running when the demo starts.
_HUNG_FOR = 40  # The seconds by which the history of a job that hangs is longer.
_MAX_CATCH_UP = 60_000 * _MS  # After the machine has slept.
_COMPUTE, _LOADER, _SLOW_LOADER = 180 * _MS, 0.4 * _MS, 55 * _MS
_LAUNCH = 4200
_OWN_COST, _GC_PAUSE, _CPU_WAIT = 160_000, 900_000, 40_000  # Per step.
# The second loss: every few steps, a full collection holds up one rank, and so all of them.
_FULL_GC_PAUSE, _FULL_GC_EVERY = 150 * _MS, 5
_LIMITS = {"cpu_affinity": 24, "cpu_quota": 96_000, "cpu_throttled": 0, "allocator_retries": 0}
_SAMPLES, _TOKENS = 4, 4 * 2048  # Of one rank in one step.
_BEFORE_TRAINING = {"startup": 4200 * _MS, "compile": 6500 * _MS, "evaluation": 0, "checkpoint": 0}
_STEP_PARTS = {"forward": 0.3, "backward": 0.62, "optimizer": 0.08}
_BUS_BYTES_PER_NS = 330
_GRADIENT_BYTES = 400 * 2**20
# The collectives of a step, and their bytes.
_COLLECTIVES = (("broadcast", 2**22), *[("all_reduce", _GRADIENT_BYTES)] * 8, ("all_gather", 2**26))
_PARTS = ("steps", "dataloader", "collectives", "progress", "launch", "memory", "rendezvous")


class SimulatedJobMonitor:
    """One rank for each simulated GPU that is a training process's own."""

    def __init__(
        self, settings: Settings, owner_of: Callable[[int], Owner], hangs: bool = False
    ) -> None:
        self._hangs, self._history = hangs, _HISTORY + _HUNG_FOR * hangs
        self._folder = tempfile.mkdtemp(prefix="gpuvitals-demo-")
        private = dataclasses.replace(settings, page_dir=self._folder)
        self._moment = Moment.now()
        self._monitor = JobMonitor(private, owner_of, simulated=True, clock=lambda: self._moment)
        self._job: _Job | None = None
        # On a machine that has just booted, the job's past would lie before the clock's zero.
        self._clock_offset = max(self._history - self._moment.monotonic, 0.0)

    def sample(self, devices: Sequence[Device], node: Node | None = None) -> Training:
        now = Moment.now()
        now = now._replace(monotonic=now.monotonic + self._clock_offset)
        if self._job is None:
            self._job = _Job(self._folder, _training_gpus(devices), now.monotonic, self._history)
            if self._hangs:
                self._job.hangs_at = round((now.monotonic - _HUNG_FOR) * 1e9)
            for ago in range(self._history - 3, 0, -3):  # So there is a verdict from the start.
                self._sample_at(self._job, Moment(now.monotonic - ago, now.unix - ago), devices)
        return self._sample_at(self._job, now, devices)

    def is_calm(self) -> bool:
        return False  # Its ranks move only when they are sampled.

    def watch_of(self, job_id: str) -> JobWatch | None:
        return self._monitor.watch_of(job_id)

    def close(self) -> None:
        self._monitor.close()
        if self._job is not None:
            self._job.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _sample_at(self, job: _Job, moment: Moment, devices: Sequence[Device]) -> Training:
        self._moment = moment
        job.run_until(round(moment.monotonic * 1e9))
        job.read_memory(devices, moment.unix)
        return self._monitor.sample(devices)


def _training_gpus(devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if device.processes][:RANKS]


class _Job:
    def __init__(self, folder: str, gpus: list[Device], now: float, age: int) -> None:
        self.hangs_at: int | None = None
        self._is_hung = False
        self._began_at_unix = time.time_ns() - age * 10**9
        self._random = random.Random(0)
        self._now = self._sampled_at = round((now - age) * 1e9)
        self._gc_totals = [0] * len(gpus)
        self._straggler = min(STRAGGLER, len(gpus) - 1)
        self._uuids = [gpu.uuid for gpu in gpus]
        self._pages = [self._page(folder, rank, gpu) for rank, gpu in enumerate(gpus)]
        for page in self._pages:
            page.end_step(self._now)

    def run_until(self, now: int) -> None:
        until = now if self.hangs_at is None else min(now, self.hangs_at)
        self._now = max(self._now, until - _MAX_CATCH_UP)
        while self._pages and self._now + 2 * _COMPUTE < until:
            self._step()
            if self._now - self._sampled_at >= stacks.BATCH_NANOSECONDS:
                self._sampled_at = self._now
                for rank, page in enumerate(self._pages):
                    stacks.write_samples(page, rank == self._straggler, self._now)
        if until < now:
            self._hang(now)
        for page in self._pages:
            page.heartbeat(now)

    def _hang(self, now: int) -> None:
        """The late rank's next batch never comes, and the others wait for it in a collective."""
        for rank, page in enumerate(self._pages):
            is_stuck = rank == self._straggler
            page.set_stack(stacks.STUCK if is_stuck else stacks.WAITING, now)
            page.set_signal("training", page.series("step").words[Series.SUM] + now - self._now)
            if self._is_hung:
                continue
            page.set_phase(Phase.LOADER if is_stuck else Phase.COLLECTIVE, self._now)
            if not is_stuck:
                group, (op, payload) = page.groups[0], _COLLECTIVES[0]
                for field in (Group.ENQUEUED, Group.STARTED, Group.LAST_NUMBER):
                    group[field] += 1
                group[Group.LAST_OP], group[Group.LAST_BYTES] = OPS.index(op), payload
        self._is_hung = True

    def read_memory(self, devices: Sequence[Device], unix_now: float) -> None:
        by_uuid = {device.uuid: device for device in devices}
        for uuid, page in zip(self._uuids, self._pages, strict=True):
            gpu, row = by_uuid.get(uuid), page.devices[0]
            if gpu is None or not gpu.processes or "nvml_free_bytes" not in gpu.readings:
                continue
            row[Memory.RESERVED] = int((gpu.processes[0].memory_bytes or 0) * 0.97)
            row[Memory.ALLOCATED] = int(row[Memory.RESERVED] * self._random.uniform(0.78, 0.93))
            row[Memory.PEAK_ALLOCATED] = max(row[Memory.PEAK_ALLOCATED], row[Memory.ALLOCATED])
            free = row[Memory.CUDA_FREE] = int(gpu.readings["nvml_free_bytes"])
            row[Memory.CUDA_TOTAL] = free + int(gpu.readings.get("nvml_used_bytes", 0))
            row[Memory.CUDA_READ_AT_UNIX] = round(unix_now * 1e9)

    def close(self) -> None:
        for page in self._pages:
            page.close()

    def _page(self, folder: str, rank: int, gpu: Device) -> PageWriter:
        ranks = range(len(self._uuids))
        pid = next(process.pid for process in gpu.processes or ())
        identity = {"rank": rank, "local_rank": rank, "world_size": len(ranks), "pid": pid}
        page = PageWriter(
            folder, {**identity, "host": "simulated", "gpu_uuid": gpu.uuid}, self._now
        )
        page.words[Header.STARTED_AT_UNIX] = self._began_at_unix
        page.write_note(layout.RENDEZVOUS, {"job_id": JOB_ID, "attempt": 0})
        page.add_group("0", ranks, "nccl", "default_pg")
        page.add_device(gpu.uuid, rank)
        for part in _PARTS:
            page.set_part(part, "on")
        for slot, value in _LIMITS.items():
            page.set_signal(slot, value)
        for slot in ("paused_work", "longest_pause"):  # The simulated job never pauses.
            page.set_signal(slot, 0)
        for slot, value in _BEFORE_TRAINING.items():
            page.set_signal(slot, value)
        page.set_signal("first_step", sum(_BEFORE_TRAINING.values()))
        page.set_signal("data_parallel", len(ranks))
        return page

    def _step(self) -> None:
        size = len(self._pages)
        slow = self._straggler
        waits = [
            self._about(_SLOW_LOADER, 0.15) if rank == slow else self._about(_LOADER, 0.6)
            for rank in range(size)
        ]
        pauses = self._gc_pauses()
        arrivals = [
            w + p + self._about(_COMPUTE, 0.008) for w, p in zip(waits, pauses, strict=True)
        ]
        transfers = [
            self._about(25_000 + payload * layout.bus_factor(op, size) / _BUS_BYTES_PER_NS, 0.08)
            for op, payload in _COLLECTIVES
        ]
        began_at, self._now = self._now, self._now + max(arrivals) + sum(transfers)
        for rank, page in enumerate(self._pages):
            wait, arrival = waits[rank], arrivals[rank]
            page.loader_waited(wait, began_at + wait)
            durations = list(transfers)
            durations[1] += max(arrivals) - arrival  # The first all-reduce waits for the last rank.
            self._communicate(page, durations)
            for _ in range(2):
                page.series("cuda_launch", method="canary").record(self._about(_LAUNCH, 0.35))
            number, waited = page.end_step(self._now), sum(durations)
            groups = {0: (waited, sum(payload for _, payload in _COLLECTIVES))}
            page.add_timed_step(TimedStep(number, self._now - began_at, wait, waited, groups))
            host = (wait, pauses[rank], _CPU_WAIT, 0, 0, 0, StepFlag.TIMED | StepFlag.ON_GPU)
            page.add_totals(number, self._now - began_at, *host)
            page.set_phase(Phase.COMPUTE, self._now)
            page.words[Header.OWN_COST] += _OWN_COST
            self._count_work(page, number)
            self._gc_totals[rank] += pauses[rank]
            page.set_signal("gc", self._gc_totals[rank])
            page.set_signal("cpu_wait", number * _CPU_WAIT)

    def _gc_pauses(self) -> list[int]:
        pauses = [_GC_PAUSE] * len(self._pages)
        turn, since = divmod(self._pages[0].words[Header.STEPS], _FULL_GC_EVERY)
        if since == 0:
            pauses[turn % len(pauses)] += self._about(_FULL_GC_PAUSE, 0.05)
        return pauses

    @staticmethod
    def _count_work(page: PageWriter, steps: int) -> None:
        training = page.series("step").words[Series.SUM]
        page.set_signal("training", training)
        for part, share in _STEP_PARTS.items():
            page.set_signal(part, round(share * (training - page.words[Header.STEP_LOADER_WAIT])))
        page.set_signal("samples", steps * _SAMPLES)
        page.set_signal("tokens", steps * _TOKENS)

    @staticmethod
    def _communicate(page: PageWriter, durations: list[int]) -> None:
        for (op, payload), duration in zip(_COLLECTIVES, durations, strict=True):
            series = page.collective_series(0, op)
            series.count_call(payload)
            series.record_transfer(duration, payload)
        group = page.groups[0]
        number = group[Group.ENQUEUED] + len(_COLLECTIVES)
        for field in (Group.ENQUEUED, Group.STARTED, Group.COMPLETED, Group.LAST_NUMBER):
            group[field] = number
        op, group[Group.LAST_BYTES] = _COLLECTIVES[-1]
        group[Group.LAST_OP] = OPS.index(op)

    def _about(self, nanoseconds: float, spread: float) -> int:
        return round(nanoseconds * self._random.lognormvariate(0, spread))
