"""Tells the `gpuvitals run` that started this process what no page would show."""

from __future__ import annotations

import contextlib
import os
import socket

from .descriptors import above_standard_streams

ATTACHED = b"attached"  # A process has imported torch, and has the probe.
NESTED = b"nested"  # Another `run` has taken the job over.


def address(run_id: str) -> str:
    """An abstract socket, which leaves nothing behind."""
    return f"\0gpuvitals-notices-{run_id[:64]}"


def send(notice: bytes) -> None:
    """Never waits. That `run` may have ended, or be on another node."""
    if run_id := os.environ.get("GPUVITALS_RUN_ID"):
        with contextlib.suppress(OSError, ValueError), above_standard_streams:  # noqa: SIM117
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(notice, socket.MSG_DONTWAIT, address(run_id))
