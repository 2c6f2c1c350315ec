"""Runs a function once a module is imported. Every Python of a job loads this, so it is light."""

from __future__ import annotations

import os
import sys
from time import monotonic_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_imports_began_at: dict[str, int] = {}


def warn(message: str) -> None:
    """Bypasses `warnings` and `sys.stderr`, which the job may have made fatal, or locked."""
    try:
        os.write(2, f"gpuvitals: {message}\n".encode(errors="replace"))
    except OSError:
        return


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        _call(callback, sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def import_began_at(name: str) -> int:
    """For a module that `after_import` waited for. Of any other, nothing earlier is known."""
    return _imports_began_at.get(name, monotonic_ns())


def _call(callback: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:
        warn(f"the probe could not attach, and the job runs without it: {error!r}")


class _Finder:
    """Stays until the module has run: a bare `find_spec` does not use it up."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = self._done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching or self._done:
            return None
        self._searching = True  # Another tool's finder may ask all the others too.
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        # Removing ourselves from sys.meta_path could make another thread's import skip a finder.
        if not self._done:
            self._done = True
            _call(self._callback, module)


class _Loader:
    def __init__(self, loader: Any, imported: Callable[[ModuleType], None]) -> None:
        self._loader, self._imported = loader, imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _imports_began_at[module.__spec__.name] = monotonic_ns()
        self._loader.exec_module(module)
        self._imported(module)
