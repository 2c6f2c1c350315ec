"""Two-rank jobs in which the ranks differ, or that put the sampling rule to work."""

import os
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gpuvitals.probe.formats import layout
from tests.support.scenario_runner import (
    RANK,
    folder,
    join_group,
    main,
    own_page,
    page_of,
    scenario,
    tiny_optimizer,
    until,
)

MANY = 40


def peer_pid():
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    return pids[1 - RANK]


def steps_of_many_collectives(optimizer, steps):
    for _ in range(steps):
        for _ in range(MANY):
            dist.all_reduce(torch.ones(1))
        optimizer.step()


def force_stride(stride):
    """However slow this machine is."""
    sampling = sys.modules["_gpuvitals_probe.collectives.sampling"]
    sampling.BUDGET, sampling.BURSTS, sampling.MAX_STRIDE = 0, 0, stride


def is_intercepted():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


def dawdle_until_peer_is_stuck(peer):
    """Returns both pages, as they stand while the peer waits for this rank."""

    def both_stalled():
        theirs, mine = page_of(peer), page_of(os.getpid())
        ahead = theirs.groups[0]["enqueued"] > mine.groups[0]["enqueued"]
        in_collective = any(frame[2] == "all_reduce" for frame in theirs.stack)
        dawdling = any(frame[2] == "dawdle_until_peer_is_stuck" for frame in mine.stack)
        caught_up = theirs.groups[0]["completed"] == mine.groups[0]["enqueued"]
        caught_up |= theirs.parts["progress"]["status"] == "off"  # An old torch cannot tell.
        return ahead and in_collective and dawdling and caught_up and (theirs, mine)

    return [{**p.groups[0], **p.header, "stack": p.stack} for p in until(both_stalled)]


@scenario
def absent_rank():
    join_group()
    peer = peer_pid()
    seen = dawdle_until_peer_is_stuck(peer) if RANK else None
    dist.all_reduce(torch.ones(5))
    return seen


@scenario
def many_collectives():
    force_stride(1024)
    join_group()
    peer, optimizer = peer_pid(), tiny_optimizer()
    steps_of_many_collectives(optimizer, 14)
    intercepted = is_intercepted()
    seen = dawdle_until_peer_is_stuck(peer) if RANK else None
    steps_of_many_collectives(optimizer, 1)
    return intercepted, seen


@scenario
def stride_cycles():
    """Also issues collectives from another thread, while the kernels come and go."""
    force_stride(2)
    join_group()
    side, optimizer = dist.new_group(), tiny_optimizer()
    steps_of_many_collectives(optimizer, 20)
    other = threading.Thread(
        target=lambda: [dist.all_reduce(torch.ones(1), group=side) for _ in range(200)]
    )
    other.start()
    steps_of_many_collectives(optimizer, 10)
    other.join()
    dist.destroy_process_group(side)


@scenario
def late_rank():
    join_group()
    optimizer, waits = tiny_optimizer(), []
    for _ in range(8):
        time.sleep(0.05 * RANK)
        began = time.monotonic_ns()
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
        for work in works:
            work.wait()
        waits.append(time.monotonic_ns() - began)
        optimizer.step()
    return waits


@scenario
def peer_dies():
    join_group()
    dist.all_reduce(torch.ones(1))
    if RANK:
        until((folder() / "done").exists)
        os._exit(3)
    (folder() / "done").touch()
    dist.all_reduce(torch.ones(1))


@scenario
def group_made_twice():
    references, tensor = [], torch.ones(1)
    for attempt in range(2):
        dist.init_process_group("gloo", f"file://{folder()}/s{attempt}", rank=RANK, world_size=2)
        references.append(weakref.ref(dist.group.WORLD))
        for _ in range(3):
            dist.all_reduce(tensor)
        dist.destroy_process_group()
    return until(lambda: all(reference() is None for reference in references))


@scenario
def too_many_groups():
    join_group()
    for _ in range(layout.MAX_GROUPS + 4):
        dist.all_reduce(torch.ones(1), group=dist.new_group())


@scenario
def batch_before_group():
    del os.environ["RANK"]
    list(DataLoader(range(1)))
    join_group()
    dist.barrier()
    until(lambda: own_page().identity["world_size"] == 2)


@scenario
def inference():
    join_group()
    if RANK == 0:
        list(DataLoader(range(3)))
    for batch in DataLoader(torch.ones(5, 1)):
        dist.all_reduce(batch)


if __name__ == "__main__":
    main()
