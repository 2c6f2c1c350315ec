"""Decides which worker reads which GPU.

One shared worker process reads all GPUs. A GPU that fails there is isolated: it also gets a worker
of its own, which is restarted with a growing backoff while the GPU fails, because a stuck call may
never return and only a fresh NVML may see the GPU again. Each round asks all workers, waits a
bounded time, and prefers an isolated GPU's own report. Isolation ends when the shared worker reads
the GPU again. A GPU that crashed the shared worker is excluded from it, and so cannot rejoin that
way. All workers are restarted once every isolated GPU has had 10 good passes in a row, or at once
if two workers count the GPUs differently, since an index then means two GPUs.

For example, on a node with 8 GPUs, a call on GPU 3 crashes the shared worker. Its call slot names
the GPU, so GPU 3 is reported as crashed, excluded and isolated. A new shared worker reads the other
seven. With a 1 s interval, GPU 3's worker is retried after 0.5 s, 1 s, 2 s and so on up to 16 s.
After a reset it answers, and 10 passes later one new shared worker reads all eight again.
"""

import time
from dataclasses import dataclass

from gpuvitals.devices import reasons
from gpuvitals.devices.child import ChildSupervisor, wait_for_any
from gpuvitals.devices.model import Driver, SourceState
from gpuvitals.devices.nvml.client import NvmlWorkerClient, Outcome, WorkerSpec
from gpuvitals.devices.nvml.messages import GpuIdentity, Versions
from gpuvitals.host.kernel_log import XidReport
from gpuvitals.settings import Settings

_GOOD_PASSES_TO_REJOIN = 10
_REPLY_ALLOWANCE = 0.05
_DENIED = reasons.nvml_error(reasons.NVML_NO_PERMISSION)


@dataclass
class _Isolated:
    client: NvmlWorkerClient
    good_passes: int = 0


class NvmlSupervisor:
    def __init__(self, settings: Settings, spec: WorkerSpec) -> None:
        self._settings, self._spec = settings, spec
        self._shared = NvmlWorkerClient(settings, spec)
        self.identities: dict[int, GpuIdentity] = self._shared.identities
        self._isolated: dict[int, _Isolated] = {}
        # A GPU's client outlives its isolation, so that its unkillable workers stay counted.
        self._own_clients: dict[int, NvmlWorkerClient] = {}
        self._excluded: set[int] = set()  # GPUs that crashed the shared worker.
        self._most_gpus = 0

    @property
    def count(self) -> int:
        return self._shared.count or 0

    @property
    def driver(self) -> Driver:
        state = self._shared.state
        versions = self._shared.versions if state.available else Versions()
        starts = sum(supervisor.starts for supervisor in self._child_supervisors())
        return Driver(state, restarts=max(starts - 1, 0), **versions)

    def poll(self) -> dict[int, Outcome]:
        """Runs one round and returns outcomes by index. A GPU that is slow has none yet."""
        self._exchange()
        outcomes = dict(self._shared.outcomes)
        self._process_shared(outcomes)
        for index, isolated in list(self._isolated.items()):
            self._process_isolated(index, isolated, outcomes)
        if self._should_restart_all():
            self.release()
        for supervisor in self._child_supervisors():
            supervisor.reap()
        return outcomes

    def take_xids(self) -> list[XidReport]:
        """Returns the XIDs that the workers have delivered since the last call."""
        xids: list[XidReport] = []
        for client in (self._shared, *self._own_clients.values()):
            xids += client.xids
            client.xids.clear()
        return xids

    def release(self) -> None:
        """Ends every worker, and so every driver handle. The next round starts anew."""
        for supervisor in self._child_supervisors():
            supervisor.stop()
        self._isolated.clear()
        self._excluded.clear()

    def close(self) -> None:
        self.release()
        for supervisor in self._child_supervisors():
            supervisor.close()

    def _child_supervisors(self) -> list[ChildSupervisor]:
        return [client.supervisor for client in (self._shared, *self._own_clients.values())]

    def _exchange(self) -> None:
        asked = {self._shared: self._shared.ask(self._excluded)}
        asked |= {each.client: each.client.ask() for each in self._isolated.values()}
        deadline = time.monotonic() + self._shared.max_wait + _REPLY_ALLOWANCE
        while waiting := {
            client: child
            for client, child in asked.items()
            if child and child is client.supervisor.child and child.awaited
        }:
            if not wait_for_any(waiting.values(), deadline):
                break
            for client in waiting:
                client.receive()

    def _process_shared(self, outcomes: dict[int, Outcome]) -> None:
        shared = self._shared
        for index, call in shared.crashed_in.items():
            self._excluded.add(index)
            self._isolate(index)
            if len(shared.crashed_in) == 1:  # With several suspects, their own workers will tell.
                outcomes[index] = reasons.crashed(call)

        faulty = {i for i, each in shared.outcomes.items() if isinstance(each, SourceState)}
        for index in (shared.outcomes.keys() - faulty - self._excluded) & self._isolated.keys():
            self._isolated.pop(index).client.supervisor.stop()
        # Until a new worker answers, `count` is still that of the old one, and may be wrong.
        if not (shared.state.available and shared.supervisor.child and shared.child_answered):
            return
        if len(faulty) == self.count and not self._excluded:
            shared.supervisor.back_off()  # It serves no GPU, so a fresh start costs nothing.
            return
        shared.supervisor.succeeded()
        for index in faulty:
            if shared.outcomes[index] != _DENIED:
                self._isolate(index)
        self._most_gpus = max(self._most_gpus, self.count)
        if self.count < self._most_gpus:
            self._isolate(self.count)  # Only a fresh NVML may notice that the GPU is back.

    def _isolate(self, index: int) -> None:
        if index not in self._own_clients:
            self._own_clients[index] = NvmlWorkerClient(self._settings, self._spec, only=index)
        if index not in self._isolated:
            client = self._own_clients[index]
            client.state, client.count, client.outcomes = reasons.PENDING, None, {}
            client.identities.clear()
            self._isolated[index] = _Isolated(client)

    def _process_isolated(
        self, index: int, isolated: _Isolated, outcomes: dict[int, Outcome]
    ) -> None:
        client = isolated.client
        if self._numbers_differently(client):
            return  # This index means another GPU to this worker.
        if client.count == self._shared.count and (identity := client.identities.pop(index, None)):
            self._shared.identify(index, identity)
        outcome = client.outcomes.get(index)
        if index in client.crashed_in:
            outcome = reasons.crashed(client.crashed_in[index])
        elif client.state.available and index >= (client.count or 0) and client.supervisor.child:
            outcome = None if client.supervisor.child.awaited else reasons.MISSING
        if isinstance(outcome, SourceState):
            isolated.good_passes = 0
            client.supervisor.back_off()
            outcomes.setdefault(index, outcome)
        elif outcome is not None:
            isolated.good_passes += 1
            client.supervisor.succeeded()
            outcomes[index] = outcome
        elif isolated.good_passes and client.state.available:
            outcomes.pop(index, None)  # Wait for its own worker, which is still reading.

    def _numbers_differently(self, client: NvmlWorkerClient) -> bool:
        """Compares GPU counts: one worker can still list a lost GPU that another leaves out."""
        return bool(client.outcomes) and self._shared.count not in (None, client.count)

    def _should_restart_all(self) -> bool:
        isolated = self._isolated.values()
        if any(self._numbers_differently(each.client) for each in isolated):
            return True
        return bool(isolated) and all(
            each.good_passes >= _GOOD_PASSES_TO_REJOIN for each in isolated
        )
