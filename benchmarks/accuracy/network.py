"""Gives each run a loopback of its own, which it can throttle without touching anything else."""

import ctypes
import subprocess

_CLONE_NEWNET = 0x40000000


def isolate():
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise SystemExit("each run needs a network namespace of its own: run this as root")
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "1500"], check=True)


def throttle():
    """Call only in a process that is isolated."""
    command = "tc qdisc add dev lo root tbf rate 4mbit burst 4kb latency 5s"
    subprocess.run(command.split(), check=True)
