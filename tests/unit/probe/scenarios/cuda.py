"""Jobs on the emulated GPU. Their optimizer is on the CPU, so they launch only what they say."""

import contextlib
import ctypes
import functools
import io
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gpuvitals.probe import watch
from gpuvitals.probe.cuda import cupti as cupti_module
from gpuvitals.probe.cuda import watch as cuda_watch
from tests.support import scenario_runner as runner
from tests.support.emulator import truth
from tests.support.scenario_runner import (
    folder,
    join_group,
    main,
    own_page,
    probe_state,
    tiny_optimizer,
    until,
)

MIB = 2**20
HOUR = 3600 * 10**9
KEPT_UNTIL_EXIT = []


def scenario(function):
    """Also leaves the emulator's log in the scenario's folder."""

    @functools.wraps(function)
    def logged():
        try:
            return function()
        finally:
            (folder() / "truth").write_text(json.dumps(truth.log()))

    return runner.scenario(logged)


def use_gpu(ordinal=0):
    torch.cuda.set_device(ordinal)
    torch.cuda.mem_get_info()  # In older versions of torch, choosing device 0 creates no context.


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def launch(count):
    for _ in range(count):
        torch.cuda._sleep(0)


def cupti_count(name):
    return truth.counters().get(f"cupti_{name}", 0)


def start(method="auto", every_step=True):
    """Returns a function that takes one step."""
    os.environ["GPUVITALS_LAUNCH_METHOD"] = method
    cuda_watch.READ_EVERY = 0 if every_step else 10**15
    watch()
    return tiny_optimizer().step


def repeat(step, count=3):
    for _ in range(count):
        step()


@scenario
def cpu_job():
    step = start()
    join_group()
    for batch in DataLoader(torch.ones(3, 1), num_workers=1):
        dist.all_reduce(batch)
        step()


@scenario
def no_context_yet():
    torch.cuda.init()
    repeat(start())


@scenario
def canary():
    use_gpu(ordinal=1)
    for _ in range(2):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            allocate(9000)
    allocate(100)  # Its block stays reserved, and is too small for the next.
    allocate(300)
    KEPT_UNTIL_EXIT.append(allocate(100))
    repeat(start(every_step=False), 50)
    return cupti_count("subscriptions")


@scenario
def launches_off():
    use_gpu()
    repeat(start("off"))


@scenario
def unknown_method():
    use_gpu()
    repeat(start("magic"))


@scenario
def blocking_launches():
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    use_gpu()
    repeat(start())


@scenario
def busy_gpu():
    use_gpu(ordinal=2)
    repeat(start())


@scenario
def behind_a_long_kernel():
    use_gpu()
    step = start()
    step()
    torch.cuda._sleep(HOUR)
    repeat(step)


@scenario
def failing_gpu():
    use_gpu(ordinal=3)
    repeat(start())


@scenario
def out_of_memory():
    use_gpu()
    start()()
    allocate(10**6)


def captured_graph():
    """Unlike `torch.cuda.graph`, this does not synchronise."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        launch(3)
        graph.capture_end()
    return graph


def step_until(step, check, graph=None):
    def work():
        launch(5)
        if graph is not None:
            graph.replay()
        step()

    until(lambda: check(own_page()), work)


@scenario
def cupti_windows():
    use_gpu()
    graph = captured_graph()
    before = truth.counters()["cudaLaunchKernel"]
    graph.replay()  # Older versions of torch launch kernels first, to seed the generator.
    kernels_in_a_step = 5 + truth.counters()["cudaLaunchKernel"] - before
    step = start("cupti")
    cupti_module._LEAST_PAUSE = cupti_module._LONGEST_PAUSE = 10**15
    step()
    step_until(step, lambda page: page.series("cuda_launch"), graph)
    during = cupti_count("callbacks")
    launch(5)
    step()
    return kernels_in_a_step, during, cupti_count("callbacks")


@scenario
def cupti_then_profiler():
    use_gpu()
    step = start("cupti")
    step()
    step_until(step, lambda page: page.series("cuda_launch"))
    with torch.profiler.profile() as trace:
        torch.ones(1).add(1)
    step()
    traced = any(event.name == "aten::add" for event in trace.events())
    return cupti_count("subscriptions"), cupti_count("refusals"), traced


@scenario
def profiler_then_cupti():
    use_gpu()
    step = start("cupti")
    with torch.profiler.profile():
        pass
    before = cupti_count("subscriptions")
    repeat(step)
    return cupti_count("subscriptions") - before, cupti_count("refusals")


def until_canary():
    step = start("cupti")
    step()
    step_until(step, lambda page: page.series("cuda_launch", method="canary"))


@scenario
def cupti_taken():
    use_gpu()
    callback = ctypes.CDLL(None).getpid  # As another profiler would. Nothing ever calls it.
    cupti = ctypes.CDLL("libcupti.so")
    assert cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None) == 0
    until_canary()


@scenario
def no_compiler():
    os.environ.update(CC="no-such-compiler", XDG_CACHE_HOME=str(folder()))
    use_gpu()
    until_canary()


@scenario
def no_cupti():
    # Every CUDA wheel of torch links to CUPTI, but a build from source need not.
    maps = Path("/proc/self/maps").read_text().replace("libcupti", "libother")
    cupti_module.open = lambda *args, **kwargs: io.StringIO(maps)
    use_gpu()
    until_canary()


@scenario
def cupti_with_a_loader():
    use_gpu()
    step, batches = start("cupti"), iter(DataLoader(range(10**6)))
    cupti_module._LEAST_PAUSE = cupti_module._LONGEST_PAUSE = 10**15
    next(batches)
    step()
    timer = probe_state().session.cuda._cupti
    timer._next_window = 10**30
    until(lambda: timer._timer)
    for number in range(3):
        next(batches)
        launch(5)
        if number == 0:  # The pause ends during a step, as it nearly always does.
            timer._next_window = 0
        step()


@scenario
def eager_loading():
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"
    use_gpu()
    repeat(start())


@scenario
def under_the_profiler():
    use_gpu()
    step = start()
    with torch.profiler.profile():
        repeat(step)


if __name__ == "__main__":
    main()
