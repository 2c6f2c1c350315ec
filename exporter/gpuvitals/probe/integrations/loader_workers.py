"""Starts to sample the stack of each DataLoader worker, inside that worker."""

from __future__ import annotations

import threading
from typing import Any

from .. import torch_compat
from ..patching import Function
from ..profiling.loader_worker import WorkerProfiler
from ..profiling.training_thread import PART
from .base import Integration


class LoaderWorkersIntegration(Integration):
    part = PART

    def install(self, module: Any) -> None:
        self.recorder.wrap(*torch_compat.worker_loop(), self._sampled)

    def _sampled(self, original: Function) -> Function:
        def worker_loop(*args: Any, **kwargs: Any) -> Any:
            self.recorder.guarded(PART, self._start)
            return original(*args, **kwargs)

        return worker_loop

    def _start(self) -> None:
        arguments = (PART, WorkerProfiler(self.recorder.torch).run)
        threading.Thread(
            target=self.recorder.guarded, args=arguments, name="gpuvitals-profile", daemon=True
        ).start()
