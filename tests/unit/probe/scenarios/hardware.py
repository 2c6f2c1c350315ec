"""Jobs on a real GPU."""

import contextlib
import ctypes
import json
import os
import statistics
import time
import timeit

import torch
from torch.utils.data import DataLoader

from gpuvitals.probe import watch
from gpuvitals.probe.cuda import cupti as cupti_module
from gpuvitals.probe.cuda import watch as cuda_watch
from gpuvitals.probe.page import PageWriter
from tests.support.scenario_runner import folder, main, own_page, scenario, tiny_optimizer, until

LAUNCHES = 200
NOBODY = 65534


def start(method="auto"):
    os.environ["GPUVITALS_LAUNCH_METHOD"] = method
    cuda_watch.READ_EVERY = cupti_module._LEAST_PAUSE = cupti_module.CLOSED_FOR = 0
    watch()
    return tiny_optimizer().step


def launch(tensor):
    for _ in range(LAUNCHES):
        tensor.add_(1)
    torch.cuda.synchronize()


def profile(tensor):
    """The number of kernels that torch.profiler sees, and their median launch in seconds."""
    with torch.profiler.profile() as profiler:
        launch(tensor)
    profiler.export_chrome_trace("trace.json")
    events = json.loads((folder() / "trace.json").read_text())["traceEvents"]
    kernels = sum(event.get("cat") == "kernel" for event in events)
    launches = [event["dur"] for event in events if "LaunchKernel" in event.get("name", "")]
    return kernels, statistics.median(launches) / 1e6


def launches_then_profile(method):
    step, tensor = start(method), torch.zeros(1, device="cuda")
    step()
    until(
        lambda: len(own_page().seconds("cuda_launch", method=method)) >= LAUNCHES,
        lambda: (launch(tensor), step()),
    )
    result = profile(tensor)
    step()
    return result


@scenario
def canary():
    return launches_then_profile("canary")


@scenario
def cupti():
    return launches_then_profile("cupti")


@scenario
def cpu_job():
    step = start()
    for _ in DataLoader(range(3), num_workers=1):
        step()
    time.sleep(1)
    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


@scenario
def memory():
    step, kept = start(), torch.zeros(2**20, device="cuda")
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.empty(2**42, device="cuda")
    step()
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    return uuid, torch.cuda.mem_get_info(), kept.nbytes


@scenario
def gate():
    """Seconds for a launch in each state of CUPTI, as a user other than root."""
    tensor = torch.zeros(1, device="cuda")
    timer = cupti_module.Cupti(PageWriter(str(folder() / "pages"), {"rank": 0}, 0))
    until(lambda: timer._timer)
    launch(tensor)

    def cost():
        return min(timeit.repeat(lambda: launch(tensor), number=1, repeat=300)) / LAUNCHES

    costs = {"unattached": cost()}
    with without_root():
        timer.advance(0)
        costs["active"] = cost()
        timer.advance(1)
        costs["idle"] = cost()
        timer.release()
        costs["unsubscribed"] = cost()
    return costs, profile(tensor)[0]


@contextlib.contextmanager
def without_root():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


if __name__ == "__main__":
    main()
