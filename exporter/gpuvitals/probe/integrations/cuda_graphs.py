"""The capture and the replay of CUDA graphs."""

from __future__ import annotations

from typing import Any

from ..patching import Function
from .base import Integration


class CudaGraphsIntegration(Integration):
    part = "graphs"
    runs_in_compiled_code = True

    def install(self, module: Any) -> None:
        self.recorder.wrap(module.cuda.CUDAGraph, "capture_begin", self._beginning)
        self.recorder.wrap(module.cuda.CUDAGraph, "capture_end", self._ending)
        self.recorder.wrap(module.cuda.CUDAGraph, "replay", self._replaying)

    def _beginning(self, original: Function) -> Function:
        recorder, captures = self.recorder, self.recorder.process.captures

        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if not captures and (session := recorder.active()):
                recorder.guarded("graphs", session.collectives.groups.capture_began)
            captures.add(id(graph))
            try:
                return original(graph, *args, **kwargs)
            except BaseException:
                self._ended(graph)
                raise

        return capture_begin

    def _ending(self, original: Function) -> Function:
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(graph, *args, **kwargs)
            finally:
                self._ended(graph)

        return capture_end

    def _ended(self, graph: Any) -> None:
        recorder = self.recorder
        recorder.process.captures.discard(id(graph))
        if recorder.session is not None and not recorder.process.captures:
            recorder.guarded("graphs", recorder.session.graphs.capture_ended, graph)

    def _replaying(self, original: Function) -> Function:
        recorder = self.recorder

        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            session = recorder.session
            if session is None:
                return original(graph, *args, **kwargs)
            wait = recorder.guarded("graphs", session.graphs.replay_began, graph)
            result = original(graph, *args, **kwargs)
            recorder.guarded("graphs", session.graphs.replay_ended, graph, wait)
            return result

        return replay
