"""Samples this node with a recording worker, and turns its journal into a capture."""

import json
import platform
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib import metadata

from gpuvitals import __version__
from gpuvitals.devices import reasons
from gpuvitals.devices.capture.format import (
    CRASH,
    DRIVER,
    HANG,
    MAX_XIDS,
    PCI_ADDRESS,
    Capture,
    Outcome,
    gpu_subject,
)
from gpuvitals.devices.capture.host import record_host
from gpuvitals.devices.capture.masking import masked
from gpuvitals.devices.capture.memory_file import MemoryFile
from gpuvitals.devices.health.model import Xid
from gpuvitals.devices.model import Device, Driver, SourceState
from gpuvitals.devices.node import LocalNode
from gpuvitals.devices.nvml.client import WorkerSpec
from gpuvitals.devices.nvml.messages import PENDING
from gpuvitals.settings import Settings

_RECORDER = "gpuvitals.devices.capture.recorder"
_INTERVAL = 0.25
_MOST_REPEATS = 10  # Of one XID code on one GPU.
_PASSES = 2  # Passes with nothing pending. MIG instances' rates can lag the board's by one.
_SECONDS_TO_START = 30.0


def record(settings: Settings) -> tuple[Capture, Driver, tuple[Device, ...]]:
    """Returns the masked capture and the sample that it gave, in bounded time."""
    settings = replace(settings, sample_interval=_INTERVAL)
    with closing(MemoryFile()) as journal:
        with closing(LocalNode(settings, WorkerSpec(_RECORDER, journal.worker_env))) as node:
            driver, devices = _sample_until_settled(node, settings.sample_timeout)
            hung_if_before = time.monotonic() - settings.sample_timeout
        calls = _last_outcomes(journal.read(), hung_if_before, _states(driver, devices))
    xids = _xids(driver, devices)
    codes = {
        address: [x.code for x in each for _ in range(min(x.count, _MOST_REPEATS))][:MAX_XIDS]
        for address, each in xids.items()
    }
    severities = {
        address: given
        for address, each in xids.items()
        if (given := {str(xid.code): xid.severity for xid in each if xid.severity})
    }
    host = record_host(settings, node.hardware_log)
    return masked(Capture(calls, codes, _made_with(), severities, host)), driver, devices


def _sample_until_settled(node: LocalNode, timeout: float) -> tuple[Driver, tuple[Device, ...]]:
    deadline = time.monotonic() + _SECONDS_TO_START + 3 * timeout
    passes: dict[int, set[float | None]] = {}
    late_since: dict[int, float] = {}

    def settled(device: Device) -> bool:
        if not device.nvml.available:
            return device.nvml is not reasons.PENDING and device.nvml is not reasons.EXPIRED
        if PENDING in device.absent.values():
            return False
        seen = passes.setdefault(device.index, set())
        seen.add(device.sampled_at)
        if "timeout" in device.absent.values():
            # A call on a side thread is late. Wait until it ends, or counts as hung.
            now = time.monotonic()
            return now - late_since.setdefault(device.index, now) > timeout
        return len(seen) >= _PASSES

    while True:
        driver, devices = node.sample()
        unsettled = [device for device in devices if not settled(device)]
        if (driver.state is not reasons.PENDING and not unsettled) or time.monotonic() > deadline:
            return driver, devices
        time.sleep(_INTERVAL)


def _xids(driver: Driver, devices: Sequence[Device]) -> dict[str, tuple[Xid, ...]]:
    by_address = {**driver.stray_xids, **{device.pci_bus_id: device.xids for device in devices}}
    return {
        address: xids
        for address, xids in by_address.items()
        if xids and PCI_ADDRESS.fullmatch(address)
    }


def _states(driver: Driver, devices: Sequence[Device]) -> dict[str, SourceState]:
    return {DRIVER: driver.state, **{gpu_subject(device.index): device.nvml for device in devices}}


def _last_outcomes(
    journal: bytes, hung_if_before: float, states: dict[str, SourceState]
) -> dict[str, dict[str, Outcome]]:
    calls: dict[str, dict[str, Outcome]] = {}
    unfinished: dict[tuple[str, str], float] = {}
    for line in journal.split(b"\n")[:-1]:
        subject, call, outcome = json.loads(line)
        if "began" in outcome:
            unfinished.setdefault((subject, call), outcome["began"])
        else:
            unfinished.pop((subject, call), None)
            calls.setdefault(subject, {})[call] = outcome
    # A call can also be unfinished because its worker was ended just then.
    for (subject, call), began in unfinished.items():
        state = states.get(subject.partition("/")[0], reasons.PENDING)
        blamed = call.partition("(")[0] in (state.detail or "").split()
        if blamed or began <= hung_if_before:
            crashed = blamed and state.reason == "crashed"
            calls.setdefault(subject, {})[call] = {"fault": CRASH if crashed else HANG}
    return calls


def _made_with() -> dict[str, str]:
    versions = {"gpuvitals": __version__, "machine": platform.machine()}
    with suppress(metadata.PackageNotFoundError):
        versions["nvidia-ml-py"] = metadata.version("nvidia-ml-py")
    return versions
