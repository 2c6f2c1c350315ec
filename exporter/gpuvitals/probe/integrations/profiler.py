"""torch.profiler, for which the probe gives up CUPTI."""

from __future__ import annotations

from typing import Any

from .. import torch_compat
from ..cuda.watch import launch_method
from ..patching import Function
from .base import Integration


class ProfilerIntegration(Integration):
    part = "cuda"

    def install(self, module: Any) -> None:
        if launch_method() == "cupti":
            self.recorder.wrap(*torch_compat.prepare_profiler(), self._giving_way)

    def _giving_way(self, original: Function) -> Function:
        def prepare_profiler(*args: Any, **kwargs: Any) -> Any:
            # CUPTI allows one subscriber. A profiler that is refused never records GPU work again.
            self.recorder.process.profiler_used = True
            if session := self.recorder.session:
                self.recorder.guarded("cupti", session.cuda.before_profiler)
            return original(*args, **kwargs)

        return prepare_profiler
