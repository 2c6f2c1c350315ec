"""One-process jobs that start the probe with `watch()`."""

import _thread
import atexit
import contextlib
import copy
import functools
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gpuvitals.probe import watch
from gpuvitals.probe.collectives import sampling
from tests.support.scenario_runner import (
    attachment,
    folder,
    join_group,
    main,
    own_page,
    probe_state,
    scenario,
    tiny_optimizer,
    until,
)


class Slow:
    def __init__(self, length, seconds=0.0):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


class Busy(Slow):
    """Does in a worker, or inside a fetch, everything that would make a rank report."""

    def __getitem__(self, index):
        list(DataLoader(range(2)))
        if torch.utils.data.get_worker_info():
            tiny_optimizer().step()
        return super().__getitem__(index)


def train(loader, optimizer=None):
    optimizer = optimizer or tiny_optimizer()
    for _ in loader:
        optimizer.step()


@scenario
def slow_loader():
    watch()
    watch()
    optimizer, loader, waits = tiny_optimizer(), iter(DataLoader(Slow(40, 0.03))), []
    for _ in range(40):
        began = time.monotonic()
        next(loader)
        waits.append(time.monotonic() - began)
        time.sleep(0.01)
        optimizer.step()
    assert next(loader, None) is None
    return waits


@scenario
def forked_workers():
    watch()
    optimizer = tiny_optimizer()
    optimizer.step()
    with probe_state().session.page._catalogue_lock:
        train(DataLoader(Busy(4), num_workers=2, multiprocessing_context="fork"), optimizer)


@scenario
def spawned_workers():
    from gpuvitals.probe import probed_environment

    watch()
    os.environ.update(probed_environment(os.environ))
    train(DataLoader(Busy(4, 0.3), num_workers=1, multiprocessing_context="spawn"))


class Augmented(Slow):
    def __getitem__(self, index):
        caption = f"private-{index}"
        super().__getitem__(caption)
        return random.random(), torch.rand(()).item(), gc.isenabled()


@scenario
def sampled_workers():
    def epoch(seconds):
        random.seed(0)
        torch.manual_seed(0)
        batches = list(DataLoader(Augmented(6, seconds), batch_size=None, num_workers=2))
        return batches, random.random()

    bare = epoch(0)
    watch()
    return bare, epoch(0.4)


@scenario
def loader_in_a_loader():
    watch()
    train(DataLoader(Busy(4)))


@scenario
def prefetching_thread():
    watch()
    thread = threading.Thread(target=lambda: list(DataLoader(range(4))))
    thread.start()
    thread.join()
    train(range(2))


@scenario
def child_of_a_rank():
    os.environ.update(RANK="1", WORLD_SIZE="2")
    watch()
    train(range(2))
    child = multiprocessing.get_context("fork").Process(target=train, args=(range(9),))
    child.start()
    child.join()
    return child.exitcode, own_page().header["exit"]


@scenario
def no_optimizer():
    watch()
    list(DataLoader(range(5)))


@scenario
def three_optimizers():
    watch()
    optimizers = [tiny_optimizer() for _ in range(3)]
    for _ in range(5):
        for optimizer in optimizers:
            optimizer.step()


@scenario
def optimizer_replaced():
    watch()
    first, second = tiny_optimizer(), tiny_optimizer()
    for optimizer in [first] * 3 + [second] * 5:
        optimizer.step()


