"""Counts the samples and tokens that the job trains on, from the shapes of its batches."""

from __future__ import annotations

import functools
from collections import UserDict
from typing import Any

from . import torch_compat
from .formats.layout import UNKNOWN
from .process import Process

_MAX_DEPTH = 3


class Throughput:
    def __init__(self, process: Process) -> None:
        self._process, self._tensor = process, process.torch.Tensor
        self._counts = {"samples": UNKNOWN, "tokens": UNKNOWN}
        self._given: set[str] = set()  # Those that the job counts itself.
        self._training_sampler = 0
        for unit in self._counts:
            process.signals[unit] = functools.partial(self._counts.__getitem__, unit)

    def add_batch(self, iterator: Any, batch: Any) -> None:
        process, batch_sampler = self._process, torch_compat.batch_sampler(iterator)
        if not self._is_for_training(batch_sampler):
            return
        if isinstance(batch, UserDict):  # As a tokenizer returns.
            batch = batch.data
        sampler = _fields(batch_sampler)
        size = sampler.get("batch_size")
        if type(size) is int and "samples" not in self._given:
            # The last batch may be short, and the first dimension need not be the batch's.
            rows = self._rows(batch, _MAX_DEPTH)
            self._add("samples", size if rows is None else min(rows, size))
        ids: Any = batch.get("input_ids") if type(batch) is dict else None
        if type(ids) is self._tensor and "tokens" not in self._given:
            self._add("tokens", ids.numel())
        # These are Accelerate's sampler and torch's DistributedSampler.
        shards = sampler.get("num_processes") or _fields(sampler.get("sampler")).get("num_replicas")
        if type(shards) is int and not self._given:
            process.data_parallel_size = shards

    def _is_for_training(self, batch_sampler: object) -> bool:
        process = self._process
        if process.has_optimizer and not process.torch.is_grad_enabled():
            return False
        if process.activities.current != "evaluation":
            self._training_sampler = id(batch_sampler)
            return True
        # The Trainer fetches its next batches before it puts the model back into training mode.
        return batch_sampler is not None and id(batch_sampler) == self._training_sampler

    def add_given(self, unit: str, count: int, world_size: int) -> None:
        if unit not in self._given:  # This step's batches have been counted already.
            self._given.add(unit)
            count = max(count - max(self._counts[unit], 0), 0)
        self._process.data_parallel_size = world_size
        self._add(unit, count)

    def _add(self, unit: str, count: int) -> None:
        self._counts[unit] = min(max(self._counts[unit], 0) + count, 2**63 - 1)

    def _rows(self, batch: Any, depth: int) -> int | None:
        """Only built-in containers are opened, so that none of the job's code runs."""
        kind = type(batch)
        if kind is self._tensor:
            return batch.size(0) if batch.dim() else None
        if not (depth and kind in (dict, list, tuple) and batch):
            return None
        return self._rows(next(iter(batch.values())) if kind is dict else batch[0], depth - 1)


def _fields(owner: object) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})
