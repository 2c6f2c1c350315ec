"""What the probe costs a job: per event, at start-up, in memory and in step time.

    python -m benchmarks.probe_overhead [--device emulated|cuda] [--ranks 2] [--only ddp]

Step time is compared in pairs of jobs, one with the probe and one without. The two take their
steps in turns, so that both meet the same background load. A shared machine's speed changes within
a step of many collectives, so the jobs also change turns inside such a step. Any bias in taking
turns then counts many times. `--control` shows it, by leaving the probe out of both jobs.

A long stride would leave too few timed steps to measure, so here one step in eight is timed. That
gives the cost of an ordinary step, and what timing one adds. The second is then spread over the
stride that the probe chose, from its own measured price and the step's real length.

On the emulator the step is spent on the host, so no GPU work hides any of the probe's host cost.
"""

import argparse
import array
import collections
import functools
import mmap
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

import torch
import torch._dynamo  # Any optimizer imports it; this keeps that out of each run.
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.bytecode import compile_as_pip_does
from gpuvitals import probe
from gpuvitals.probe.collectives import sampling
from gpuvitals.probe.cuda.watch import CudaWatch
from gpuvitals.probe.formats.layout import Header
from gpuvitals.probe.page import PageWriter

FORK = multiprocessing.get_context("fork")
RUN_TIMEOUT_SECONDS = 600
# Student's t at 97.5%, by degrees of freedom.
T_VALUES = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}


class Workload(NamedTuple):
    seconds: float
    small_collectives: int
    steps: int  # A multiple of the cycle, which ends after the probe's opening steps.
    pairs: int  # So many take about three minutes.


class Run(NamedTuple):
    seconds: dict[int, float]  # by step number
    own_cost: dict[int, float]  # the probe's estimate, likewise
    stride: int


WORKLOADS = {"ddp": Workload(0.05, 0, 96, 15), "many-collectives": Workload(0.25, 500, 32, 8)}
CYCLE = 8  # The last step of each is timed.
# A timed step is prepared in the step before it, and read in the one after.
AROUND_A_TIMED_STEP = (CYCLE - 1, 0, 1)
WARM_UP_STEPS = CYCLE + 1
COLLECTIVES_IN_A_TURN = 20


class CyclicSampling:
    """Times one step in each cycle, while the probe goes on choosing the stride that it would use.

    The probe's clock is stopped while the job awaits its turn, so it sees the step's real length,
    and does its periodic CUDA work as often as it would in a job that never waits.
    """

    def __init__(self):
        self.paused_nanoseconds, self.stride = 0, CYCLE

    def install(self):
        probes_choice = sampling.Sampling.times

        def times(rule, step, collectives, now, spent):
            chosen = probes_choice(rule, step, collectives, now - self.paused_nanoseconds, spent)
            timed = step % CYCLE == 0
            rule._timed_steps += timed - chosen  # The price is for each step that is really timed.
            self.stride = rule.stride
            return timed

        sampling.Sampling.times = times
        upkeep = CudaWatch.upkeep

        def upkeep_by_the_jobs_clock(watch, now):
            upkeep(watch, now - self.paused_nanoseconds)
            watch.due_at += self.paused_nanoseconds

        CudaWatch.upkeep = upkeep_by_the_jobs_clock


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


def own_cost_reader(folder):
    """A job without a page reads zeros. Unequal work between turns would bias the comparison."""
    page = next(Path(folder).glob(f"*-{os.getpid()}-*.page"), "/dev/zero")
    descriptor = os.open(page, os.O_RDONLY)
    return lambda: array.array("q", os.pread(descriptor, 256, 0))[Header.OWN_COST] / 1e9


def turns_in_a_step(collectives):
    return collectives // COLLECTIVES_IN_A_TURN + 1


def training_turns(rank, folder, options, collectives, work):
    """Yields after each turn. A unit of work is 1 ms of sleep, or a real GPU's matrix product."""
    on_gpu = options.device != "cpu"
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
        for number in range(1, collectives + 1):
            dist.all_reduce(small)
            if number % COLLECTIVES_IN_A_TURN == 0:
                if on_gpu:  # Otherwise the GPU would finish this turn's work off the clock.
                    torch.cuda.synchronize()
                yield
        if options.device == "cuda":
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
    if options.device != "cuda":  # Moving between cores adds more noise than the probe costs.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    cycle = CyclicSampling()
    if probed and not options.control:
        cycle.install()
        probe.watch()
    job = training_turns(rank, folder, options, workload.small_collectives, work)
    each_step = turns_in_a_step(workload.small_collectives)
    for _ in range(WARM_UP_STEPS * each_step):
        next(job)
    seconds, estimates = collections.defaultdict(float), collections.defaultdict(float)
    own_cost = own_cost_reader(folder)
    order, ended = random.Random(0), time.monotonic_ns()
    for number in range(WARM_UP_STEPS + 1, WARM_UP_STEPS + 1 + workload.steps):
        for turn in [turn for _ in range(each_step) for turn in order.sample((False, True), 2)]:
            estimate = own_cost()
            turns.wait()
            if turn == probed:
                began = time.monotonic_ns()
                cycle.paused_nanoseconds += began - ended
                next(job)
                ended = time.monotonic_ns()
                seconds[number] += (ended - began) / 1e9
            turns.wait()  # The bookkeeping falls into neither job's turn.
            if turn == probed:
                estimates[number] += own_cost() - estimate
    dist.barrier()
    return Run(seconds, estimates, cycle.stride)


