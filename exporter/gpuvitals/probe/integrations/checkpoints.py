"""The time for which the training thread saves checkpoints."""

from __future__ import annotations

import functools
import io
import sys
from typing import Any

from ..hooking import after_import
from ..patching import Function
from .base import Integration

# Each is a module, and a function or a method in it. The frameworks' own calls also hold the
# gathering of the state, and the wait of the ranks that do not write.
_SAVERS = (
    ("torch.serialization", "save"),
    ("torch.distributed.checkpoint.state_dict_saver", "save"),
    ("torch.distributed.checkpoint.state_dict_saver", "async_save"),
    ("safetensors.torch", "save_file"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    ("transformers.trainer", "Trainer._save_checkpoint"),
    ("transformers.trainer", "Trainer.save_model"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint"),
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
)


class CheckpointIntegration(Integration):
    part = "checkpoint"

    def install(self, module: Any) -> None:
        for home, path in _SAVERS:
            after_import(
                home, functools.partial(self.recorder.guarded, self.part, self._hook, path)
            )

    def _hook(self, path: str, module: Any, may_wait: bool = True) -> None:
        class_name, _, name = path.rpartition(".")
        owner = vars(module).get(class_name) if class_name else module
        original = getattr(owner, name, None)
        if original is None:
            if may_wait:  # The module may be only half run, if it was the one to import torch.
                again = functools.partial(self._hook, path, module, False)
                self.recorder.process.after_first_step.append((self.part, again))
            return
        self.recorder.wrap(owner, name, self._timed)
        # One wrapper under both names: pickle insists on finding the same function.
        package = sys.modules[module.__name__.rpartition(".")[0]]
        if vars(package).get(name) is original:
            setattr(package, name, getattr(owner, name))

    def _timed(self, original: Function) -> Function:
        recorder, activities = self.recorder, self.recorder.process.activities

        def save(*args: Any, **kwargs: Any) -> Any:
            # Pickling a tensor calls torch.save too, with a buffer in memory.
            target = args[1] if len(args) > 1 else kwargs.get("f")
            counts = recorder.process.on_training_thread() and type(target) is not io.BytesIO
            if not (counts and recorder.guarded(self.part, activities.enter, "checkpoint")):
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                recorder.guarded(self.part, activities.leave, "checkpoint")

        return save
