"""Programs that tests need. A missing one skips the test, except in CI, where it fails."""

import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RANK_PROCESS = Path(__file__).with_name("rank_process.py")  # A rank that needs no torch.


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}, and CI skips nothing")
    pytest.skip(reason)


def require_tool(name):
    """The path of a program on PATH or under .tools/."""
    # A virtual environment is not a tool: its `python3.x` and `pip` must not stand in for others.
    installed = [p for p in ROOT.glob(".tools/*/bin") if not (p.parent / "pyvenv.cfg").exists()]
    folders = [os.environ.get("PATH", ""), *map(str, sorted(installed))]
    path = shutil.which(name, path=os.pathsep.join([*folders, "/usr/sbin", "/sbin"]))
    return path or unavailable(f"{name} is not installed (see scripts/install-tools)")


def require_root():
    if os.geteuid() != 0:
        unavailable("this test needs root")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