@scenario
def nested_and_failing_steps():
    class Derived(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    watch()
    tiny_optimizer()
    optimizer = tiny_optimizer(Derived)
    optimizer.step()
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    optimizer.step()


@scenario
def reentered():
    watch()
    join_group()
    optimizer, interruptions = tiny_optimizer(), []
    optimizer.step()
    histogram = probe_state().session.page.series("cuda_launch", method="test")

    def interrupt(*_):
        interruptions.append(1)
        histogram.record(1000)

    gc.callbacks.append(interrupt)
    gc.set_threshold(20)
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    for _ in range(200):
        histogram.record(1000)
        dist.all_reduce(torch.ones(1))
        optimizer.step()
    signal.setitimer(signal.ITIMER_REAL, 0)
    gc.callbacks.remove(interrupt)
    return len(interruptions)


@scenario
def endless_step():
    watch()
    join_group()
    for _ in range(4096 + 640):
        dist.all_reduce(torch.ones(1))


@scenario
def system_calls():
    watch()
    join_group()
    optimizer, loader, counts = tiny_optimizer(), iter(DataLoader(range(200))), []
    for _ in range(2):
        for _ in range(100):
            dist.all_reduce(next(loader))
            optimizer.step()
        with open("/proc/thread-self/io") as io:
            counts.append(dict(line.split(": ") for line in io)["syscw"])
    return counts


@scenario
def raises():
    watch()
    train(range(2))
    raise KeyError("a secret")


@scenario
def exits_with_3():
    watch()
    train(range(2))
    sys.exit(3)


@scenario
def catches_its_exit():
    watch()
    optimizer = tiny_optimizer()
    optimizer.step()
    with contextlib.suppress(SystemExit):
        sys.exit(3)
    optimizer.step()


@scenario
def killed():
    watch()
    train(range(2))
    os.kill(os.getpid(), signal.SIGKILL)


@scenario
def disabled():
    os.environ["GPUVITALS_DISABLE"] = "1"
    watch()
    train(range(2))


@scenario
def collective_out_of_sight():
    watch()
    join_group()
    train(range(1))
    probe = probe_state()
    probe.process.parts.failed.add("progress")
    probe.process.dispatcher.release_all()
    stepped = own_page().header["progress_at"]
    dist.all_reduce(torch.ones(1))
    until(lambda: own_page().header["progress_at"] > stepped)
    return own_page().series("collective")


@scenario
def collective_out_of_sight_after_a_group_is_destroyed():
    watch()
    join_group()
    side = dist.new_group()
    for _ in range(50):
        dist.all_reduce(torch.ones(1), group=side)
    train(range(1))
    probe = probe_state()
    probe.process.parts.failed.add("progress")
    probe.process.dispatcher.release_all()
    dist.destroy_process_group(side)
    destroyed = time.monotonic_ns()
    until(lambda: own_page().header["heartbeat_at"] > destroyed + 0.6e9)
    before = own_page().header["progress_at"]
    dist.all_reduce(torch.ones(1))
    until(lambda: own_page().header["progress_at"] > before)
    return before < destroyed


@scenario
def steps_around_groups_that_come_and_go():
    """Each step has three collectives, but for one while there is no group."""
    watch()
    optimizer = tiny_optimizer()
    for attempt in range(2):
        dist.init_process_group("gloo", f"file://{folder()}/s{attempt}", rank=0, world_size=1)
        side = dist.new_group()
        for step in range(4):
            for _ in range(3):
                dist.all_reduce(torch.ones(1), group=side if step < 2 else None)
            if step == 2:
                dist.destroy_process_group(side)
            optimizer.step()
        dist.destroy_process_group()
        optimizer.step()


@scenario
def holders_of_the_groups():
    watch()
    join_group()
    table = dist.distributed_c10d._world.pg_backend_config
    before = len(gc.get_referrers(table))
    train(range(2))
    probe_state().session.end(0, None)
    return len(gc.get_referrers(table)) - before


@scenario
def leaves_without_waiting():
    def all_reduce(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        time.sleep(3 * rank)
        dist.all_reduce(tensor, async_op=True)

    def late_peer():
        all_reduce(1)
        dist.barrier()

    tensor = torch.ones(1)
    multiprocessing.get_context("fork").Process(target=late_peer).start()
    atexit._clear()  # The runner's.
    watch()
    all_reduce(0)
    atexit._run_exitfuncs()
    total = tensor.item()
    with contextlib.suppress(RuntimeError):  # The peer may be gone before this side is done.
        dist.barrier()
    return total


@scenario
def interrupted_inside_the_probe():
    """What the job catches when its signal handlers raise while the probe is at work."""

    def preempted(number, frame):
        raise TimeoutError

    watch()
    optimizer, batches, caught = tiny_optimizer(), iter(DataLoader(range(9))), []
    session = probe_state().session
    session.steps.upkeep = lambda now: signal.raise_signal(signal.SIGUSR1)
    for handler in (preempted, lambda *_: 1 / 0, signal.default_int_handler):
        signal.signal(signal.SIGUSR1, handler)
        next(batches)
        try:
            next(batches)
        except BaseException as error:
            caught.append(type(error).__name__)
    del session.steps.upkeep
    train(batches, optimizer)
    return caught


@scenario
def collects_garbage():
    """The finalizer runs inside the collector, and so lengthens its pause by a known time."""

    class Slow:
        def __del__(self):
            time.sleep(0.2)

    watch()
    train(range(1))
    gc.disable()
    began, cycle = time.monotonic_ns(), Slow()
    cycle.itself, before = cycle, probe_state().process.signals["gc"]()
    del cycle
    gc.collect()
    return before, time.monotonic_ns() - began


@scenario
def interrupted_during_a_collection():
    watch()
    train(range(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Sent from C, so that no Python code handles it before the collector's last callbacks run.
    gc.callbacks.insert(0, functools.partial(getattr, SignalAtStop()))
    try:
        gc.collect()
        time.sleep(0)
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        del gc.callbacks[0]


class SignalAtStop:
    start = None
    stop = property(functools.partial(next, map(_thread.interrupt_main, [signal.SIGINT])))


@scenario
def optimizer_in_a_full_graph():
    class Decay(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.mul_(0.5)

    watch()
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = Decay([weight], {})
    torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    return weight.item()


@scenario
def collectives_from_another_thread():
    """That thread has no frame of torch's, so nothing else shows that it may be in a kernel."""
    watch()
    join_group()
    side, optimizer = dist.new_group(), tiny_optimizer()
    helper = threading.Thread(target=lambda: side.allreduce([torch.ones(1)]).wait())
    helper.start()
    helper.join()
    dist.broadcast(torch.ones(1), 0)
    sampling.BUDGET = sampling.OPENING_STEPS = sampling.BURSTS = 0
    train(range(20), optimizer)
    is_intercepted = torch._C._dispatch_has_kernel_for_dispatch_key
    return [is_intercepted(f"c10d::{op}", "BackendSelect") for op in ("allreduce_", "broadcast_")]


@scenario
def pickled():
    watch()
    destroy = dist.destroy_process_group
    attachment().hide_from_compiler(torch._dynamo)  # As when the job imports the compiler later.
    things = (destroy, sys.exit, tiny_optimizer(), DataLoader(range(3)))
    *functions, optimizer, loader = pickle.loads(pickle.dumps(copy.deepcopy(things)))
    train(loader, optimizer)
    return functions == [dist.destroy_process_group, sys.exit]


@scenario
def uncaught():
    exits = []
    sys.excepthook = lambda *_: exits.append(own_page().header["exit"])
    watch()
    train(range(2))
    sys.excepthook(KeyError, KeyError(), None)
    return [*exits, own_page().header["exit"]]


if __name__ == "__main__":
    main()
