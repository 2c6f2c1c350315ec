"""The operators through which every caller reaches a process group."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import torch_compat
from ..formats.layout import OPS

# The operator, its name in metrics, the argument that holds the payload, and whether that is
# one rank's share of it. Sizes then follow nccl-tests.
_NUMBERED = (
    ("allreduce_", "all_reduce", 0, False),
    ("allreduce_coalesced_", "all_reduce", 0, False),
    ("allgather_", "all_gather", 1, True),
    ("_allgather_base_", "all_gather", 1, True),
    ("allgather_coalesced_", "all_gather", 1, True),
    ("allgather_into_tensor_coalesced_", "all_gather", 1, True),
    ("reduce_scatter_", "reduce_scatter", 0, True),
    ("_reduce_scatter_base_", "reduce_scatter", 0, True),
    ("reduce_scatter_tensor_coalesced_", "reduce_scatter", 0, True),
    ("broadcast_", "broadcast", 0, False),
    ("alltoall_", "all_to_all", 1, False),
    ("alltoall_base_", "all_to_all", 1, False),
    ("reduce_", "reduce", 0, False),
    ("gather_", "gather", 1, True),
    ("gather_into_tensor_", "gather", 1, True),
    ("scatter_", "scatter", 0, True),
    ("barrier", "barrier", 0, False),
)
# gloo gives these sequence numbers too, though not every rank makes them. They are intercepted
# on every step, so that those numbers can be taken out again.
_UNNUMBERED = (
    ("send", "send", 0, False),
    ("recv_", "recv", 0, False),
    ("recv_any_source_", "recv", 0, False),
    ("monitored_barrier_", "barrier", 0, False),
)


class Operator(NamedTuple):
    name: str
    op: str
    op_index: int
    payload_at: int
    payload_is_share: bool
    group_at: int
    async_at: int | None
    numbered: bool

    def is_synchronous(self, args: tuple[Any, ...]) -> bool:
        """The dispatcher leaves out trailing arguments that have their default, which is async."""
        at = self.async_at
        return at is not None and len(args) > at and not args[at]

    def size(self, tensors: Any, ranks: int) -> int:
        size = 0
        if self.op != "barrier":
            for tensor in tensors:
                size += 0 if tensor.is_sparse else tensor.nbytes
        return size * ranks if self.payload_is_share else size


def known_operators() -> list[Operator]:
    """Those of the tables above that this version of torch has."""
    found = []
    for numbered, table in ((True, _NUMBERED), (False, _UNNUMBERED)):
        for name, op, payload_at, is_share in table:
            if overload := torch_compat.operator(f"c10d::{name}"):
                names = torch_compat.argument_names(overload)
                async_at = names.index("async_op") if "async_op" in names else None
                places = (payload_at, is_share, names.index("process_group"), async_at)
                found.append(Operator(f"c10d::{name}", op, OPS.index(op), *places, numbered))
    return found
