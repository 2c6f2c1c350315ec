"""Launch latency and memory, with the CUDA build of torch on the emulated GPU."""

import json

import pytest

from tests.support.emulator import Emulator
from tests.support.emulator.truth import Record
from tests.support.launching import run_scenarios
from tests.support.standin import MIB, StandIn

pytestmark = pytest.mark.slow

LAUNCH_SECONDS = 0.002
NOT_READY, LAUNCH_FAILED = 600, 719
# torch.profiler synchronises the device itself.
PROFILED = {"cupti_then_profiler", "profiler_then_cupti", "under_the_profiler"}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    return Emulator(folder, gpus=4, cuda_order=[1, 0, 2, 3], launch_us=LAUNCH_SECONDS * 1e6)


@pytest.fixture(scope="module")
def driver(emulator):
    driver = emulator.driver
    driver.set(0, memory_total=9000 * MIB, memory_reserved=1000 * MIB, memory_used=0)
    driver.fault("cuStreamQuery", gpu=2, error=NOT_READY)
    driver.fault("cuLaunchKernel", gpu=3, error=LAUNCH_FAILED)
    return driver


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda")


@pytest.fixture(scope="module")
def jobs(emulator, driver, folder):
    return run_scenarios("cuda", folder, env=emulator.job_env, python=emulator.python)


@pytest.fixture(scope="module")
def logged(jobs, folder):
    """Gives the names in a scenario's log of that kind."""

    def names(scenario, kind):
        rows = json.loads((folder / scenario / "truth").read_text())
        return [record.name for record in map(Record._make, rows) if record.kind == kind]

    return names


def calls(driver, job):
    return [event.kind for event in driver.events() if event.pid in job.pids]


def test_the_probe_neither_initialises_cuda_nor_creates_a_context(driver, jobs):
    assert jobs["cpu_job"].page.header["steps"] == 3
    assert calls(driver, jobs["cpu_job"]) == []
    assert calls(driver, jobs["no_context_yet"]) == ["cuda_init"]
    assert jobs["no_context_yet"].warnings == []
    initialisers = {event.pid for event in driver.events("cuda_init")}
    assert initialisers == {job.pids[0] for name, job in jobs.items() if name != "cpu_job"}


def test_the_probe_waits_for_the_gpu_only_to_load_the_canary_and_ties_no_stream(jobs, logged):
    assert logged("canary", "stream") == ["non_blocking"]
    for name in jobs:
        assert "blocking" not in logged(name, "stream"), name
        assert logged(name, "wait") == logged(name, "capture_error") == [], name
        assert name in PROFILED or logged(name, "sync") in ([], ["module_load"]), name


def test_the_canary_is_loaded_once_and_runs_beside_a_long_kernel(jobs, logged):
    assert jobs["behind_a_long_kernel"].result is None
    assert len(jobs["behind_a_long_kernel"].page.seconds("cuda_launch", method="canary")) > 8
    assert logged("behind_a_long_kernel", "module") == ["load"]
    assert logged("launches_off", "module") == logged("eager_loading", "module") == []


def test_the_default_is_a_few_canaries_a_period_and_no_subscription(jobs):
    job = jobs["canary"]
    launches = job.page.seconds("cuda_launch", method="canary")
    assert (job.result, len(launches)) == (0, 8)
    assert min(launches) >= 0.99 * LAUNCH_SECONDS
    assert job.page.parts["launch"]["status"] == "on"


def test_memory_is_read_in_the_jobs_context_and_named_by_uuid(driver, jobs):
    page = jobs["canary"].page
    (device,) = page.devices
    assert (device["uuid"], device["ordinal"]) == (driver.gpus[0].uuid, 1)
    assert page.identity["gpu_uuid"] == driver.gpus[0].uuid
    sizes = [device[name] / MIB for name in ("allocated", "reserved", "peak_allocated")]
    assert sizes == [100, 400, 300]
    assert device["cuda_total"] == 8000 * MIB
    assert device["cuda_free"] == (8000 - 400) * MIB - StandIn.CONTEXT_BYTES
    assert device["out_of_memory"] == page.header["out_of_memory"] == 2


def test_running_out_of_memory_is_counted_once_as_the_job_dies(jobs):
    page = jobs["out_of_memory"].page
    assert page.header["out_of_memory"] == page.devices[0]["out_of_memory"] == 1
    assert page.identity["exception"] == "OutOfMemoryError"


@pytest.mark.parametrize(
    ("name", "status", "reason"),
    [
        ("launches_off", "off", "switched off"),
        ("unknown_method", "failed", "must be one of auto, canary, cupti, off"),
        ("blocking_launches", "failed", "CUDA_LAUNCH_BLOCKING"),
        ("failing_gpu", "failed", "cuLaunchKernel returned CUDA error 719"),
        ("eager_loading", "failed", "CUDA_MODULE_LOADING"),
        ("busy_gpu", "on", ""),
        ("under_the_profiler", "on", ""),
    ],
)
def test_launch_latency_is_absent_when_no_canary_may_run(jobs, name, status, reason):
    job = jobs[name]
    assert job.results
    assert job.page.seconds("cuda_launch") == []
    assert job.page.parts["launch"]["status"] == status
    assert reason in job.page.parts["launch"]["reason"]
    assert job.page.parts["memory"]["status"] == "on"


def test_cupti_times_the_launches_of_one_step_and_then_costs_nothing(jobs):
    job = jobs["cupti_windows"]
    launches = job.page.seconds("cuda_launch", method="cupti")
    kernels, *callbacks = job.result
    assert len(launches) == kernels
    assert min(launches) >= 0.99 * LAUNCH_SECONDS
    assert len(job.page.seconds("cuda_launch", method="cupti_graph")) == 1
    assert job.page.series("cuda_launch", method="canary") is None
    assert callbacks == [2 * (kernels + 1)] * 2


def test_cupti_gives_way_to_the_jobs_profiler_in_either_order(jobs):
    assert jobs["cupti_then_profiler"].result == [2, 0, True]
    assert jobs["profiler_then_cupti"].result == [0, 0]
    for name in ("cupti_then_profiler", "profiler_then_cupti"):
        assert "gave way" in jobs[name].page.parts["cupti"]["reason"]
        assert jobs[name].page.seconds("cuda_launch", method="canary")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cupti_taken", "another profiler is using CUPTI"),
        ("no_compiler", "needs a C compiler"),
        ("no_cupti", "has not loaded CUPTI"),
    ],
)
def test_a_refused_cupti_says_why_and_leaves_the_canary(jobs, name, reason):
    job = jobs[name]
    assert job.results
    assert list(job.page.failed_parts()) == ["cupti"]
    (warning,) = job.warnings
    assert reason in warning


def test_a_cupti_window_spans_a_step_and_is_not_closed_by_its_first_fetch(jobs):
    assert len(jobs["cupti_with_a_loader"].page.seconds("cuda_launch", method="cupti")) == 5
