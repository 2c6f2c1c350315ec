"""What a job may say about its own loop. It imports nothing, so that it costs the job nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def step(tokens: int | None = None, samples: int | None = None) -> None:
    """Marks the end of a step, and gives the tokens and samples that this rank had in it.

    After the first call, nothing else ends a step. Does nothing in a process that is not watched.
    """
    listener = _listener()
    if listener is not None:
        listener.step(tokens, samples)


def phase(name: str) -> _Phase:
    """A `with` block whose time counts as "dataloader", "evaluation" or "checkpoint".

    Does nothing in a process that is not watched.
    """
    return _Phase(name)


class _Phase:
    def __init__(self, name: str) -> None:
        self._name = name
        self._endings: list[Any] = []

    def __enter__(self) -> None:
        listener = _listener()
        self._endings.append(None if listener is None else listener.begin_phase(self._name))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        end = self._endings.pop()
        if end is not None:
            end(kind is None)


def _listener() -> Any:
    """On `sys`, because the probe that watches may be another copy of this package."""
    torch = sys.modules.get("torch")
    compiler = getattr(torch, "compiler", None)
    is_compiling = getattr(compiler, "is_dynamo_compiling", None)
    if is_compiling is None or is_compiling():  # A call here would break the graph.
        return None
    return getattr(sys, "_gpuvitals_marks", None)
