"""Wraps torch's functions, so that torch.compile does not trace the wrappers."""

from __future__ import annotations

import functools
from typing import Any, Callable

from . import torch_compat

Function = Callable[..., Any]


class Patcher:
    def __init__(self) -> None:
        self.disable_compiler: Function | None = None  # Set once the job has imported it.
        self._originals: dict[tuple[object, str], Function] = {}

    def uncompiled(self, function: Function) -> Function:
        """A hook that the compiler traced would add graph breaks."""
        return self.disable_compiler(function) if self.disable_compiler else function

    def _traceable(self, function: Function) -> Function:
        if self.disable_compiler:
            torch_compat.skip_frame(function)
        return function

    def wrap(
        self,
        owner: object,
        name: str,
        wrapper: Callable[[Function], Function],
        traceable: bool = False,
    ) -> None:
        """Wraps a function, or replaces our earlier wrapper if it is still the outermost.

        A function that may be inside a graph needs a `traceable` wrapper: one that only passes
        the call on while the compiler traces it, and otherwise calls `uncompiled` hooks.
        """
        current = getattr(owner, name)
        ours = self._originals.get((owner, name))
        if ours is not None and getattr(current, "_gpuvitals", None) is not current:
            return
        original = self._originals.setdefault((owner, name), current)
        hide = self._traceable if traceable else self.uncompiled
        wrapped: Any = functools.wraps(original)(hide(wrapper(original)))
        wrapped._gpuvitals = wrapped
        setattr(owner, name, wrapped)
