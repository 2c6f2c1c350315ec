"""The training thread's waits for a DataLoader."""

from __future__ import annotations

import functools
from time import monotonic_ns
from typing import Any

from .. import torch_compat
from ..patching import Function
from .base import Integration


class DataLoaderIntegration(Integration):
    part = "dataloader"
    runs_in_compiled_code = True

    def install(self, module: Any) -> None:
        self.recorder.process.parts.on(self.part)
        self.recorder.wrap(*torch_compat.loader_next(), functools.partial(self._timed, 1))
        loader = module.utils.data.dataloader.DataLoader
        self.recorder.wrap(loader, "__iter__", functools.partial(self._timed, 0))

    def _timed(self, batches: int, original: Function) -> Function:
        recorder, parts = self.recorder, self.recorder.process.parts
        failed = parts.failed

        def wait_for_loader(loader: Any) -> Any:
            session = recorder.session or recorder.active()
            steps = None
            try:
                if session and "dataloader" not in failed and session.steps.loader_entered():
                    steps = session.steps
            except Exception as error:
                parts.absorb("dataloader", error)
            if steps is None:
                return original(loader)
            delivered = 0
            began = monotonic_ns()
            try:
                result = original(loader)
                delivered = batches
                try:
                    if batches and "throughput" not in failed:
                        steps.throughput.add_batch(loader, result)
                except Exception as error:
                    parts.absorb("throughput", error)
                return result
            finally:
                try:
                    steps.loader_left(began, delivered)
                except Exception as error:
                    parts.absorb("dataloader", error)

        return wait_for_loader
