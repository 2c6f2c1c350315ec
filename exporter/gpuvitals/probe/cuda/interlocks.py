"""Knows when the job captures or replays a CUDA graph, or starts a profiler."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from ..attachment import Attachment


def launch_method() -> str:
    method = os.environ.get("GPUVITALS_LAUNCH_METHOD") or "auto"
    return "canary" if method == "auto" else method


class Interlocks:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self.captures: set[int] = set()
        self.profiler_used = False
        self.before_profiler: Callable[[], object] = lambda: None

    def install(self, torch: Any) -> None:
        self._watch_captures(torch.cuda.CUDAGraph)
        self._watch_replays(torch.cuda.CUDAGraph)
        if launch_method() == "cupti":
            self._watch_profiler(torch.autograd.profiler)

    def _watch_captures(self, graph_class: Any) -> None:
        begin, end = graph_class.capture_begin, graph_class.capture_end

        attachment, guarded = self._attachment, self._attachment.parts.call

        def ended(graph: Any) -> None:
            self.captures.discard(id(graph))
            if attachment.session is not None and not self.captures:
                guarded("graphs", attachment.session.graphs.capture_ended, graph)

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.captures and (session := attachment.active()):
                guarded("graphs", session.graphs.capture_began)
            self.captures.add(id(graph))
            try:
                return begin(graph, *args, **kwargs)
            except BaseException:
                ended(graph)
                raise

        @functools.wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(graph, *args, **kwargs)
            finally:
                ended(graph)

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end

    def _watch_replays(self, graph_class: Any) -> None:
        original = graph_class.replay
        attachment, guarded = self._attachment, self._attachment.parts.call

        @functools.wraps(original)
        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            session = attachment.session
            if session is None:
                return original(graph, *args, **kwargs)
            wait = guarded("graphs", session.graphs.replay_began, graph)
            result = original(graph, *args, **kwargs)
            guarded("graphs", session.graphs.replay_ended, graph, wait)
            return result

        graph_class.replay = replay

    def _watch_profiler(self, profiler: Any) -> None:
        prepare = profiler._prepare_profiler

        def prepare_profiler(*args: Any, **kwargs: Any) -> Any:
            # A profiler that finds CUPTI's one place taken records no GPU work, ever after.
            self.profiler_used = True
            self.before_profiler()
            return prepare(*args, **kwargs)

        profiler._prepare_profiler = prepare_profiler
