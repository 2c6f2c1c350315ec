"""Optimizer steps, through torch's global hooks."""

from __future__ import annotations

import sys
from typing import Any

from .. import torch_compat
from ..patching import Function
from .base import Integration


class OptimizerIntegration(Integration):
    part = "steps"
    runs_in_compiled_code = True
    _handles: tuple[Any, ...] = ()

    def install(self, module: Any) -> None:
        recorder, parts = self.recorder, self.recorder.process.parts
        failed = parts.failed

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if (session := recorder.session or recorder.active()) and "steps" not in failed:
                try:
                    session.steps.optimizer_started()
                except Exception as error:
                    parts.absorb("steps", error)

        def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if (session := recorder.session or recorder.active()) and "steps" not in failed:
                try:
                    session.steps.optimizer_finished(id(optimizer))
                except Exception as error:
                    parts.absorb("steps", error)

        def noting_creation(original: Function) -> Function:
            def create(*args: Any, **kwargs: Any) -> Any:
                recorder.process.has_optimizer = True
                return original(*args, **kwargs)

            return create

        parts.on(self.part)
        home: Any = sys.modules["torch.optim.optimizer"]
        for handle in self._handles:
            handle.remove()
        self._handles = (
            home.register_optimizer_step_pre_hook(self._hidden(before_step)),
            home.register_optimizer_step_post_hook(self._hidden(after_step)),
        )
        recorder.wrap(home.Optimizer, "__init__", noting_creation)

    def _hidden(self, hook: Function) -> Function:
        disable = self.recorder.process.patcher.disable_compiler
        return torch_compat.unless_fullgraph(disable(hook), disable) if disable else hook
