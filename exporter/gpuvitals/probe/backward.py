"""Tells code that runs inside a backward pass, and runs a function at that pass's end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from .attachment import Attachment


class Backward:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._current = attachment.torch._C._current_graph_task_id

    def number(self) -> int | None:
        """The pass in which this thread is, if any."""
        number: int = self._current()
        return None if number < 0 else number

    def at_end(self, part: str, function: Callable[..., object], *arguments: Any) -> None:
        """Runs after the callbacks that are queued so far, on the caller's streams."""
        guarded = self._attachment.parts.call

        def callback() -> None:
            guarded(part, function, *arguments)

        engine = self._attachment.torch.autograd.Variable._execution_engine
        engine.queue_callback(self._attachment.uncompiled(callback))
