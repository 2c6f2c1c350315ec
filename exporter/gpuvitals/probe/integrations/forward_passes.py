"""Forward passes: those of DDP, which a step's shape counts, and any at all in a pause."""

from __future__ import annotations

from typing import Any

from .. import torch_compat
from ..hooking import after_import
from ..patching import Function
from .base import Integration


class ForwardPassesIntegration(Integration):
    part = "work"
    runs_in_compiled_code = True
    _has_sensor = False

    def install(self, module: Any) -> None:
        if module.distributed.is_available():
            self.recorder.wrap(*torch_compat.expect_backward(), self._counting)
        if not self._has_sensor:
            self._has_sensor = True
            self.recorder.process.forward_sensor.enable()
            after_import(torch_compat.COMPILER_MODULE, self._watch_compiler)

    def _counting(self, original: Function) -> Function:
        process = self.recorder.process

        def prepare_for_backward(*args: Any, **kwargs: Any) -> Any:
            process.ddp_forward_passes += 1
            return original(*args, **kwargs)

        return prepare_for_backward

    def _watch_compiler(self, dynamo: Any) -> None:
        """Every optimizer imports the compiler, so only its use counts."""
        sensor = self.recorder.process.forward_sensor
        sensor.disable()  # It stays off if this torch has no such place to hook.

        def disabling_sensor(original: Function) -> Function:
            def create(*args: Any, **kwargs: Any) -> Any:
                sensor.disable()
                return original(*args, **kwargs)

            return create

        def hook() -> None:
            self.recorder.wrap(*torch_compat.begin_compiler_use(dynamo), disabling_sensor)
            if not torch_compat.compiler_was_used(dynamo):
                sensor.enable()

        self.recorder.guarded(self.part, hook)
