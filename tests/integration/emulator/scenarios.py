"""Jobs of two ranks that try the emulator itself. None of them starts the probe."""

import contextlib
import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import torch
import torch.distributed as dist

from tests.support.emulator import truth
from tests.support.scenario_runner import RANK, folder, join_group, main, scenario, until

HOUR = 3600 * 10**9


def on_gpu(values):
    return torch.tensor(values, dtype=torch.float32).cuda()


def buffer(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def connect():
    """Opens the communicators for collectives and for transfers, which blocks both hosts."""
    torch.cuda.set_device(RANK)
    join_group("nccl")
    dist.all_reduce(buffer(1))
    hand_over(buffer(1))
    torch.cuda.synchronize()
    return time.monotonic_ns()


def hand_over(tensor):
    return dist.send(tensor, 1) if RANK == 0 else dist.recv(tensor, 0)


def finished(since):
    torch.cuda.synchronize()
    return [record._asdict() for record in truth.collectives(since)]


def announce(name):
    (folder() / name).touch()


def wait_for(name):
    until((folder() / name).exists)


@scenario
def values():
    connect()
    total, gathered = on_gpu([1 + RANK, 10]), on_gpu([0, 0])
    shared, sent = on_gpu([5 + RANK]), on_gpu([7 + RANK])
    dist.all_reduce(total)
    dist.all_gather_into_tensor(gathered, on_gpu([RANK + 3]))
    dist.broadcast(shared, 1)
    hand_over(sent)
    return [tensor.tolist() for tensor in (total, gathered, shared, sent)]


@scenario
def late_rank_then_slow_wire():
    since = connect()
    if RANK == 1:
        wait_for("issued")
        torch.cuda._sleep(50_000_000)
    work = dist.all_reduce(buffer(10**6), async_op=True)
    work.wait()
    announce("issued")
    torch.cuda.synchronize()
    if RANK == 1:
        truth.set_wire_speed(100)
    dist.all_reduce(buffer(10**6))
    return {"nccl": finished(since), "waits": [wait._asdict() for wait in truth.waits(since)]}


def before_the_receiver(operation):
    """Rank 0 issues three that overfill NCCL's buffer, and only then does rank 1 begin."""
    since = connect()
    if RANK == 1:
        wait_for("issued")
    for _ in range(3):
        operation(buffer(200 << 10))
    if RANK == 0:
        until(lambda: len(truth.collectives(since)) >= 2)
        announce("issued")
    return finished(since)


@scenario
def small_sends():
    return before_the_receiver(hand_over)


@scenario
def small_broadcasts():
    return before_the_receiver(lambda tensor: dist.broadcast(tensor, 0))


@scenario
def graph():
    connect()
    tensor, captured = buffer(10**6), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(tensor)
    since = time.monotonic_ns()
    for _ in range(3):
        captured.replay()
    replayed = finished(since)
    with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.current_stream().synchronize()
    return len(replayed), [record.name for record in truth.log("capture_error")]


@scenario
def harm():
    torch.cuda.set_device(RANK)
    side = torch.cuda.Stream()
    since = time.monotonic_ns()
    buffer(32 << 20)
    torch.cuda.empty_cache()
    side.wait_stream(torch.cuda.current_stream())
    side.synchronize()
    return side.cuda_stream, [(r.kind, r.name, r.stream, r.bytes) for r in truth.log(since=since)]


@scenario
def events_without_a_context():
    torch.cuda.set_device(RANK)
    driver, reached, unreached = ctypes.CDLL("libcuda.so.1"), torch.cuda.Event(), torch.cuda.Event()
    reached.record()
    reached.synchronize()
    torch.cuda._sleep(HOUR)
    unreached.record()

    def ask():
        statuses = [driver.cuEventQuery(c_void_p(e.cuda_event)) for e in (reached, unreached)]
        context = c_void_p()
        driver.cuCtxGetCurrent(byref(context))
        return statuses, context.value

    with ThreadPoolExecutor() as pool:
        return pool.submit(ask).result()


@scenario
def illegal_address():
    torch.cuda.set_device(RANK)
    torch.cuda.synchronize()
    truth.fault(700)
    torch.cuda.synchronize()


@scenario
def identity():
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    properties = torch.cuda.get_device_properties(RANK)
    return f"GPU-{properties.uuid}", properties.total_memory


@scenario
def one_gpu_for_both():
    torch.cuda.set_device(3)
    _kept = buffer((100 + 200 * RANK) << 20)
    announce(f"allocated-{RANK}")
    wait_for(f"allocated-{1 - RANK}")
    free, total = torch.cuda.mem_get_info()
    announce(f"read-{RANK}")
    wait_for(f"read-{1 - RANK}")
    return total - free


def outlive_the_peer(seconds):
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    connect()
    if RANK == 1:
        announce("dying")
        os._exit(1)
    wait_for("dying")
    work = dist.all_reduce(buffer(1), async_op=True)
    time.sleep(seconds)
    assert not work.is_completed()
    os._exit(0)  # Destroying the group would wait for the all-reduce.


@scenario
def dead_peer_on_nvlink():
    outlive_the_peer(seconds=1)


@scenario
def dead_peer_on_sockets():
    os.environ["EMULATOR_NOTICE_DEAD_PEER"] = "1"
    outlive_the_peer(seconds=60)


if __name__ == "__main__":
    main()
