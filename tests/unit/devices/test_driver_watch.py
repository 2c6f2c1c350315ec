"""When the exporter gives up its container to get the driver."""

import pytest

from gpuvitals.devices import reasons
from gpuvitals.devices.model import AVAILABLE
from gpuvitals.sampling.driver_watch import RETRY_SECONDS, SETTLE_SECONDS, DriverWatch

NO_LIBRARY, NOT_LOADED, MISMATCH = map(reasons.nvml_error, (12, 9, 18))
DAY = 86_400


class Container:
    def __init__(self, sysfs, has_module):
        self.module, self.now = sysfs / "bus/pci/drivers/nvidia", 0
        if has_module:
            self.load_module()
        self._watch = DriverWatch(str(sysfs), lambda: self.now)

    def load_module(self):
        self.module.mkdir(parents=True)

    def ends_within(self, seconds, state):
        at_once = self._watch.wants_restart(state)
        self.now += seconds
        return at_once or self._watch.wants_restart(state)


@pytest.mark.parametrize("state", [NO_LIBRARY, NOT_LOADED])
def test_it_waits_for_the_module_and_ends_soon_after(tmp_path, caplog, state):
    container = Container(tmp_path, has_module=False)
    assert not container.ends_within(DAY, state)
    assert caplog.text.count("no NVIDIA kernel module") == 1
    container.load_module()
    assert not container.ends_within(1, state)
    assert container.ends_within(SETTLE_SECONDS, state)


def test_a_restart_that_did_not_help_is_repeated_too_seldom_for_a_back_off(tmp_path, caplog):
    container = Container(tmp_path, has_module=True)
    assert not container.ends_within(660, NO_LIBRARY)
    assert "NVIDIA's container runtime" in caplog.text
    assert container.ends_within(RETRY_SECONDS, NO_LIBRARY)


@pytest.mark.parametrize("state", [MISMATCH, reasons.ACCESS_LOST])
def test_a_container_that_has_lost_its_driver_ends_soon(tmp_path, state):
    container = Container(tmp_path, has_module=True)
    assert not container.ends_within(DAY, AVAILABLE)
    assert container.ends_within(SETTLE_SECONDS, state)


@pytest.mark.parametrize(
    "state", [AVAILABLE, reasons.PAUSED, reasons.EXPIRED, reasons.nvml_error(15)]
)
def test_it_stays_up_through_what_no_restart_mends(tmp_path, state):
    container = Container(tmp_path, has_module=False)
    container.load_module()
    assert not container.ends_within(DAY, state)
