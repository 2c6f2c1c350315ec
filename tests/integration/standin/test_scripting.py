"""Other tests assert that the stand-in saw nothing, so these show that it does see."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.standin import StandIn
from tests.support.waiting import eventually

INTERPRETER = """
import sys, ctypes, pynvml as nvml
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except nvml.NVMLError as error:
        print("error", error.value, flush=True)
"""


@contextmanager
def client(env):
    """A process with NVML open. It evaluates what it is sent."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", INTERPRETER], env=os.environ | env, **pipes) as p:
        p.send = lambda expression: p.stdin.write(f"{expression}\n")
        p.ask = lambda expression: p.send(expression) and p.stdout.readline().strip()
        try:
            p.ask("nvml.nvmlInit(), (cuda := ctypes.CDLL('libcuda.so.1'))")
            yield p
        finally:
            p.kill()


def power(index):
    return f"nvml.nvmlDeviceGetPowerUsage(nvml.nvmlDeviceGetHandleByIndex({index}))"


@pytest.fixture
def driver(tmp_path):
    return StandIn(tmp_path / "driver", gpus=3)


def test_a_running_process_sees_values_faults_and_renumbering(driver):
    with client(driver.env) as process:
        driver.set(1, power_mw=111)
        driver.set(2, power_mw=222)
        assert process.ask(power(1)) == "111"
        driver.fault(gpu=1, error=15)
        assert [process.ask(power(1)), process.ask(power(2))] == ["error 15", "222"]
        driver.remove(1)
        assert [process.ask(power(1)), process.ask("nvml.nvmlDeviceGetCount()")] == ["222", "2"]
        assert driver.call_count("nvmlDeviceGetPowerUsage", gpu=2) == 2


@pytest.mark.parametrize("hang", [True, "forever"])
def test_clearing_releases_a_plain_hang_only(driver, hang):
    with client(driver.env) as process, client(driver.env) as other:
        driver.fault("nvmlDeviceGetPowerUsage", hang=hang)
        process.send(power(0))
        eventually(driver.hung_calls)
        driver.clear_faults()
        assert other.ask(power(0)) == "68570"
        if hang is True:
            assert process.stdout.readline() == "68570\n"
        assert len(driver.hung_calls()) == (hang == "forever")


def test_sessions_and_contexts_are_open_until_their_process_dies(driver):
    driver.set_cuda_order([2, 0, 1])
    with client(driver.env | {"CUDA_VISIBLE_DEVICES": "2,0"}) as process:
        process.ask("cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain((ctypes.c_void_p * 1)(), 1)")
        assert driver.open_sessions() == [process.pid]
        assert driver.open_contexts() == [(process.pid, 2)]
        assert not driver.try_reset()
        driver.fault("nvmlDeviceGetPowerUsage", crash=True)
        process.send(power(0))
        assert process.wait() == -11
    assert driver.open_contexts() == []
    assert driver.try_reset()


def test_the_folder_works_after_a_move(driver, tmp_path):
    moved = driver.folder.rename(tmp_path / "elsewhere")
    driver.set(0, power_mw=123)
    with client({"LD_LIBRARY_PATH": str(moved)}) as process:
        assert process.ask(power(0)) == "123"
