"""Two-rank NCCL jobs in which rank 1 is late by a known time. They report what the probe said."""

import os
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.utils.data import DataLoader

from gpuvitals.probe import step_parts, watch
from gpuvitals.probe.collectives import operators, sampling
from tests.integration.nccl import gpu
from tests.integration.nccl.gpu import busy, payload
from tests.integration.nccl.models import ddp_model, layers
from tests.support.scenario_runner import (
    RANK,
    join_group,
    main,
    own_page,
    probe_state,
    scenario,
    tiny_optimizer,
    until,
)

LATE_MS, WIRE_MS = 40, 10
PEER = 1 - RANK


def start(**options):
    sampling.BURST_STEPS = 10**6  # Every step is timed.
    watch()
    gpu.join(**options)
    return tiny_optimizer().step


def totals(group):
    series = [s for s in own_page().all_series if s.get("group") == group]
    return [sum(s[field] for s in series) for field in ("count", "sum", "timed_bytes")]


class Bench:
    """Measures one step while the GPU is behind the host, so that no load can stretch it."""

    def __init__(self, **options):
        self.step = start(**options)
        self._flag = torch.zeros(1, device="cuda")
        dist.all_reduce(self._flag)  # The default group takes the first slot.
        self._control = dist.new_group()
        dist.all_reduce(self._flag, group=self._control)

    def measure(self, body, late=lambda: busy(LATE_MS * RANK)):
        body()  # The first call may have to connect.
        for backlog in (50, 250, 1000, 5000):
            torch.cuda.synchronize()
            self.step()
            before, reached = totals(0), torch.cuda.Event()
            busy(backlog)
            reached.record()
            dist.all_reduce(self._flag, group=self._control)  # Both GPUs start the step together.
            self.step()
            late()
            body()
            self.step()
            caught_up = torch.tensor([float(reached.query())], device="cuda")
            dist.all_reduce(caught_up, group=self._control)
            caught_up = caught_up.item()
            torch.cuda.synchronize()
            self.step()
            if not caught_up:
                page = own_page()
                count, nanoseconds, size = (b - a for a, b in zip(before, totals(0), strict=True))
                step = page.timed_steps.get(page.header["steps"] - 1)
                return {"count": count, "ms": nanoseconds / 1e6, "bytes": size, "step": step}
        raise TimeoutError("the host never got ahead of its GPU")


def collectives(whole, half, other):
    """Each moves `whole`. They take the `async_op` argument."""
    calls = {
        "all_reduce": lambda **how: dist.all_reduce(whole, **how),
        "all_gather": lambda **how: dist.all_gather_into_tensor(whole, half, **how),
        "reduce_scatter": lambda **how: dist.reduce_scatter_tensor(half, whole, **how),
        "broadcast": lambda **how: dist.broadcast(whole, 1, **how),
        "reduce": lambda **how: dist.reduce(whole, 0, **how),
        "all_to_all": lambda **how: dist.all_to_all_single(other, whole, **how),
        "uneven_all_gather": lambda **how: dist.all_gather(
            parts := list(whole.split([1_000_000, 1_500_000])), parts[RANK], **how
        ),
        "gather": lambda **how: dist.gather(whole, None if RANK else [other] * 2, 0, **how),
    }
    if hasattr(dist, "gather_single"):
        both = payload(2 * WIRE_MS)
        calls["gather_single"] = lambda **how: dist.gather_single(
            whole, None if RANK else both, dst=0, **how
        )
    return calls


def coalesced(tensors, device, async_ops):
    with dist._coalescing_manager(device=device, async_ops=async_ops) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()


def exchange(outgoing, incoming):
    operations = [dist.P2POp(dist.isend, outgoing, PEER), dist.P2POp(dist.irecv, incoming, PEER)]
    for work in dist.batch_isend_irecv(operations[:: 1 - 2 * RANK]):
        work.wait()


