"""What the probe costs a job: per event, at start-up, in memory and in step time.

    python -m benchmarks.probe_overhead [--device cuda] [--ranks 2] [--pairs 20] [--only ddp]

Step time is compared in pairs of jobs, one with the probe and one without. The two take their
steps in turns, so that both meet the same background load.
"""

import argparse
import array
import collections
import functools
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch._dynamo  # Any optimizer imports it; this keeps that out of each run.
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.bytecode import compile_as_pip_does
from gpuvitals import probe
from gpuvitals.probe.collectives import sampling
from gpuvitals.probe.formats.layout import Header
from gpuvitals.probe.page import PageWriter

FORK = multiprocessing.get_context("fork")
RUN_TIMEOUT_SECONDS = 600
# Student's t at 97.5%, by degrees of freedom.
T_VALUES = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}


class Workload(NamedTuple):
    seconds: float
    small_collectives: int
    steps: int  # A multiple of the stride, so that timed steps get their true share.

    @property
    def stride(self):
        return sampling.stride_for(self.small_collectives + 1, self.seconds * 1e9)


WORKLOADS = {"ddp": Workload(0.05, 0, 128), "many-collectives": Workload(0.25, 500, 128)}
WARM_UP_STEPS = sampling.REVIEW_EVERY


def forked(*jobs, ranks=1):
    """Runs each `job(rank, folder)` in children, all at once. Returns what each rank 0 returned."""
    results = FORK.Queue()

    def child(index, rank, folder):
        os.environ["GPUVITALS_PAGE_DIR"] = folder
        result = jobs[index](rank, folder)
        if rank == 0:
            results.put((index, result))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        folders = [tempfile.mkdtemp(dir=parent) for _ in jobs]
        children = [
            FORK.Process(target=child, args=(index, rank, folder), daemon=True)
            for index, folder in enumerate(folders)
            for rank in range(ranks)
        ]
        for process in children:
            process.start()
        found = dict(results.get(timeout=RUN_TIMEOUT_SECONDS) for _ in jobs)
        for process in children:
            process.join()
    return [found[index] for index in range(len(jobs))]


def own_cost(folder):
    pages = list(Path(folder).glob(f"*-{os.getpid()}-*.page"))
    return array.array("q", pages[0].read_bytes()[:256])[Header.OWN_COST] / 1e9 if pages else 0


