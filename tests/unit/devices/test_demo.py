from contextlib import closing

import pytest

from gpuvitals.demo.node import HOT_GPU, IDLE_GPU, MIG_GPU, XID_GPU, SimulatedNode
from gpuvitals.devices.readings import READINGS
from gpuvitals.settings import Settings


@pytest.fixture
def devices():
    with closing(SimulatedNode(Settings())) as node:
        return node.sample()[1]


def test_the_first_sample_shows_throttling_an_xid_mig_and_an_idle_gpu(devices):
    unwell = {d.index: d.health.reasons[0].code for d in devices if d.health.state != "ok"}
    assert unwell == {HOT_GPU: "thermal_slowdown"}
    assert [device.index for device in devices if device.xids] == [XID_GPU]
    assert [device.index for device in devices if device.instances] == [MIG_GPU]
    assert [device.index for device in devices if not device.processes] == [IDLE_GPU]


def test_simulated_values_are_possible_and_add_up(devices):
    ranges = {reading.key: reading.valid for reading in READINGS}
    for part in (*devices, *devices[MIG_GPU].instances):
        values = part.readings
        assert all(ranges[key][0] <= value <= ranges[key][1] for key, value in values.items())
        sizes = (values[f"nvml_{name}_bytes"] for name in ("used", "free", "reserved"))
        assert sum(sizes) == values["nvml_total_bytes"]


@pytest.mark.parametrize(("board", "index"), [("h100", 0), ("h100-mig", MIG_GPU)])
def test_it_has_the_readings_of_a_recorded_h100(board, index, devices, make_standin, stepped):
    recorded = stepped(make_standin(board)).settle().devices[0]
    # The demo adds what only newer drivers or older boards give, so that every panel is filled.
    added = {"memory_unrepairable", "slowdown_temperature_celsius", "shutdown_temperature_celsius"}
    assert devices[index].readings.keys() == recorded.readings.keys() | added
    assert [(link.up, link.errors.keys()) for link in devices[index].nvlinks] == [
        (link.up, link.errors.keys()) for link in recorded.nvlinks
    ]
