"""Backward passes, which `Tensor.backward` and every framework start through one function."""

from __future__ import annotations

from typing import Any

from ..patching import Function
from .base import Integration


class BackwardIntegration(Integration):
    part = "backward"
    runs_in_compiled_code = True

    def install(self, module: Any) -> None:
        self.recorder.wrap(module.autograd, "backward", self._noting)

    def _noting(self, original: Function) -> Function:
        recorder, parts = self.recorder, self.recorder.process.parts
        failed = parts.failed

        def backward(*args: Any, **kwargs: Any) -> Any:
            session = recorder.session or recorder.active()
            if session is None or "backward" in failed:
                return original(*args, **kwargs)
            counts = False
            try:
                counts = session.steps.backward_started()
            except Exception as error:
                parts.absorb(self.part, error)
            result = original(*args, **kwargs)
            if counts:
                parts.call(self.part, session.steps.backward_finished)
            return result

        return backward
