"""Tells whether the job calls any module, while it makes no other progress.

A lasting hook would slow every module down. This one is set only in a pause, and removes itself at
its first call. A process that uses the compiler never gets it, because the compiler would trace it.
"""

from __future__ import annotations

from typing import Any

from . import torch_compat

_KEY = -1  # torch counts its own hooks from 0.


class ForwardSensor:
    def __init__(self) -> None:
        self._hooks: dict[int, Any] | None = None
        self._called = False

    def enable(self) -> None:
        self._hooks = torch_compat.global_forward_pre_hooks()

    def disable(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.pop(_KEY, None)

    def poll(self) -> bool:
        """Says whether a module was called since the last poll, and listens for the next."""
        called, self._called = self._called, False
        hooks = self._hooks
        # torch walks through this table without a lock, which is harmless while it is empty.
        if hooks is not None and not hooks:
            hooks[_KEY] = self._note_call
            if self._hooks is None:  # The job has just turned to the compiler.
                hooks.pop(_KEY, None)
        return called

    def _note_call(self, module: Any, args: Any) -> None:
        self._called = True
        if self._hooks is not None:
            self._hooks.pop(_KEY, None)
