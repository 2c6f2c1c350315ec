"""A node that is read from a capture, by the same code that reads a real one."""

import os
from dataclasses import replace

from gpuvitals.devices.capture import format as capture_format
from gpuvitals.devices.capture.host import HostCapture, ReplayedHost
from gpuvitals.devices.capture.memory_file import MemoryFile
from gpuvitals.devices.health.xid_catalogue import words_for
from gpuvitals.devices.model import Device, Driver
from gpuvitals.devices.node import LocalNode
from gpuvitals.devices.nvml.client import WorkerSpec
from gpuvitals.settings import Settings

_REPLAYER = "gpuvitals.devices.capture.replayer"


class ReplayedNode:
    """Replays the capture at `path`. Raises UsageError for a file that is not a capture."""

    def __init__(self, path: str, settings: Settings | None = None) -> None:
        capture = capture_format.load(path)
        self.host = ReplayedHost(capture.host or HostCapture())
        self._file = MemoryFile(capture_format.dumps(capture).encode())
        self._kernel_log = MemoryFile(_as_kernel_log(capture))
        # This machine's own kernel log, faults and GPUs must not show up among the captured ones.
        apart = replace(settings or Settings(), kmsg=self._kernel_log.path, procfs=os.devnull)
        apart = replace(apart, state_dir=os.devnull, keeps_state=False)
        self._node = LocalNode(apart, WorkerSpec(_REPLAYER, self._file.worker_env))

    def sample(self) -> tuple[Driver, tuple[Device, ...]]:
        return self._node.sample()

    def close(self) -> None:
        self._node.close()
        self._file.close()
        self._kernel_log.close()


def _as_kernel_log(capture: capture_format.Capture) -> bytes:
    lines = []
    for address, codes in capture.xids.items():
        severities = capture.xid_severities.get(address, {})
        for code in codes:
            words = words_for(code, severities.get(str(code), ""))
            lines.append(f"NVRM: Xid (PCI:{address.removesuffix('.0')}): {code}, replayed{words}\n")
    return "".join(lines).encode()
