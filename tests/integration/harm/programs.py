"""Random programs of collectives, transfers, streams and graphs.

Every rank draws the same numbers, so all issue the same operations in the same order, and no
program can deadlock by itself. Each operation that moves data has a slice of one small tensor to
itself. The result therefore does not depend on the order in which streams run. Large tensors carry
no data: they are dropped as soon as they are issued, and only weigh on the peak of memory.
"""

import hashlib
import random

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.integration.nccl import gpu
from tests.support.scenario_runner import tiny_optimizer

STEPS = 20  # The probe times the first twelve, and samples the rest.
SHARE = 4  # The elements that each rank contributes.
ELEMENTS = 2**17  # The emulator copies no more than a mebibyte.


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank, self.ranks = gpu.join(eager=seed % 2 == 1), dist.get_world_size()
        self.groups = [dist.group.WORLD, dist.new_group(), self.new_pair()]
        # The emulator, unlike NCCL, does not order a replay among its communicator's other work.
        # Graphs therefore have a group of their own, and are all replayed on one stream.
        self.graph_group = dist.new_group()
        self.streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        self.initial = torch.randint(100, (ELEMENTS,)).float()  # Whole numbers add up exactly.
        self.data, self.used = self.initial.cuda(), 0
        self.outputs, self.pending, self.graphs = [], [], []
        for group in (*self.groups, self.graph_group):  # A capture cannot make a communicator.
            dist.all_reduce(self.take(), group=group)
        torch.cuda.synchronize()

    def new_pair(self):
        pairs = [dist.new_group([first, first + 1]) for first in range(0, self.ranks, 2)]
        return pairs[self.rank // 2]

    def run(self):
        """Returns a digest of all the data that moved."""
        step, runs_ahead = tiny_optimizer().step, self.random.random() < 0.5
        operations = [self.collective] * 3 + [self.temporary] * 2
        operations += [self.transfer, self.batch, self.coalesced, self.functional]
        operations += [self.compute, self.join_streams, self.wait_for_one, self.replay]
        operations += [] if runs_ahead else [self.barrier]
        captures = {self.random.randrange(1, 8), self.random.randrange(8, STEPS)}
        for number in range(STEPS):
            if number in captures:
                self.capture()
            gpu.busy(30 if runs_ahead else 3)
            for operation in self.random.choices(operations, k=12):
                with torch.cuda.stream(self.random.choice(self.streams[:1] + self.streams)):
                    operation()
            while len(self.pending) > 2:  # The others are awaited in a later step.
                self.wait_for_one()
            step()
            if not runs_ahead:
                torch.cuda.synchronize()
        self.drain()
        for graph in self.graphs:
            graph.reset()
        results = [tensor.cpu() for tensor in (self.data, *self.outputs)]
        assert not torch.equal(results[0], self.initial), "no data moved"
        return hashlib.sha256(str([result.tolist() for result in results]).encode()).hexdigest()

    def take(self, shares=1):
        self.used += shares * SHARE
        return self.data[self.used - shares * SHARE : self.used]

    def wait_now_or_later(self, wait):
        if self.random.random() < 0.4:
            wait()
        else:
            self.pending.append(wait)

    def wait_for_one(self):
        if self.pending:
            self.pending.pop(self.random.randrange(len(self.pending)))()

    def drain(self):
        while self.pending:
            self.wait_for_one()
        torch.cuda.synchronize()

    def issue(self, function, *args, group):
        work = function(*args, group=group, async_op=self.random.random() < 0.6)
        if work is not None:
            self.wait_now_or_later(work.wait)

    def collective(self):
        group = self.random.choice(self.groups)
        size, root = group.size(), dist.get_global_rank(group, self.random.randrange(2))
        share, whole = self.take(), self.take(size)
        calls = [
            (dist.all_reduce, whole),
            (dist.broadcast, whole, root),
            (dist.reduce, whole, root),
            (dist.all_gather_into_tensor, whole, share),
            (dist.reduce_scatter_tensor, share, whole),
            (dist.all_to_all_single, self.take(size), whole),
        ]
        self.issue(*self.random.choice(calls), group=group)

    def barrier(self):
        work = dist.barrier(self.random.choice(self.groups), async_op=True)
        # torch synchronises only for a barrier that is unfinished, which would vary between runs.
        torch.cuda.synchronize()
        work.wait()

    def temporary(self):
        tensor = gpu.payload(self.random.choice([2, 6, 12]))
        self.issue(dist.all_reduce, tensor, group=self.random.choice(self.groups))

    def transfer(self):
        sends, tensor = self.rank % 2 == self.random.randrange(2), self.take()
        peer, group = self.rank ^ 1, self.random.choice(self.groups)
        if self.random.random() < 0.5:
            (dist.send if sends else dist.recv)(tensor, peer, group)
        else:
            self.wait_now_or_later((dist.isend if sends else dist.irecv)(tensor, peer, group).wait)

    def batch(self):
        send = dist.P2POp(dist.isend, self.take(), (self.rank + 1) % self.ranks)
        receive = dist.P2POp(dist.irecv, self.take(), (self.rank - 1) % self.ranks)
        for work in dist.batch_isend_irecv([send, receive]):
            self.wait_now_or_later(work.wait)

    def coalesced(self):
        group = self.random.choice(self.groups)
        device = self.random.choice([None, self.data.device])  # Each takes its own path in torch.
        with dist._coalescing_manager(group, device, async_ops=True) as manager:
            for _ in range(self.random.randint(1, 3)):
                dist.all_reduce(self.take(), group=group)
        self.wait_now_or_later(manager.wait)

    def functional(self):
        name = self.random.choice(self.groups).group_name
        output = torch.ops._c10d_functional.all_reduce(self.take(), "sum", name)
        self.outputs.append(output)
        self.wait_now_or_later(lambda: functional.wait_tensor(output))

    def compute(self):
        gpu.busy(self.random.uniform(0, 3))

    def join_streams(self):
        torch.cuda.current_stream().wait_stream(self.random.choice(self.streams))

    def capture(self):
        self.drain()
        graph, group = torch.cuda.CUDAGraph(), self.graph_group
        with torch.cuda.graph(graph):
            self.compute()
            # Unlike a sum, a maximum does not grow with each replay.
            dist.all_reduce(self.take(), dist.ReduceOp.MAX, group)
            dist.all_reduce(self.take(), dist.ReduceOp.MAX, group, async_op=True).wait()
        self.graphs.append(graph)

    def replay(self):
        if self.graphs:
            with torch.cuda.stream(self.streams[0]):
                self.random.choice(self.graphs).replay()


def run(seed):
    return Program(seed).run()
