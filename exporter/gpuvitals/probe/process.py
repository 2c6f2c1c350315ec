"""What the probe knows of its process before it has a page, and keeps across a fork."""

from __future__ import annotations

import threading
from typing import Any, Callable

from . import torch_compat
from .dispatcher import Dispatcher
from .parts import Parts
from .patching import Patcher


class Process:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.parts = Parts()
        self.patcher = Patcher()
        self.dispatcher = Dispatcher()
        self.training_thread = threading.main_thread().ident  # Then whichever steps the optimizer.
        self.has_optimizer = False
        self.captures: set[int] = set()  # The CUDA graphs that are being captured.
        self.profiler_used = False
        self.at_exit: Callable[[], object] = lambda: None
        self.signals: dict[str, Callable[[], int]] = {}  # By the name of the page's slot.

    def at_end_of_backward(self, part: str, function: Callable[..., object], *args: Any) -> None:
        def callback() -> None:
            self.parts.call(part, function, *args)

        torch_compat.at_end_of_backward(self.patcher.uncompiled(callback))
