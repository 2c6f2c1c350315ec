"""Evaluation: the time for which a model that is being trained is out of training mode."""

from __future__ import annotations

from typing import Any

from ..patching import Function
from .base import Integration


class EvaluationIntegration(Integration):
    part = "evaluation"
    runs_in_compiled_code = True
    _inside = False

    def install(self, module: Any) -> None:
        self.recorder.wrap(module.nn.Module, "train", self._noting_mode, traceable=True)

    def _noting_mode(self, original: Function) -> Function:
        is_compiling = self.recorder.torch.compiler.is_dynamo_compiling
        guarded, activities = self.recorder.guarded, self.recorder.process.activities

        def train(model: Any, mode: bool = True) -> Any:
            # `train` calls itself for every submodule, and only the outermost call matters.
            if is_compiling() or self._inside:
                return original(model, mode)
            try:
                self._inside = True
                was_training = not mode and vars(model).get("training")
                result = original(model, mode)
            finally:
                self._inside = False
            if activities.evaluated is not None:
                guarded(self.part, activities.check_evaluated)
            if was_training:
                guarded(self.part, self._left_training, model)
            return result

        return train

    def _left_training(self, model: Any) -> None:
        process = self.recorder.process
        activities = process.activities
        if activities.is_starting or not (process.has_optimizer or process.backward_passes):
            return
        if activities.evaluated is not None or not process.on_training_thread():
            return
        if id(model) in activities.frozen_modules:
            return
        if any(parameter.requires_grad for parameter in model.parameters()):
            activities.begin_evaluating(model)
        else:  # A job may do this to a teacher in every step, and the search is slow.
            activities.frozen_modules.append(id(model))
