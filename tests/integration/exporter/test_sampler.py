"""A stage that raises or stalls does not take the others with it, or leave old values behind."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuvitals.demo.node import SimulatedNode
from gpuvitals.devices.model import AVAILABLE, CudaMemory, Device, Driver, Process
from gpuvitals.http.server.rendering import Renderings
from gpuvitals.http.server.routes import Routes
from gpuvitals.jobs.model import Training
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.settings import Settings
from tests.support.waiting import eventually

SETTINGS = Settings(sample_interval=0.01, sample_timeout=0.2)


class Stage:
    """Does what `behaviour` does, in the role of any stage."""

    def __init__(self, behaviour):
        self.behaviour = behaviour
        self.attribute = self.sample = lambda *args: self.behaviour(*args)

    def is_calm(self):
        return True

    def close(self):
        pass


def broken(*_):
    raise RuntimeError("a bug")


def test_broken_owners_and_jobs_cost_no_device_reading(caplog):
    with Sampler(SETTINGS, SimulatedNode(SETTINGS), Stage(broken), Stage(broken)) as sampler:
        seen = []
        sampler.subscribe(seen.append)
        eventually(lambda: len(seen) > 3)

    assert seen[-1].failed_stages == ("owners", "jobs")
    assert all(device.readings for device in seen[-1].devices)
    assert caplog.text.count("RuntimeError: a bug") == 2


def test_jobs_that_take_too_long_are_left_out_and_the_gpus_stay_fresh(monkeypatch):
    monkeypatch.setattr("gpuvitals.sampling.jobs_stage.MIN_LIFETIME", 0.2)
    may_go_on, jobs = threading.Event(), Stage(lambda *_: Training(pages=1))
    with Sampler(SETTINGS, SimulatedNode(SETTINGS), jobs=jobs) as sampler:
        eventually(lambda: sampler.latest.training.pages == 1)
        seen = []
        sampler.subscribe(seen.append)
        jobs.behaviour = lambda *_: may_go_on.wait() and Training(pages=2)

        try:
            eventually(lambda: seen and seen[-1].failed_stages == ("jobs",), timeout=20)
            assert seen[-1].training.pages == 0
            assert all(device.readings for device in seen[-1].devices)
        finally:
            may_go_on.set()
        eventually(lambda: sampler.latest.training.pages == 2)
        assert sampler.latest.failed_stages == ()


def test_a_node_with_no_pages_looks_less_often_unless_it_is_asked_or_a_gpu_gains_a_process():
    settings, looks, pids = Settings(sample_interval=0.2, sample_timeout=5), [], [1]
    jobs = Stage(lambda *_: looks.append(pids[-1]) or Training())
    gpus = Stage(
        lambda: (
            Driver(AVAILABLE),
            (Device(0, "GPU-a", "H100", processes=(Process(pids[-1], 0, 0),)),),
        )
    )
    with Sampler(settings, gpus, jobs=jobs) as sampler:
        seen = []
        sampler.subscribe(seen.append)
        eventually(lambda: len(seen) > 6)
        assert 1 < len(looks) < len(seen)
        for _ in range(3):
            before = len(looks)
            sampler.sample_now().result(10)
            assert len(looks) > before
        pids.append(2)
        eventually(lambda: sampler.latest.devices[0].processes[0].pid == 2)
        assert looks[-1] == 2


@pytest.mark.parametrize("path", ["/metrics", "/json", "/jobs/any", "/peer"])
def test_calm_jobs_are_read_only_for_a_reader_and_never_at_the_drivers_cost(path):
    settings, reads, readers, seen = Settings(sample_interval=0.2, sample_timeout=60), [], [], []

    def read_jobs(*_):
        reads.append(1)
        return Training(pages=len(reads), cuda_memory={"GPU-a": CudaMemory(len(reads), 99, 1.0)})

    gpus = Stage(lambda: (Driver(AVAILABLE), (Device(0, "GPU-a", "H100"),)))
    cuda = Stage(lambda _, gpus, __, memory: (replace(gpus[0], cuda_memory=memory["GPU-a"]),))
    cuda.add_to, cuda.state = cuda.sample, AVAILABLE
    sampler = Sampler(settings, gpus, jobs=Stage(read_jobs), cuda=cuda)
    sampler.rest_unless(lambda: bool(readers))
    sampler.subscribe(seen.append)
    routes = Routes(settings, sampler, Renderings(settings, lambda: sampler.latest))
    with sampler:
        eventually(lambda: len(seen) > 3)
        assert len(reads) == 1
        asyncio.run(routes.handle(SimpleNamespace(path=path, headers={}, query={})))
        latest = eventually(lambda: sampler.latest.training.pages == 2 and sampler.latest)
        assert latest.devices[0].cuda_memory.free_bytes == 2
        eventually(lambda: latest.taken_at in [snapshot.taken_at for snapshot in seen])
        readers.append(1)
        eventually(lambda: len(reads) > 4 and sampler.catch_up() is None)


def test_each_new_failure_of_a_stage_is_logged_once(caplog):
    owners = Stage(broken)
    with Sampler(SETTINGS, SimulatedNode(SETTINGS), owners) as sampler:
        eventually(lambda: sampler.latest.failed_stages)
        owners.behaviour = lambda _: 1 / 0
        seen = []
        sampler.subscribe(seen.append)
        eventually(lambda: len(seen) > 3)

    assert caplog.text.count("RuntimeError: a bug") == caplog.text.count("ZeroDivisionError") == 1


def test_broken_device_sampling_reads_as_down():
    devices = Stage(SimulatedNode(SETTINGS).sample)
    with Sampler(SETTINGS, devices) as sampler:
        known = eventually(lambda: sampler.latest.devices)
        devices.behaviour = broken
        eventually(lambda: sampler.latest.driver.state.reason == "worker_failed")

        down = [(d.uuid, d.nvml.fault, d.readings) for d in sampler.latest.devices]
    assert down == [(device.uuid, True, {}) for device in known]


def test_broken_device_sampling_does_not_reset_the_restart_counter():
    devices = Stage(lambda: (Driver(AVAILABLE, restarts=3), ()))
    with Sampler(SETTINGS, devices) as sampler:
        sampler.wait_ready()
        devices.behaviour = broken
        eventually(lambda: sampler.latest.driver.state.reason == "worker_failed")

        assert sampler.latest.driver.restarts == 3


def test_readings_expire_when_the_sampler_itself_stalls():
    node, may_go_on = SimulatedNode(SETTINGS), threading.Event()
    devices = Stage(node.sample)
    with Sampler(SETTINGS, devices) as sampler:
        eventually(lambda: sampler.latest.devices)
        devices.behaviour = lambda: may_go_on.wait() and node.sample()

        eventually(lambda: sampler.latest.driver.state.reason == "stale")
        assert [device.readings for device in sampler.latest.devices] == [{}] * 8

        may_go_on.set()
        eventually(lambda: sampler.latest.devices[0].readings)
