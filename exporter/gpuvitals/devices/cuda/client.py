"""The exporter's side of one CUDA worker."""

from typing import Any

from gpuvitals.devices import reasons
from gpuvitals.devices.child import ChildSupervisor, wait_for_any
from gpuvitals.devices.model import CudaMemory, SourceState
from gpuvitals.settings import Settings

_ENVIRONMENT = {
    # From R580 on, this keeps an idle context from raising the clocks, and so the power.
    "CUDA_DISABLE_PERF_BOOST": "1",
    # If cuInit finds an MPS daemon, that starts a server for our user, with a lasting context on
    # every GPU. Other users' jobs then wait for it.
    "CUDA_MPS_PIPE_DIRECTORY": "/dev/null/no-mps",
}

EXCLUSIVE = reasons.skip(
    "compute_mode",
    "the GPU is not in the default compute mode, so a context could lock its user out; "
    "not even --cuda.memory=hold opens one",
)


class CudaWorkerClient:
    """Sends one request at a time. A failure ends the worker, and with it any context."""

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.sample_timeout
        self._failure: SourceState | None = None
        self.supervisor = ChildSupervisor(
            "gpuvitals.devices.cuda.worker", settings.sample_interval, _ENVIRONMENT
        )
        self.busy = False

    def ask(self, *request: object) -> bool:
        """Sends a request. Returns False while the worker may not be restarted yet."""
        try:
            if child := self.supervisor.ensure():
                child.ask(*request)
                self.busy = True
        except OSError as error:
            self._failure, self.busy = reasons.worker_failed(str(error)), True
        return self.busy

    def result(self, deadline: float) -> Any:
        """Returns the answer, or a SourceState for a failure. Stays `busy` if neither came."""
        child = self.supervisor.child
        while child and not self._failure:
            for _, result, error in child.receive():
                if not error:
                    self.busy = False
                    return result
                self._failure = reasons.fault(*error)
            self._failure = self._failure or child.failure(self._timeout)
            if not self._failure and not wait_for_any([child], deadline):
                return None
        failure = self._failure
        self.stop()
        return failure

    def memory(self, deadline: float) -> CudaMemory | SourceState | None:
        """Returns the result of a "read" request, or None while it is under way."""
        result = self.result(deadline)
        if self.busy:
            return None
        if isinstance(result, SourceState):
            return result
        return EXCLUSIVE if result is None else CudaMemory(*result)

    def stop(self) -> None:
        self._failure, self.busy = None, False
        self.supervisor.stop()

    def close(self) -> None:
        self.stop()
        self.supervisor.close()