def on_a_side_stream(tensor, stream, beside_ms):
    """As FSDP does."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        dist.all_reduce(tensor)
    busy(beside_ms)
    torch.cuda.current_stream().wait_stream(stream)


def beside_compute(tensor, beside_ms):
    work = dist.all_reduce(tensor, async_op=True)
    busy(beside_ms)
    work.wait()


@scenario
def every_way_to_wait():
    bench, side, cuda = Bench(), torch.cuda.Stream(), torch.device("cuda")
    whole, half, other = payload(WIRE_MS), payload(WIRE_MS / 2), payload(WIRE_MS)
    bodies = {}
    for name, call in collectives(whole, half, other).items():
        bodies[name] = call
        bodies[f"async_{name}"] = lambda call=call: call(async_op=True).wait()
    bodies |= {
        "coalesced": lambda: coalesced(whole.chunk(2), None, True),
        "coalesced_on_device": lambda: coalesced(whole.chunk(2), cuda, True),
        "coalesced_on_device_sync": lambda: coalesced(whole.chunk(2), cuda, False),
        "functional": lambda: functional.wait_tensor(
            functional.all_reduce(whole, "sum", dist.group.WORLD)
        ),
        "send_and_receive": lambda: (dist.send if RANK else dist.recv)(whole, PEER),
        "batched_transfers": lambda: exchange(whole, other),
        "side_stream": lambda: on_a_side_stream(whole, side, 0),
        "side_stream_hidden": lambda: on_a_side_stream(whole, side, 100),
        "side_stream_half_hidden": lambda: on_a_side_stream(whole, side, 30),
        "hidden": lambda: beside_compute(whole, 100),
        "half_hidden": lambda: beside_compute(whole, 30),
        "by_its_future": lambda: dist.all_reduce(whole, async_op=True).get_future().wait(),
        "partly_by_its_future": lambda: (bodies["by_its_future"](), dist.all_reduce(half)),
    }
    return {name: bench.measure(body) for name, body in bodies.items()}


@scenario
def barriers():
    step = start()
    for async_op in (False, True) * 4:
        busy(150 + LATE_MS * RANK)
        work = dist.barrier(async_op=async_op)
        if work:
            work.wait()
        step()
    torch.cuda.synchronize()


def ddp_step(checkpointed=False, **variables):
    os.environ.update(variables)
    bench = Bench()
    model, batch = ddp_model(240, checkpointed), torch.zeros(4, 1024, device="cuda")
    batch.requires_grad_(checkpointed)
    for _ in range(4):
        model(batch).sum().backward()
    return bench.measure(lambda: model(batch).sum().backward())


@scenario
def ddp():
    return ddp_step()


@scenario
def ddp_with_reentrant_checkpoints():
    return ddp_step(checkpointed=True)


@scenario
def ddp_with_one_work_queue():
    return ddp_step(CUDA_DEVICE_MAX_CONNECTIONS="1")


@scenario
def ddp_among_many_collectives():
    step, small = start(), payload(0.001)
    model, batch = ddp_model(4), torch.zeros(4, 1024, device="cuda")
    for _ in range(5):
        for _ in range(100):
            dist.all_reduce(small)
        model(batch).sum().backward()
        step()
    torch.cuda.synchronize()
    return True


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.1)
        return index


@scenario
def loader_beside_the_gpu():
    """The GPU has work during the first five fetches, and none during the rest."""
    step, flag = start(), payload(0.001)
    dist.all_reduce(flag)
    batches = iter(DataLoader(SlowData()))
    step()
    busy(3000)
    for number in range(10):
        if number == 5:
            torch.cuda.synchronize()
        next(batches)
        dist.all_reduce(flag)
        step()
    torch.cuda.synchronize()


@scenario
def host_far_ahead():
    step, flag = start(), payload(0.001)
    dist.all_reduce(flag)
    step()
    busy(3000)
    for _ in range(140):
        busy(2)
        dist.all_reduce(flag)
        step()
    unfinished = own_page().header["timed_steps"]
    torch.cuda.synchronize()
    return unfinished


@scenario
def thousands_of_collectives():
    step, flag = start(), payload(0.001)
    for _ in range(3):
        for _ in range(4200):
            dist.all_reduce(flag)
        step()
    torch.cuda.synchronize()


@scenario
def many_groups():
    step, flag = start(), payload(0.001)
    groups = [dist.new_group() for _ in range(13 if not gpu.on_emulator else 64)]
    for _ in range(3):
        for group in groups:
            dist.all_reduce(flag, group=group)
            dist.broadcast(flag, 0, group=group)
        step()
    torch.cuda.synchronize()
    return len(groups)


@scenario
def graph_with_an_optimizer():
    step, tensor = start(), torch.ones(4).cuda()
    dist.all_reduce(tensor)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        busy(5)
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        step()
        time.sleep(0.6)  # The probe's thread runs too.
    for _ in range(5):
        graph.replay()
    torch.cuda.synchronize()
    return tensor[0].item()


@scenario
def optimizer_inside_backward():
    start()
    flag, layers = payload(0.001), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
    threads = set()

    def step_now(parameter):
        threads.add(threading.get_ident())
        optimizers[parameter].step()

    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in layers.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step_now)
    for batch in DataLoader(torch.ones(6, 4)):
        dist.all_reduce(flag)
        layers(batch.cuda()).sum().backward()
    torch.cuda.synchronize()
    until(lambda: any(frame[2] == "optimizer_inside_backward" for frame in own_page().stack))
    return threading.get_ident() in threads


@scenario
def progress_of_a_blocked_host():
    """Rank 0 issues three collectives that rank 1 holds up, and reads its own page."""
    start()
    small, large = payload(0.001), payload(1)
    dist.all_reduce(small)
    seen = None
    if RANK:
        until(lambda: os.path.exists("seen"))
    for tensor in (large, small, small):
        dist.all_reduce(tensor)
    if not RANK:
        until(lambda: own_page().groups[0]["oldest_number"] == 2)
        until(lambda: own_page().header["blocked_since"])
        seen = own_page().groups[0]
        open("seen", "w").close()
    torch.cuda.synchronize()
    until(lambda: own_page().groups[0]["pending"] == own_page().header["blocked_since"] == 0)
    return seen


@scenario
def barrier_before_the_device_is_chosen():
    if torch.cuda.device_count() < 2:
        return
    sampling.BURST_STEPS = 10**6
    watch()
    join_group("nccl")
    dist.barrier()
    torch.cuda.set_device(RANK)
    step, flag = tiny_optimizer().step, payload(0.001)
    for _ in range(6):
        dist.all_reduce(flag)
        step()
    torch.cuda.synchronize()


@scenario
def replay_in_compiled_code():
    """Returns the frames that were compiled. One of ours among them would be compiled often."""
    step, tensor, graph = start(), payload(0.001), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        busy(1)

    @torch.compile(backend="eager")
    def replay(tensor):
        tensor = tensor + 1
        graph.replay()
        return tensor + 1

    for _ in range(20):
        replay(tensor)
    return torch._dynamo.utils.counters["frames"]["total"]


@scenario
def two_backends():
    start(backend="cpu:gloo,cuda:nccl")
    for _ in range(3):
        dist.all_reduce(payload(0.001))
    dist.all_reduce(torch.ones(1))
    torch.cuda.synchronize()
    until(lambda: own_page().groups[0]["completed"] == 3)


@scenario
def wrapped_for_debugging():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    start()
    dist.all_reduce(payload(0.001))
    torch.cuda.synchronize()
    until(lambda: own_page().groups[0]["completed"] == 1)


@scenario
def unknown_operators():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    known = {operator.name for operator in operators.known_operators()}
    waits = [name for name in torch._C._dispatch_get_all_op_names() if "c10d" in name]
    return sorted(names - known), sorted(name for name in waits if "wait" in name)


@scenario
def parts_of_a_step():
    """The host issues each step in a moment, long before the GPU gets to it."""
    start()
    step_parts._MARK_EVERY = 0
    model = layers(180)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    dist.all_reduce(torch.ones(1, device="cuda"))

    def totals_after(steps):
        for _ in range(steps):
            model(torch.ones(1, 1024, device="cuda")).sum().backward()
            busy(20)
            optimizer.step()
        torch.cuda.synchronize()
        return [probe_state().process.signals[part]() for part in step_parts.PARTS]

    totals_after(2)
    before = totals_after(4)
    totals_after(1)
    return [new - old for new, old in zip(totals_after(3), before, strict=True)]


if __name__ == "__main__":
    main()
