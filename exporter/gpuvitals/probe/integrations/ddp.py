"""DistributedDataParallel, whose buckets are timed for as long as its reducer lives."""

from __future__ import annotations

from typing import Any

from ..patching import Function
from .base import Integration


class DdpIntegration(Integration):
    part = "collectives"
    module = "torch.nn.parallel.distributed"

    def install(self, module: Any) -> None:
        self.recorder.wrap(module.DistributedDataParallel, "__init__", self._noting_reducer)

    def _noting_reducer(self, original: Function) -> Function:
        def create(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(model, *args, **kwargs)
            if reducer := vars(model).get("reducer"):
                self.recorder.guarded(self.part, self.recorder.buckets.add_reducer, reducer)
            if group := vars(model).get("process_group"):
                self.recorder.guarded("throughput", self._note_replicas, group)
            return result

        return create

    def _note_replicas(self, process_group: Any) -> None:
        self.recorder.process.data_parallel_size = process_group.size()
