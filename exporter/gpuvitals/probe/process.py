"""What the probe knows of its process before it has a page, and keeps across a fork."""

from __future__ import annotations

import functools
import threading
from collections import deque
from typing import Any, Callable

from . import torch_compat
from .activities import ACTIVITIES, Activities
from .dispatcher import Dispatcher
from .end_signals import EndSignals
from .formats.layout import UNKNOWN
from .forward_sensor import ForwardSensor
from .hooking import import_began_at
from .parts import Parts
from .patching import Patcher


class Process:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.parts = Parts()
        self.patcher = Patcher()
        self.dispatcher = Dispatcher()
        self.end_signals = EndSignals()
        self.training_thread = threading.main_thread().ident  # Then whichever steps the optimizer.
        self.has_optimizer = False
        self.optimizers_hidden = False  # While a framework steps them as one.
        self.backward_passes = 0  # Once there is an optimizer, most are left uncounted.
        self.gc_time = deque([0], 1)  # Its one item is the total of the collector's pauses.
        self.data_parallel_size = UNKNOWN  # How many different batches the job takes at a time.
        self.find_model: Callable[[], None] | None = None  # While forward passes may be the steps.
        self.after_first_step: list[tuple[str, Callable[[], None]]] = []  # Each with its part.
        self.captures: set[int] = set()  # The CUDA graphs that are being captured.
        self.forward_sensor = ForwardSensor()
        self.ddp_forward_passes = 0  # Only those that expect a backward pass with collectives.
        self.profiler_used = False
        self.at_exit: Callable[[], object] = lambda: None
        self.signals: dict[str, Callable[[], int]] = {}  # By the name of the page's slot.
        self.activities = Activities(import_began_at("torch"))
        for activity in ACTIVITIES:
            self.signals[activity] = functools.partial(self.activities.total, activity)
        self.signals["data_parallel"] = lambda: self.data_parallel_size

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self.training_thread

    def at_end_of_backward(self, part: str, function: Callable[..., object], *args: Any) -> None:
        def callback() -> None:
            self.parts.call(part, function, *args)

        torch_compat.at_end_of_backward(self.patcher.uncompiled(callback))
