"""The exporter's side of one NVML worker."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuvitals.devices import reasons
from gpuvitals.devices.channel import MAIN_SLOT
from gpuvitals.devices.child import Child, ChildSupervisor
from gpuvitals.devices.model import AVAILABLE, SourceState
from gpuvitals.devices.nvml.messages import (
    MAX_GPUS,
    Answer,
    GpuIdentity,
    GpuReport,
    ReadOptions,
    Repeats,
    Versions,
)
from gpuvitals.host.kernel_log import XidReport
from gpuvitals.settings import Settings

Outcome = GpuReport | SourceState


class WorkerSpec(NamedTuple):
    """The module that a worker runs, and its environment. Capture and replay have their own."""

    module: str = "gpuvitals.devices.nvml.worker"
    env: Mapping[str, str] | None = None


class NvmlWorkerClient:
    """Asks a worker for all GPUs, or `only` for one, and turns its silence into faults."""

    def __init__(self, settings: Settings, spec: WorkerSpec, only: int | None = None) -> None:
        self._timeout = settings.sample_timeout
        self._options = ReadOptions(
            gpm=settings.gpm, holds_contexts=settings.cuda_memory == "hold", timeout=self._timeout
        )
        self._only = only
        self._worked = False
        self._repeats = Repeats()  # A new child sends everything once, so this can outlive the old.
        self.child_answered = False
        self.max_wait = min(settings.sample_interval / 2, settings.sample_timeout)
        self.supervisor = ChildSupervisor(spec.module, settings.sample_interval, spec.env)
        self.state = reasons.PENDING
        self.versions = Versions()
        self.count: int | None = None
        self.identities: dict[int, GpuIdentity] = {}
        self.outcomes: dict[int, Outcome] = {}  # Each `ask` clears this and `crashed_in`.
        self.crashed_in: dict[int, str] = {}  # The calls in progress at a crash, by GPU.
        self.xids: list[XidReport] = []  # NvmlSupervisor.take_xids empties this.

    def ask(self, skipped: Collection[int] = ()) -> Child | None:
        """Starts a round. Returns the child if it is worth waiting for."""
        self.outcomes, self.crashed_in = {}, {}
        self.receive()
        if self.supervisor.child is None:
            self.child_answered = False
        try:
            child = self.supervisor.ensure()
        except OSError as error:
            self._fail(reasons.worker_failed(str(error)))
            return None
        if child is None or (child.awaited and self.child_answered):
            return None
        if not child.awaited:
            child.ask(self._only, {*skipped, *self.crashed_in}, self.max_wait, self._options)
        return child

    def receive(self) -> None:
        child = self.supervisor.child
        if child is None:
            return
        for kind, *body in child.receive():
            if kind == "identity":
                self.identify(*body)
            elif kind == "xids":
                self._on_xids(child, *body)
            elif kind == "versions":
                self.versions = body[0]
            elif isinstance(body[0], int):
                self._on_refusal(body[0])
                return
            else:
                self._on_answer(child, body[0])
        limit = self._timeout + self.max_wait
        if failure := child.failure(limit):
            self._on_failure(child, failure)
        elif child.waited > limit:  # It may still start, but is not up meanwhile.
            self.state = reasons.hung(child.calls().get(MAIN_SLOT))

    def identify(self, index: int, identity: GpuIdentity) -> None:
        known = self.identities.get(index, GpuIdentity())
        same_gpu = known.get("uuid") == identity["uuid"]
        self.identities[index] = {**known, **identity} if same_gpu else identity

    def _on_xids(
        self, child: Child, index: int, events: list[tuple[str, int]], since: float, until: float
    ) -> None:
        # Each event set is a source of its own, so that an XID which two of them get counts once.
        source, now = f"nvml {child.process.pid} {index}", time.time()
        self.xids += [XidReport(source, uuid, code, since, until, now) for uuid, code in events]

    def _on_refusal(self, code: int) -> None:
        lost_access = code == reasons.NVML_UNKNOWN and self._worked
        self._fail(reasons.ACCESS_LOST if lost_access else reasons.nvml_error(code))

    def _on_answer(self, child: Child, answer: Answer) -> None:
        self.state, self.count = AVAILABLE, answer["count"]
        self._worked = self.child_answered = True
        for index, outcome in answer["outcomes"].items():
            if isinstance(outcome, int):
                self.outcomes[index] = reasons.nvml_error(outcome)
            elif isinstance(outcome, str):
                self.outcomes[index] = reasons.worker_failed(outcome)
            else:
                self._repeats.put_back(index, outcome)
                self.outcomes[index] = outcome
        for index, seconds in answer["busy_for"].items():
            if seconds >= self._timeout:
                self.outcomes[index] = reasons.hung(child.calls().get(index + 1))

    def _on_failure(self, child: Child, failure: SourceState) -> None:
        if failure.reason == "crashed":
            calls = child.calls()
            self.crashed_in = {
                (slot - 1) % MAX_GPUS: call for slot, call in calls.items() if slot != MAIN_SLOT
            }
            # One GPU's crash, or a stray kill, says nothing about the driver: go on at once.
            if MAIN_SLOT not in calls and (self.crashed_in or self.child_answered):
                self.supervisor.stop()
                return
            self.crashed_in = {}
        self._fail(failure)

    def _fail(self, state: SourceState) -> None:
        self.state = state
        self.outcomes = {}
        self.supervisor.back_off()
