"""c10d's operators, in torch's dispatcher: the one place that every caller passes."""

from __future__ import annotations

from time import thread_time_ns
from typing import Any

from .. import torch_compat
from ..collectives.operators import Operator, known_operators
from ..patching import Function
from .base import Integration


class CollectivesIntegration(Integration):
    part = "collectives"
    runs_in_compiled_code = True

    def install(self, module: Any) -> None:
        process = self.recorder.process
        if not module.distributed.is_available():
            process.parts.off(self.part, "this torch has no distributed package")
            return
        process.parts.on(self.part)
        process.dispatcher.install({op.name: self._kernel(op) for op in known_operators()})

    def _kernel(self, operator: Operator) -> Function:
        recorder, guarded = self.recorder, self.recorder.guarded
        redispatch = torch_compat.operator(operator.name).redispatch
        below = torch_compat.keys_below_our_kernels()

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            session = recorder.session or recorder.active()
            began = thread_time_ns()
            if find_model := recorder.process.find_model:
                guarded("forward", find_model)
            call = session and guarded("collectives", session.collectives.begin, operator, args)
            if not (session and call):
                return redispatch(keyset & below, *args, **kwargs)
            spent = thread_time_ns() - began
            try:
                result = redispatch(keyset & below, *args, **kwargs)
            except BaseException:
                guarded("collectives", call.refused)
                raise
            guarded("collectives", session.collectives.issued, call, args, result, spent)
            return result

        return recorder.uncompiled(kernel)
