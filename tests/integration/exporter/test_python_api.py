"""The names that programs may import."""

import dataclasses
import os
import subprocess
import sys

import pytest

import gpuvitals
from tests.support.exporter import Metrics, isolated_env
from tests.support.standin import StandIn


@pytest.fixture
def driver(tmp_path, monkeypatch):
    standin = StandIn(tmp_path / "driver", gpus=2, cuda_order=[1, 0])
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    return standin


def python(code, tmp_path):
    env = {**os.environ, **isolated_env(tmp_path)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_sample_device_goes_by_cuda_ordinal_and_touches_only_that_gpu(driver):
    driver.set(1, memory_utilization=7, temperature=44)

    sample = gpuvitals.sample_device(0)

    assert (sample.device_ordinal, sample.index, sample.uuid) == (0, 1, driver.gpus[1].uuid)
    assert (sample.cuda_status, sample.nvml_status) == ("Available", gpuvitals.Status.AVAILABLE)
    assert (sample.memory_utilization_pct, sample.temperature_celsius) == (7, 44)
    assert 0 < sample.cuda_free_bytes < sample.cuda_total_bytes
    assert [(e.gpu, e.pid == os.getpid()) for e in driver.events("context")] == [(1, False)]
    assert driver.open_sessions() == driver.open_contexts() == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        sample.index = 3


def test_a_gpu_that_does_not_exist_is_a_status(driver):
    sample = gpuvitals.sample_device(5)

    assert (sample.device_ordinal, sample.index, sample.nvml_used_bytes) == (5, None, None)
    assert sample.nvml_status == sample.cuda_status == "Unavailable"
    assert "ordinal 5" in sample.nvml_reason


@pytest.mark.parametrize("fault", [{"error": 9}, {"hang": "forever"}, {"crash": True}])
def test_a_driver_fault_is_a_status(driver, fault):
    driver.fault("nvmlInit", **fault)

    sample = gpuvitals.sample_device(1, cuda_memory="off", timeout=0.1)

    assert (sample.device_ordinal, sample.gpu_utilization_pct) == (1, None)
    assert (sample.nvml_status, sample.cuda_status) == ("Unavailable", "FeatureDisabled")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"device_ordinal": -1}, ValueError),
        ({"device_ordinal": "0"}, TypeError),
        ({"cuda_memory": "on"}, ValueError),
        ({"timeout": 0}, ValueError),
    ],
)
def test_a_bad_argument_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        gpuvitals.sample_device(**arguments)


@pytest.mark.slow
def test_collectors_work_in_a_programs_own_registry(driver, tmp_path):
    driver.set(0, utilization=55)
    driver.set_processes(0, {4242: 2**30})

    metrics = Metrics(
        python(
            "from prometheus_client import CollectorRegistry, generate_latest\n"
            "from gpuvitals.collectors import DeviceCollector, ProcessCollector\n"
            "registry = CollectorRegistry()\n"
            "registry.register(DeviceCollector())\n"
            "registry.register(ProcessCollector())\n"
            "print(generate_latest(registry).decode())",
            tmp_path,
        )
    )

    assert metrics.value("gpuvitals_utilization_ratio", gpu=0) == 0.55
    assert metrics.value("gpuvitals_process_memory_bytes", pid=4242) == 2**30
    assert len(driver.events("init")) == 1


@pytest.mark.slow
def test_a_collector_goes_on_in_a_forked_child(driver, tmp_path):
    last_sample = python(
        "import os, time\n"
        "from gpuvitals.collectors import SourceCollector\n"
        "collector = SourceCollector()\n"
        "collector.collect()\n"
        "forked_at = time.time()\n"
        "if os.fork():\n"
        "    os.wait()\n"
        "else:\n"
        "    (last,) = [f for f in collector.collect() if 'last_sample' in f.name]\n"
        "    print(last.samples[0].value - forked_at)",
        tmp_path,
    )

    assert float(last_sample) > 0.001


def test_importing_the_package_loads_nothing_else(tmp_path):
    code = "import sys; old = {*sys.modules}; import gpuvitals; print(*{*sys.modules} - old)"

    assert python(code, tmp_path).split() == ["gpuvitals"]
