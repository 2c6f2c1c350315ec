"""Counts the samples and tokens that the job trains on, from the shapes of its batches."""

from __future__ import annotations

import functools
import weakref
from collections import UserDict
from typing import Any, Callable

from . import torch_compat
from .formats.layout import UNKNOWN
from .process import Process

_DEPTHS = (1, 2, 3, 4)  # How far a batch is opened.
_MAX_COUNT = 2**63 - 1


class Throughput:
    def __init__(self, process: Process) -> None:
        self._process, self._tensor = process, process.torch.Tensor
        self._counts = {"samples": UNKNOWN, "tokens": UNKNOWN}
        self._given: set[str] = set()  # Those that the job counts itself.
        self._opened = (dict, list, tuple, self._tensor)
        self._iterator: Callable[[], object] = lambda: None  # The one that feeds the training.
        self._training_sampler = self._batch_size = 0
        for unit in self._counts:
            process.signals[unit] = functools.partial(self._counts.__getitem__, unit)

    def add_batch(self, iterator: Any, batch: Any) -> None:
        # The Trainer fetches training batches before it puts the model back into training mode.
        if iterator is not self._iterator() and not self._adopt(iterator):
            return
        if type(batch) not in self._opened and isinstance(batch, UserDict):  # From a tokenizer.
            batch = batch.data
        ids: Any = batch.get("input_ids") if type(batch) is dict else None
        if type(ids) is self._tensor and "tokens" not in self._given:
            self._add("tokens", ids.numel())
        if self._batch_size and "samples" not in self._given:
            # The last batch may be short, and the first dimension need not be the batch's.
            rows, size = self._rows(batch), self._batch_size
            self._add("samples", size if rows is None or rows > size else rows)

    def _adopt(self, iterator: Any) -> bool:
        """Whether a new iterator is for training. Its settings are read only once."""
        process, batch_sampler = self._process, torch_compat.batch_sampler(iterator)
        if process.has_optimizer and not process.torch.is_grad_enabled():
            return False
        is_next_epoch = batch_sampler is not None and id(batch_sampler) == self._training_sampler
        if process.activities.current == "evaluation" and not is_next_epoch:
            return False
        self._iterator, self._training_sampler = weakref.ref(iterator), id(batch_sampler)
        sampler = _fields(batch_sampler)
        self._batch_size = size if type(size := sampler.get("batch_size")) is int else 0
        # These are Accelerate's sampler and torch's DistributedSampler.
        shards = sampler.get("num_processes") or _fields(sampler.get("sampler")).get("num_replicas")
        if type(shards) is int and not self._given:
            process.data_parallel_size = shards
        return True

    def add_given(self, unit: str, count: int, world_size: int) -> None:
        if unit not in self._given:  # This step's batches have been counted already.
            self._given.add(unit)
            count = max(count - max(self._counts[unit], 0), 0)
        self._process.data_parallel_size = world_size
        self._add(unit, count)

    def _add(self, unit: str, count: int) -> None:
        total = count if self._counts[unit] == UNKNOWN else self._counts[unit] + count
        self._counts[unit] = total if total < _MAX_COUNT else _MAX_COUNT

    def _rows(self, batch: Any) -> int | None:
        """Only built-in containers are opened, so that none of the job's code runs."""
        for _ in _DEPTHS:
            kind = type(batch)
            if kind is self._tensor:
                shape = batch.shape
                return shape[0] if shape else None
            if kind not in self._opened or not batch:
                break
            batch = next(iter(batch.values())) if kind is dict else batch[0]
        return None


def _fields(owner: object) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})
