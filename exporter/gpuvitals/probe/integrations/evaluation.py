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
        guarded = self.recorder.uncompiled(lambda *words: self.recorder.guarded(*words))
        activities = self.recorder.process.activities

        def train(model: Any, mode: bool = True) -> Any:
            # `train` calls itself for every submodule, and only the outermost call matters.
            if is_compiling() or self._inside:
                return original(model, mode)
            layer = None if mode else guarded(self.part, self._layer_in_training, model)
            try:
                self._inside = True
                result = original(model, mode)
            finally:
                self._inside = False
            if layer is not None:
                guarded(self.part, activities.begin_evaluating, layer)
            elif activities.evaluated is not None:
                guarded(self.part, activities.check_evaluated)
            return result

        return train

    def _layer_in_training(self, model: Any) -> Any:
        """One that can stand for the model. Lightning leaves the mode of DDP's wrapper wrong."""
        process = self.recorder.process
        activities, frozen = process.activities, process.activities.frozen_modules
        if activities.is_starting or not (process.has_optimizer or process.backward_passes):
            return None
        if activities.evaluated or id(model) in frozen or not process.on_training_thread():
            return None
        is_trainable = False
        for layer in model.modules():
            if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
                is_trainable = True
                if vars(layer).get("training"):
                    return None if id(layer) in frozen else layer
        if not is_trainable:  # A job may do this to a teacher in every step, and searching is slow.
            frozen.append(id(model))
        return None
