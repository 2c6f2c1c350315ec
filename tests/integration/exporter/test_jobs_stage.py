"""Calm jobs are left unread, but never at the price of a reading or of what their GPUs did."""

import logging
import threading

import pytest
from msgspec.structs import replace

from gpuvitals.devices.health.model import Health, Xid
from gpuvitals.devices.model import Device, Process
from gpuvitals.jobs.model import Training
from gpuvitals.node.model import Node
from gpuvitals.sampling.jobs_stage import JobsStage
from gpuvitals.settings import Settings
from gpuvitals.util.logs import FailureLog
from tests.support.waiting import eventually

GPU = Device(0, "GPU-a", "H100", processes=(Process(7, 100, 100),), health=Health("ok", ()))


class CalmJobs:
    """Gives the number of its readings as the number of pages. It also stands in for reports."""

    def __init__(self):
        self.readings, self.recorded, self.may_go_on = 0, [], threading.Event()
        self.may_go_on.set()

    def sample(self, devices, node):
        self.may_go_on.wait()
        self.readings += 1
        return Training(pages=self.readings)

    def is_calm(self):
        return True

    def record(self, training, devices):
        self.recorded.append(devices)

    def close(self):
        pass


@pytest.fixture
def jobs():
    return CalmJobs()


@pytest.fixture
def stage(jobs):
    stage = JobsStage(Settings(sample_timeout=60), jobs, jobs, FailureLog(logging.getLogger()))
    assert pages(stage) == 1
    yield stage
    stage.stop(5)


def pages(stage, gpu=GPU, is_wanted=False):
    return stage.take([gpu], Node(), is_wanted, now=False).training.pages


def test_a_reading_that_came_too_late_for_its_sample_is_the_one_that_is_kept(stage, jobs):
    jobs.may_go_on.clear()
    assert pages(stage, is_wanted=True) == 1
    jobs.may_go_on.set()
    eventually(lambda: not stage._thread.is_busy)
    assert (pages(stage), jobs.readings) == (2, 2)


@pytest.mark.parametrize(
    "change",
    [
        {"health": Health("degraded", ())},
        {"xids": (Xid(31, 1, 1.0),)},
        {"processes": (Process(7, 200, 200),)},
        {"processes": (Process(7, 100, 100), Process(8, 1, 1))},
    ],
)
def test_jobs_are_read_when_a_gpu_has_news_for_their_reports(change, stage, jobs):
    assert pages(stage, replace(GPU, readings={"power_watts": 300})) == 1
    changed = replace(GPU, **change)
    eventually(lambda: pages(stage, changed) == 2)
    assert jobs.recorded[-1] == [changed]


def test_the_last_report_has_the_last_readings_of_the_gpus(stage, jobs):
    later = replace(GPU, readings={"energy_joules": 9})
    eventually(lambda: pages(stage, later) == 1 and stage.is_behind)
    for close in stage.stop(5):
        close()
    assert jobs.recorded[-1] == [later]
