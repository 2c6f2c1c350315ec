"""`gpuvitals capture`: this machine's driver answers, for a bug report or for `demo --replay`."""

import argparse
import logging
import sys

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.devices.capture.format import DRIVER, FIRST_CALL, dumps
from gpuvitals.devices.capture.session import record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    paths = ("path.procfs", "path.sysfs", "path.kmsg")
    add_flags(parser, ("sample.timeout", "gpm.activity", "pause-file", *paths))


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    logging.disable(logging.WARNING)  # The log names GPUs by their real UUIDs.
    capture, driver, devices = record(settings)
    if FIRST_CALL not in capture.calls.get(DRIVER, {}):
        print(f"gpuvitals: the driver was not asked: {driver.state.detail}", file=sys.stderr)
        return 1
    sys.stdout.write(dumps(capture))
    if not driver.state.available:
        print(f"gpuvitals: captured no GPU: {driver.state.detail}", file=sys.stderr)
    elif down := [str(device.index) for device in devices if not device.nvml.available]:
        print(f"gpuvitals: captured the fault of GPU {', '.join(down)} too", file=sys.stderr)
    return 0
