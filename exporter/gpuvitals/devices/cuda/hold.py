"""`--cuda.memory=hold`: keeps a context on each GPU, each in a worker of its own."""

import time
from collections.abc import Sequence

from gpuvitals.devices import reasons
from gpuvitals.devices.cuda.client import CudaWorkerClient
from gpuvitals.devices.model import CudaMemory, Device, SourceState
from gpuvitals.settings import Settings


class _HeldContext:
    def __init__(self, settings: Settings) -> None:
        self.client = CudaWorkerClient(settings)
        self._lifetime = settings.sample_timeout + settings.sample_interval
        self._result: CudaMemory | SourceState = reasons.PENDING
        self._result_at = 0.0

    def collect(self, deadline: float) -> None:
        if self.client.busy and (result := self.client.memory(deadline)):
            self._result, self._result_at = result, time.monotonic()
            if isinstance(result, SourceState) and result.fault:
                self.client.supervisor.back_off()
            else:
                self.client.supervisor.succeeded()

    def latest(self) -> CudaMemory | SourceState:
        expired = time.monotonic() - self._result_at > self._lifetime
        return reasons.EXPIRED if expired and isinstance(self._result, CudaMemory) else self._result

    def release(self) -> None:
        self.client.stop()
        self.client.supervisor.reap()
        self._result = reasons.PENDING


class HoldingReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._contexts: dict[str, _HeldContext] = {}

    def read(
        self, devices: Sequence[Device], deadline: float
    ) -> dict[str, CudaMemory | SourceState]:
        wanted = {device.uuid for device in devices}
        for uuid in wanted - self._contexts.keys():
            self._contexts[uuid] = _HeldContext(self._settings)
        asked = []
        for uuid, context in self._contexts.items():
            if uuid not in wanted:
                context.release()
                continue
            context.collect(deadline=0)
            if not context.client.busy and context.client.ask("read", uuid, True):
                asked.append(context)
        for context in asked:
            context.collect(deadline)
        return {uuid: self._contexts[uuid].latest() for uuid in wanted}

    def close(self) -> None:
        for context in self._contexts.values():
            context.release()
        for context in self._contexts.values():
            context.client.close()