def training_steps(rank, folder, options, collectives, work):
    """Yields after each step. A unit of work is 1 ms of sleep, or a matrix product on a GPU."""
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
        matrix = torch.ones(2048, 2048, device=device)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=options.ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    small = torch.zeros(16, device=device)
    for batch in DataLoader(torch.ones(1, 64).expand(10**6, 64), batch_size=4):
        loss = model(batch.to(device)).sum()
        for _ in range(collectives):
            dist.all_reduce(small)
        if on_gpu:
            for _ in range(work):
                matrix @ matrix
        else:
            time.sleep(work / 1000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        yield


def timed_run(options, workload, work, probed, turns, rank, folder):
    """Each step's seconds by its number, and the probe's estimate of its cost in a step."""
    if probed:
        # Waiting for the other job would make the steps look longer to the probe than they are.
        stride = workload.stride
        sampling.stride_for, sampling.OPENING_STEPS = lambda *_: stride, 0
        probe.watch()
    steps = training_steps(rank, folder, options, workload.small_collectives, work)
    for _ in range(WARM_UP_STEPS):
        next(steps)
    estimate, durations = own_cost(folder), {}
    order = random.Random(0)
    for number in range(WARM_UP_STEPS + 1, WARM_UP_STEPS + 1 + workload.steps):
        for turn in order.sample((False, True), 2):
            turns.wait()
            if turn == probed:
                began = time.perf_counter()
                next(steps)
                durations[number] = time.perf_counter() - began
    turns.wait()
    dist.barrier()
    return durations, (own_cost(folder) - estimate) / workload.steps


def run_jobs(options, workload, work, *probed):
    turns = FORK.Barrier(len(probed) * options.ranks)
    jobs = [functools.partial(timed_run, options, workload, work, p, turns) for p in probed]
    return forked(*jobs, ranks=options.ranks)


def calibrate(options, workload):
    """The units of work that give the step its length."""

    def step_with(work):
        ((durations, _),) = run_jobs(options, workload._replace(steps=9), work, False)
        return statistics.median(durations.values())

    step = step_with(40)
    unit = (step - step_with(0)) / 40 if options.device == "cuda" else 0.001
    return max(40 + round((workload.seconds - step) / unit), 0)


def typical(added, stride):
    """A mean that ignores the scheduler's outliers, but not the probe's dearer steps.

    A timed step, the one before it and the rest each count as the median of their kind.
    """
    kinds = collections.defaultdict(list)
    for number, seconds in added.items():
        kinds[min((number + 1) % stride, 2)].append(seconds)
    return sum(statistics.median(kind) * len(kind) for kind in kinds.values()) / len(added)


def interval(values):
    """The mean, and half the width of its 95% confidence interval."""
    t = T_VALUES[max(degrees for degrees in T_VALUES if degrees < len(values))]
    return statistics.mean(values), t * statistics.stdev(values) / len(values) ** 0.5


def step_time(name, options):
    workload = WORKLOADS[name]
    work = calibrate(options, workload)
    steps, shares = [], collections.defaultdict(list)
    for pair in range(options.pairs):
        order = -1 if pair % 2 else 1
        results = run_jobs(options, workload, work, *(False, True)[::order])[::order]
        (plain, _), (probed, estimate) = results
        added = {number: probed[number] - plain[number] for number in plain}
        step = statistics.mean(plain.values())
        steps.append(step)
        shares["mean step"].append(statistics.mean(added.values()) / step)
        shares["typical step"].append(typical(added, workload.stride) / step)
        shares["the probe's estimate"].append(estimate / step)
    print(f"{name}: {1000 * statistics.mean(steps):.1f} ms a step, stride {workload.stride}")
    for measure, values in shares.items():
        mean, margin = interval(values)
        print(f"  {measure}: {mean:+.2%} ± {margin:.2%} (95%, {options.pairs} pairs)")


def record_cost(rank, folder):
    histogram = PageWriter(folder, {}, 0).series("step")
    timer = timeit.Timer("record(1234567)", globals={"record": histogram.record})
    return statistics.median(timer.repeat(21, 50_000)) / 50_000


def attach_cost(rank, folder):
    """Seconds from nothing to a page with one batch on it, less the batch."""
    loader = DataLoader(range(1))
    list(loader)
    began = time.perf_counter()
    probe.watch()
    list(loader)
    return time.perf_counter() - began


def interpreter_cost():
    def start(environ):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", ""], env=environ, check=True)
        return time.perf_counter() - began

    probed = probe.probed_environment(os.environ)
    return statistics.median(start(probed) - start(os.environ) for _ in range(21))


def memory_growth(options, rank, folder):
    probe.watch()
    steps = training_steps(rank, folder, options, 20, 0)
    sizes = []
    for count in (2000, 10_000):
        for _ in range(count):
            next(steps)
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def fixed_costs(options):
    print(f"record an event: {1e6 * forked(record_cost)[0]:.2f} µs")
    attach = statistics.median(forked(attach_cost)[0] for _ in range(11))
    print(
        f"start-up: {1000 * interpreter_cost():.1f} ms in Python, {1000 * attach:.1f} ms in torch"
    )
    alone = argparse.Namespace(device=options.device, ranks=1)
    (growth,) = forked(functools.partial(memory_growth, alone))
    print(f"memory: {growth / 1024:+.0f} KiB over 10,000 steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--only", choices=("fixed", *WORKLOADS))
    options = parser.parse_args()
    if options.pairs < 2:
        parser.error("a confidence interval needs at least 2 pairs")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The other check spoils CUDA for forks.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    compile_as_pip_does()
    print(f"torch {torch.__version__}, {options.device}, {options.ranks} ranks")
    if options.only in (None, "fixed"):
        fixed_costs(options)
    for name in WORKLOADS:
        if options.only in (None, name):
            step_time(name, options)
    print(f"load average: {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