def run_jobs(options, workload, work, *probed):
    turns = FORK.Barrier(len(probed) * options.ranks)
    jobs = [functools.partial(timed_run, options, workload, work, p, turns) for p in probed]
    return forked(*jobs, ranks=options.ranks)


def calibrate(options, workload):
    """The units of work that give the step its length."""

    def step_with(work):
        (run,) = run_jobs(options, workload._replace(steps=9), work, False)
        return statistics.median(run.seconds.values())

    step = step_with(40)
    unit = (step - step_with(0)) / 40 if options.device == "cuda" else 0.001
    return max(40 + round((workload.seconds - step) / unit), 0)


def costs(added, average):
    """What the probe adds to an ordinary step, and what timing a step adds besides."""
    ordinary, around = [], collections.defaultdict(list)
    for number, seconds in added.items():
        place = number % CYCLE
        (around[place] if place in AROUND_A_TIMED_STEP else ordinary).append(seconds)
    usual = average(ordinary)
    return usual, sum(average(values) - usual for values in around.values())


def most_timed(stride):
    """The share of steps that are timed if the job has every burst that it may."""
    in_bursts = sampling.BURSTS * sampling.BURST_STEPS / sampling.BURST_PERIOD
    return min((1 + in_bursts) / stride, 1)


def interval(values):
    """The mean, and half the width of its 95% confidence interval."""
    t = T_VALUES[max(degrees for degrees in T_VALUES if degrees < len(values))]
    return statistics.mean(values), t * statistics.stdev(values) / len(values) ** 0.5


def step_time(name, options):
    workload = WORKLOADS[name]
    work = calibrate(options, workload)
    pairs = options.pairs or workload.pairs
    steps, strides = [], []
    shares, parts = collections.defaultdict(list), collections.defaultdict(list)
    for pair in range(pairs):
        order = -1 if pair % 2 else 1
        plain, probed = run_jobs(options, workload, work, *(False, True)[::order])[::order]
        added = {number: probed.seconds[number] - plain.seconds[number] for number in plain.seconds}
        step = statistics.mean(plain.seconds.values())
        steps.append(step)
        strides.append(probed.stride)
        for measure, (usual, timing) in {
            "mean step": costs(added, statistics.mean),
            "typical step": costs(added, statistics.median),  # It ignores the scheduler's outliers.
            "the probe's estimate": costs(probed.own_cost, statistics.mean),
        }.items():
            timed = (1 / probed.stride, most_timed(probed.stride))
            parts[measure].append((usual, timing))
            shares[measure].append([(usual + timing * share) / step for share in timed])
    chosen = " or ".join(map(str, sorted(set(strides))))
    print(f"{name}: {1000 * statistics.mean(steps):.1f} ms a step, stride {chosen}, {pairs} pairs")
    for measure, rows in shares.items():
        steady, bursting = (
            "{:+.2%} ± {:.2%}".format(*interval(column)) for column in zip(*rows, strict=True)
        )
        print(f"  {measure}: {steady}; with every burst, {bursting} (95%)")
        usual, timing = (1e6 * statistics.mean(each) for each in zip(*parts[measure], strict=True))
        print(f"    {usual:.0f} µs on every step, and {timing:.0f} µs more to time one")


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
    job = training_turns(rank, folder, options, 20, 0)
    sizes = []
    for steps in (2000, 10_000):
        for _ in range(steps * turns_in_a_step(20)):
            next(job)
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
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


def run_on_emulator(options):
    """Runs this benchmark again, in the Python that has torch's CUDA build."""
    from tests.support.emulator import Emulator  # The other devices need nothing of the tests.

    paths = (Path(__file__).parents[1], Path(probe.__file__).parents[2])
    with tempfile.TemporaryDirectory() as folder:
        emulator = Emulator(Path(folder, "gpus"), options.ranks)
        environment = os.environ | emulator.job_env
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        command = [emulator.python, "-m", __spec__.name, *sys.argv[1:], "--on-emulator"]
        return subprocess.run(command, env=environment, check=False).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cpu", "emulated", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pairs", type=int, help="by default, three minutes' worth")
    parser.add_argument("--only", choices=("fixed", *WORKLOADS))
    parser.add_argument("--control", action="store_true", help="probe neither job of a pair")
    parser.add_argument("--on-emulator", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.pairs is not None and options.pairs < 2:
        parser.error("a confidence interval needs at least 2 pairs")
    if options.device == "emulated" and not options.on_emulator:
        sys.exit(run_on_emulator(options))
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
