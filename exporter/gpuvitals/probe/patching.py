"""Wraps torch's functions, so that torch.compile does not trace the wrappers."""

from __future__ import annotations

import functools
from typing import Any, Callable

Function = Callable[..., Any]


class Patcher:
    def __init__(self) -> None:
        self.disable_compiler: Function | None = None  # Set once the job has imported it.
        self._originals: dict[tuple[object, str], Function] = {}

    def uncompiled(self, function: Function) -> Function:
        """A hook that the compiler traced would add graph breaks."""
        return self.disable_compiler(function) if self.disable_compiler else function

    def wrap(self, owner: object, name: str, wrapper: Callable[[Function], Function]) -> None:
        """Wraps a function, or replaces our earlier wrapper if it is still the outermost."""
        current = getattr(owner, name)
        ours = self._originals.get((owner, name))
        if ours is not None and getattr(current, "_gpuvitals", None) is not current:
            return
        original = self._originals.setdefault((owner, name), current)
        wrapped: Any = functools.wraps(original)(self.uncompiled(wrapper(original)))
        wrapped._gpuvitals = wrapped
        setattr(owner, name, wrapped)
