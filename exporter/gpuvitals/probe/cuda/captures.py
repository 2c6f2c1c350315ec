"""Keeps the probe's CUDA calls from spoiling a graph capture."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

from .driver import Driver


class CaptureGuard:
    def __init__(self, torch: Any, captures: set[int]) -> None:
        self._cuda, self._captures = torch.cuda, captures

    @functools.cached_property
    def driver(self) -> Driver:
        return Driver()

    def capturing(self) -> bool:
        """Through torch on any stream, or by other means on the current one."""
        return bool(self._captures or self._cuda.is_current_stream_capturing())

    def ignoring_captures(self) -> AbstractContextManager[None]:
        return self.driver.ignoring_captures()
