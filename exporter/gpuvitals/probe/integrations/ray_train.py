"""Ray Train, which runs the loop on a thread, catches its exception and then kills the process.

So a rank ends when its training function does.
"""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

from ..patching import Function
from .base import Integration


class RayTrainIntegration(Integration):
    part = "ray"
    module = "ray.train.v2._internal.execution.worker_group.thread_runner"

    def install(self, module: Any) -> None:
        self.recorder.wrap(module.ThreadRunner, "run", self._running)

    def _running(self, original: Function) -> Function:
        def run(runner: Any, target: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            return original(runner, self._as_a_rank(target), *args, **kwargs)

        return run

    def _as_a_rank(self, target: Callable[[], Any]) -> Callable[[], Any]:
        recorder = self.recorder

        @functools.wraps(target)
        def train() -> Any:
            recorder.process.training_thread = threading.get_ident()
            try:
                result = target()
            except BaseException as error:
                recorder.guarded(self.part, self._end, 1, error)
                raise
            recorder.guarded(self.part, self._end, 0, None)
            return result

        return train

    def _end(self, code: int, error: BaseException | None) -> None:
        if session := self.recorder.session:
            session.end(code, error)
