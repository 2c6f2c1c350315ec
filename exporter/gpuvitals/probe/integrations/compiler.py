"""The time for which torch.compile holds the job up, recompilations included."""

from __future__ import annotations

from typing import Any

from .. import torch_compat
from ..patching import Function
from .base import Integration


class CompilerIntegration(Integration):
    part = "compile"
    module = torch_compat.COMPILER_MODULE
    runs_in_compiled_code = True
    _counting = False

    def install(self, module: Any) -> None:
        starting, ending = torch_compat.compiler_callbacks()
        self.recorder.wrap(*starting, self._calling(self._started))
        self.recorder.wrap(*ending, self._calling(self._ended))

    def _calling(self, note: Function) -> Function:
        def wrapper(original: Function) -> Function:
            def run_callbacks(*args: Any, **kwargs: Any) -> Any:
                self.recorder.guarded(self.part, note)
                return original(*args, **kwargs)

            return run_callbacks

        return wrapper

    def _started(self) -> None:
        process = self.recorder.process
        # A backward pass is compiled on autograd's thread, while the training thread waits.
        holds_job_up = process.on_training_thread() or torch_compat.backward_pass() is not None
        if holds_job_up and not self._counting:
            self._counting = process.activities.enter("compile")

    def _ended(self) -> None:
        if self._counting:
            self._counting = False
            self.recorder.process.activities.leave("compile")
