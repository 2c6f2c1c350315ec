"""Finds, in the kernel log, GPUs that the driver could not start and errors of NVSwitches."""

import re
import time
from typing import NamedTuple

from msgspec import Struct

from gpuvitals.host.pci_address import nvml_spelling

MAX_GPUS = 64
MAX_SWITCH_ERRORS = 256  # Pairs of a switch and a code.

FELL_OFF_BUS = "has fallen off the bus"
FAILED_TO_START = "failed to initialise (RmInitAdapter)"

# Every pattern is anchored, so that a process name quoted in another message cannot pass for one.
_PREFIX = re.compile(
    rb"\d{1,4},\d{1,20},(?P<microseconds>\d{1,18}),[^;]{0,64};"
    rb"|\[ {0,8}(?P<seconds>\d{1,12}\.\d{1,9})\] |"
)
_ADDRESS = rb"(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7])"
_LOST = re.compile(rb"NVRM: GPU (?:at )?" + _ADDRESS + rb":? (?:GPU )?has fallen off the bus")
_NOT_STARTED = re.compile(rb"NVRM: GPU " + _ADDRESS + rb": RmInitAdapter failed!")
# A GPU that is dead when the module loads gets one message of three lines. /dev/kmsg escapes the
# line breaks, and dmesg indents the later lines.
_PROBED = re.compile(rb"NVRM: The NVIDIA GPU " + _ADDRESS)
_PROBED_LOST = b"fallen off the bus and is not responding"
_PROBED_LINES = 3
# The lines that follow an SXid with its severity and data repeat its code, and are not counted.
_SXID = re.compile(
    rb"nvidia-nvswitch\d{1,3}: SXid \(PCI:" + _ADDRESS + rb"\): (?P<code>\d{1,6}), "
    rb"(?P<kind>Fatal|Non-fatal)\b"
)
_SWITCH_STARTED = re.compile(rb"nvidia-nvswitch: Probing device " + _ADDRESS)


class DeadGpu(Struct, frozen=True):
    pci_bus_id: str
    what: str  # FELL_OFF_BUS or FAILED_TO_START.
    seen_at: float  # Unix time.


class SwitchError(Struct, frozen=True):
    """One SXid code on one NVSwitch."""

    pci_bus_id: str
    code: int
    fatal: bool
    count: int
    seen_at: float  # Unix time.


class _Probe(NamedTuple):
    pci_bus_id: str
    lines_left: int


class HardwareLog:
    """Takes the lines that `KernelLog` reads, and keeps what they say."""

    def __init__(self) -> None:
        self.dead_gpus: dict[str, DeadGpu] = {}
        self.switch_errors: dict[tuple[str, int, bool], SwitchError] = {}
        self.switch_started_at: dict[str, float] = {}  # When the driver last took each over.
        self._probe = _Probe("", 0)

    def take(self, lines: list[bytes], backlog: bool) -> None:
        """The log's clock drifts over months, so it dates only the `backlog` from before we ran."""
        now, uptime = time.time(), time.monotonic()
        for line in lines:
            if b"NVRM: " not in line and b"nvswitch" not in line:
                continue
            prefix = _PREFIX.match(line)
            assert prefix  # Its last alternative is empty.
            logged = float(prefix["seconds"] or int(prefix["microseconds"] or 0) / 1e6)
            age = max(uptime - logged, 0.0) if backlog and prefix[0] else 0.0
            message = line[prefix.end() :]
            self._take_gpu(message, now - age)
            self._take_switch(message, now - age)

    def _take_gpu(self, message: bytes, at: float) -> None:
        if found := _PROBED.match(message):
            self._probe = _Probe(_address(found), _PROBED_LINES)
        if self._probe.lines_left and message.lstrip().startswith(b"NVRM: "):
            self._probe = self._probe._replace(lines_left=self._probe.lines_left - 1)
            if _PROBED_LOST in message:
                self._dead(self._probe.pci_bus_id, FELL_OFF_BUS, at)
        if found := _LOST.match(message):
            self._dead(_address(found), FELL_OFF_BUS, at)
        elif found := _NOT_STARTED.match(message):
            self._dead(_address(found), FAILED_TO_START, at)

    def _dead(self, address: str, what: str, at: float) -> None:
        known = self.dead_gpus.get(address)
        if known and known.what == FELL_OFF_BUS:
            what = FELL_OFF_BUS  # Every later attempt to start it fails, which is only the effect.
        if known or len(self.dead_gpus) < MAX_GPUS:
            self.dead_gpus[address] = DeadGpu(address, what, at)

    def _take_switch(self, message: bytes, at: float) -> None:
        if found := _SXID.match(message):
            key = _address(found), int(found["code"]), found["kind"] == b"Fatal"
            known = self.switch_errors.get(key)
            # A flood of lesser codes must leave room for a fatal one.
            if known or len(self.switch_errors) < MAX_SWITCH_ERRORS // (1 if key[2] else 2):
                self.switch_errors[key] = SwitchError(*key, known.count + 1 if known else 1, at)
        elif found := _SWITCH_STARTED.match(message):
            address = _address(found)
            if address in self.switch_started_at or len(self.switch_started_at) < MAX_GPUS:
                self.switch_started_at[address] = at


def _address(found: re.Match[bytes]) -> str:
    return nvml_spelling(found["address"].decode())
