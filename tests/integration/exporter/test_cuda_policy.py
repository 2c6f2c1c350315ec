"""When `auto` may open a context, with the clock and the owners in the test's hands."""

import time
from types import SimpleNamespace

import pytest

from gpuvitals.devices.cuda import idle
from gpuvitals.devices.cuda.monitor import CudaMonitor
from gpuvitals.devices.model import CudaMemory
from gpuvitals.devices.node import LocalNode
from gpuvitals.settings import Settings
from tests.support.standin import StandIn
from tests.support.waiting import eventually


class Rig:
    def __init__(self, standin, settings):
        self.standin, self.now = standin, 1000.0
        self.node = LocalNode(settings)
        self.cuda = CudaMonitor(settings, clock=lambda: self.now)

    def settle(self, allocated=(), from_jobs=None):
        def sample():
            driver, devices = self.node.sample()
            (device,) = self.cuda.add_to(driver, devices, allocated, from_jobs or {}) or [None]
            return device if device and device.cuda.reason != "pending" else None

        return eventually(sample)

    def contexts(self):
        return len(self.standin.events("context"))


@pytest.fixture
def rig(request, tmp_path, monkeypatch):
    standin = StandIn(tmp_path, gpus=1)
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    rig = Rig(standin, Settings(**getattr(request, "param", {})))
    yield rig
    rig.cuda.close()
    rig.node.close()


def test_an_idle_gpu_is_read_again_only_after_it_was_used_and_a_minute_has_passed(rig):
    first = rig.settle().cuda_memory
    rig.now += 3600
    assert (rig.settle().cuda_memory, rig.contexts()) == (first, 1)

    for wait, expected in ((10, 2), (10, 2), (50, 3)):
        rig.now += wait
        rig.standin.set_processes(0, {4242: 2**30})
        assert rig.settle().cuda.reason == "busy"
        rig.standin.set_processes(0, {})
        rig.settle()
        assert rig.contexts() == expected


def test_our_own_context_does_not_count_as_use(rig):
    first = rig.settle().cuda_memory

    rig.standin.set_processes(0, {99: 500 * 2**20})  # The driver is slow to forget it.
    rig.standin.set(0, memory_used=500 * 2**20)
    rig.now += 1
    rig.settle()
    rig.standin.set_processes(0, {})
    rig.standin.set(0, memory_used=0)
    rig.now += 3600

    assert (rig.settle().cuda_memory, rig.contexts()) == (first, 1)


def test_an_allocated_gpu_is_left_alone(rig):
    device = rig.settle(allocated={rig.standin.gpus[0].uuid})

    assert (device.cuda.reason, device.cuda.fault, rig.contexts()) == ("allocated", False, 0)


@pytest.mark.parametrize("rig", [{"embedded": True}], indirect=True)
def test_the_embedded_exporter_uses_only_what_probes_read(rig):
    assert rig.settle().cuda.reason == "embedded"

    from_probe = CudaMemory(5, 9, 1.0)
    device = rig.settle(from_jobs={rig.standin.gpus[0].uuid: from_probe})

    assert (device.cuda_memory, device.cuda_ordinal, rig.contexts()) == (from_probe, 0, 0)


def test_a_gpu_whose_mig_mode_cannot_be_read_is_left_alone(rig):
    rig.standin.fault("nvmlDeviceGetMigMode", error=999)

    assert (rig.settle().cuda.reason, rig.contexts()) == ("not_known_idle", 0)


def test_a_clock_that_was_set_back_does_not_make_old_evidence_new(rig, monkeypatch):
    set_back = SimpleNamespace(time=lambda: time.time() - 3600, monotonic=time.monotonic)
    monkeypatch.setattr(idle, "time", set_back)

    assert (rig.settle().cuda.reason, rig.contexts()) == ("not_known_idle", 0)


@pytest.mark.parametrize("rig", [{"cuda_memory": "hold"}], indirect=True)
def test_hold_keeps_its_context_while_watched_jobs_come_and_go(rig):
    from_jobs = {rig.standin.gpus[0].uuid: CudaMemory(5, 9, 1.0)}

    free = [rig.settle(from_jobs=each).cuda_memory.free_bytes for each in ({}, from_jobs, {})]
    assert (len(set(free)), rig.contexts()) == (1, 1)

    rig.standin.set(0, compute_mode=3)
    eventually(lambda: rig.settle(from_jobs=from_jobs).cuda_memory.free_bytes == 5)
