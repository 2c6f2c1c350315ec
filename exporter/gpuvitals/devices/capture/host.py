"""The part of a capture that comes from sysfs and the kernel log, and not from NVML."""

import time
from collections.abc import Iterator
from contextlib import closing

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvitals.host.hardware_log import DeadGpu, HardwareLog, SwitchError
from gpuvitals.host.scanner import HostScan, HostScanner
from gpuvitals.settings import Settings

_SECONDS_TO_SCAN = 30.0
_MAX_ITEMS = 1024
_MAX_TEXT = 256


class HostCapture(Struct, frozen=True):
    """It holds no GUID, network address or date."""

    scan: HostScan = HostScan()
    dead_gpus: tuple[DeadGpu, ...] = ()
    switch_errors: tuple[SwitchError, ...] = ()


class ReplayedHost:
    def __init__(self, capture: HostCapture) -> None:
        self._scan, now = capture.scan, time.time()
        self.log = HardwareLog()
        for gpu in capture.dead_gpus:
            self.log.dead_gpus[gpu.pci_bus_id] = replace(gpu, seen_at=now)
        for error in capture.switch_errors:
            key = error.pci_bus_id, error.code, error.fatal
            self.log.switch_errors[key] = replace(error, seen_at=now)

    def scan(self) -> HostScan:
        return self._scan

    def close(self) -> None:
        pass


def record_host(settings: Settings, log: HardwareLog) -> HostCapture:
    deadline = time.monotonic() + _SECONDS_TO_SCAN
    folders = settings.sysfs, settings.procfs
    with closing(HostScanner(*folders, (), _SECONDS_TO_SCAN, _SECONDS_TO_SCAN)) as scanner:
        while (scan := scanner.scan()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
    return HostCapture(
        scan or HostScan(),
        tuple(replace(gpu, seen_at=0.0) for gpu in log.dead_gpus.values()),
        tuple(replace(error, seen_at=0.0) for error in log.switch_errors.values()),
    )


def parse_host(value: object) -> HostCapture:
    """Raises ValueError with the cause."""
    try:
        host = msgspec.convert(value, HostCapture)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(f"host: {error}") from None
    if problem := next(_problems(msgspec.to_builtins(host)), None):
        raise ValueError(f"host holds {problem}")
    return host


def _problems(value: object) -> Iterator[str]:
    if isinstance(value, dict | tuple):
        if len(value) > _MAX_ITEMS:
            yield f"a list of over {_MAX_ITEMS} items"
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _problems(part)
    elif isinstance(value, str) and not (value.isprintable() and len(value) <= _MAX_TEXT):
        yield f"text that is too long or not printable: {value!a:.100}"
    elif isinstance(value, int | float) and not 0 <= value < 2**66:
        yield "a number that is negative or too large"
