"""DeepSpeed, whose ZeRO steps torch's optimizer once for each group of parameters."""

from __future__ import annotations

from typing import Any

from ..patching import Function
from .base import Integration


class DeepSpeedIntegration(Integration):
    part = "deepspeed"
    module = "deepspeed.runtime.engine"
    runs_in_compiled_code = True

    def install(self, module: Any) -> None:
        self.recorder.wrap(module.DeepSpeedEngine, "__init__", self._creating)
        # Unlike `step`, this runs only when the weights change, and in a pipeline too.
        self.recorder.wrap(module.DeepSpeedEngine, "_take_model_step", self._stepping)

    def _creating(self, original: Function) -> Function:
        def create(engine: Any, *args: Any, **kwargs: Any) -> None:
            process = self.recorder.process
            # Some versions step the optimizer here, to make it allocate its state.
            self._with_optimizers_hidden(original, engine, *args, **kwargs)
            process.has_optimizer = True
            if type(size := vars(engine).get("dp_world_size")) is int:
                process.data_parallel_size = size

        return create

    def _stepping(self, original: Function) -> Function:
        recorder = self.recorder

        def take_model_step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            session = recorder.session or recorder.active()
            if session is not None:
                recorder.guarded("steps", session.steps.optimizer_started)
            result = self._with_optimizers_hidden(original, engine, *args, **kwargs)
            if session is not None:
                recorder.guarded("steps", session.steps.optimizer_finished, id(engine))
            return result

        return take_model_step

    def _with_optimizers_hidden(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        process = self.recorder.process
        before, process.optimizers_hidden = process.optimizers_hidden, True
        try:
            return function(*args, **kwargs)
        finally:
            process.optimizers_hidden = before
