"""Tells when only a new container can get the driver.

NVIDIA's runtime mounts the driver's libraries and devices as it creates a container. One that was
created before the kernel module was loaded, or before an upgrade, keeps what it got. So the
exporter ends, and the kubelet makes a new one.

Ending in vain would be a crash loop. So the exporter ends soon only if the driver has changed
since it started. Otherwise it waits for longer than the kubelet remembers a restart, and with no
module it stays.
"""

import logging
import os
import time
from collections.abc import Callable

from gpuvitals.devices.model import SourceState

SETTLE_SECONDS = 5.0  # The device files come a moment after the module.
RETRY_SECONDS = 900.0  # The kubelet forgets its back-off once a container has run for 600.
_CURED_BY_A_NEW_CONTAINER = (
    "library_not_found",
    "driver_not_loaded",
    "version_mismatch",
    "access_lost",
)

log = logging.getLogger(__name__)


class DriverWatch:
    def __init__(self, sysfs: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = f"{sysfs}/bus/pci/drivers/nvidia", clock
        self._has_changed = not self._is_loaded()
        self._stuck_since: float | None = None
        self._said = ""

    def wants_restart(self, driver: SourceState) -> bool:
        """Called with each sample."""
        is_curable = driver.reason in _CURED_BY_A_NEW_CONTAINER
        is_loaded = is_curable and self._is_loaded()
        self._has_changed |= driver.available or (is_curable and not is_loaded)
        if not is_loaded:
            self._stuck_since = None
            if is_curable:
                self._say("the node has no NVIDIA kernel module; waiting for it to be loaded")
            return False
        if self._stuck_since is None:
            self._stuck_since = self._clock()
        patience = SETTLE_SECONDS if self._has_changed else RETRY_SECONDS
        self._say(
            f"the node has the NVIDIA kernel module, but this container cannot use it "
            f"({driver.reason}); exiting in {patience:.0f} s to get a new one. If that does not "
            "help, check that NVIDIA's container runtime runs it"
        )
        return self._clock() - self._stuck_since >= patience

    def _is_loaded(self) -> bool:
        return os.path.isdir(self._folder)

    def _say(self, message: str) -> None:
        if message != self._said:
            self._said = message
            log.warning("%s", message)
