"""Compiles the launch timer on first use, so that the wheel can stay pure Python."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile

from ..parts import UnavailableError

SOURCE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "launch_timer.c")
_TIMEOUT_SECONDS = 120


def load_launch_timer() -> ctypes.CDLL:
    cached = _cache_path()
    with contextlib.suppress(OSError):
        if os.stat(cached).st_uid == os.geteuid():
            return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory(prefix="gpuvitals-") as folder:
        built = os.path.join(folder, "launch_timer.so")
        _compile(built)
        try:
            _store(built, cached)
            return ctypes.CDLL(cached)
        except OSError:  # A container's home is often read-only.
            return ctypes.CDLL(built)


def _cache_path() -> str:
    with open(SOURCE, "rb") as source:
        digest = hashlib.sha256(source.read()).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "gpuvitals", f"launch_timer-{os.uname().machine}-{digest}.so")


def _compile(output: str) -> None:
    chosen = shlex.split(os.environ.get("CC", ""))
    candidates = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise UnavailableError("the cupti method needs a C compiler: install one, or set CC")
    command = [*compiler, "-std=c11", "-O2", "-shared", "-fPIC", "-o", output, SOURCE]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
    )
    if result.returncode:
        raise UnavailableError(f"{compiler[0]} failed: {result.stderr.decode(errors='replace')}")


def _store(built: str, cached: str) -> None:
    """By renaming, since all the ranks of a job do this at once."""
    if not os.path.isabs(cached):
        raise FileNotFoundError("there is no home folder")
    os.makedirs(os.path.dirname(cached), mode=0o700, exist_ok=True)
    temporary = f"{cached}.{os.urandom(8).hex()}"
    shutil.copy(built, temporary)
    os.replace(temporary, cached)
