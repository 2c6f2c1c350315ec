"""The Flight Recorder's switch, and the end of a process group."""

from __future__ import annotations

from time import monotonic_ns
from typing import Any

from ..collectives import flight_recorder
from ..patching import Function
from .base import Integration


class ProcessGroupsIntegration(Integration):
    part = "progress"

    def install(self, module: Any) -> None:
        distributed = module.distributed
        if not distributed.is_available():
            return
        if module.version.cuda:
            flight_recorder.switch_on()
        # One wrapper under both names: pickle insists on finding the same function.
        home, name = distributed.distributed_c10d, "destroy_process_group"
        is_the_same = getattr(distributed, name) is getattr(home, name)
        self.recorder.wrap(home, name, self._reading_first)
        if is_the_same:
            setattr(distributed, name, getattr(home, name))

    def _reading_first(self, original: Function) -> Function:
        def destroy(*args: Any, **kwargs: Any) -> Any:
            if session := self.recorder.session:
                session.read_groups(monotonic_ns())  # Their counters go with them.
                self.recorder.guarded("collectives", session.collectives.timer.read_and_release)
            return original(*args, **kwargs)

        return destroy
