"""Forward passes as steps, for a distributed model that runs with no optimizer and no loader.

A hook on every module would slow the job down, and one on its model would be pickled with it. So
the model is found on the stack of a collective, and the calls of its class are wrapped.
"""

from __future__ import annotations

import sys
import weakref
from types import SimpleNamespace
from typing import Any

from .. import torch_compat
from ..patching import Function
from .base import Integration

_EARLY_SEARCHES = 256
_THEN_EVERY = 64  # Collectives.


class _LeftOutOfPickles(SimpleNamespace):
    """cloudpickle and dill send a script's own class by value, with our wrapper's closure."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"model": None}


class ForwardIntegration(Integration):
    part = "forward"
    runs_in_compiled_code = True
    _collectives = 0
    _model: weakref.ref[Any] | None = None

    def install(self, module: Any) -> None:
        if self._model is None:
            self.recorder.process.find_model = self._find_model
        elif (model := self._model()) is not None:
            self.recorder.wrap(type(model), "__call__", self._noting, traceable=True)

    def _find_model(self) -> None:
        """Ranks count their collectives alike, so they all find the model in the same pass."""
        process = self.recorder.process
        self._collectives += 1
        if process.has_optimizer or process.backward_passes or not process.activities.is_starting:
            process.find_model = None
        elif self._collectives <= _EARLY_SEARCHES or self._collectives % _THEN_EVERY == 0:
            model = _outermost_module() if process.on_training_thread() else None
            if model is not None:
                process.find_model, self._model = None, weakref.ref(model)
                self.install(self.recorder.torch)

    def _noting(self, original: Function) -> Function:
        recorder = self.recorder
        is_compiling = recorder.torch.compiler.is_dynamo_compiling

        @recorder.uncompiled
        def started() -> None:
            if recorder.session is not None:
                recorder.guarded(self.part, recorder.session.steps.forward_started)

        hook = _LeftOutOfPickles(model=self._model, started=started)

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and hook.model is not None and module is hook.model():
                hook.started()
            return original(module, *args, **kwargs)

        return call


def _outermost_module() -> Any:
    code, outermost = torch_compat.module_call_code(), None
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is code:
            outermost = frame
        frame = frame.f_back
    return outermost and outermost.f_locals.get("self")
