"""Pauses that are known to take long, and so are not yet hangs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from gpuvitals.jobs.verdicts.wording import location, who

_CHECKPOINT_FILES = ("torch/serialization.py", "torch/distributed/checkpoint/", "safetensors/")
_CHECKPOINT_FUNCTION = re.compile(r"(save|write|load)_?(checkpoint|ckpt|pretrained|snapshot)", re.I)
# This matches from the start of a name, so that train_and_evaluate is not an evaluation.
_EVALUATION_FUNCTION = re.compile(
    r"_?(run_|do_)?(eval|evaluate|evaluation|validate|validation|generate|predict)(_|$)"
)
# Other files of _dynamo and _inductor are on the stack whenever compiled code runs.
_COMPILER_FILES = (
    "_dynamo/convert_frame.py",
    "_inductor/compile_fx.py",
    "_inductor/async_compile.py",
    "triton/compiler/",
    "torch/utils/cpp_extension.py",
)


class OtherRanks(NamedTuple):
    """How many of a job's ranks are not both alive and in sight, by the reason."""

    finished: int
    vanished: int
    never_seen: int

    @property
    def all_in_sight(self) -> bool:
        return not (self.vanished or self.never_seen)


def known_pause(live: Sequence[RankState], others: OtherRanks) -> str | None:
    """Says why the job may rightly make no progress for now, if a reason is known."""
    if all(map(_compile_or_checkpoint, live)):
        return f"{who(live[0])} {_compile_or_checkpoint(live[0])}"
    graph = WaitGraph(live)
    # A rank that waits in a checkpoint's collective does not explain why another stays away.
    working = [rank for rank in live if rank.rank not in graph.waiting]
    for rank in working:
        if activity := _compile_or_checkpoint(rank) or _evaluation(rank):
            return f"{who(rank)} {activity}"
    if any(rank.gpu_fault for rank in live):
        return None
    if others.finished and not graph.waiting:
        return f"other ranks have finished, and {who(live[0])} goes on{location(live[0].stack)}"
    if others.never_seen and not (others.vanished or working):
        return "every rank in sight waits, perhaps for a busy one that is out of sight"
    return None


def _compile_or_checkpoint(rank: RankState) -> str | None:
    for frame in rank.stack if rank.life == "running" else ():
        if any(part in frame.file for part in _COMPILER_FILES):
            return "is compiling"
        in_library = any(part in frame.file for part in _CHECKPOINT_FILES)
        if in_library or _CHECKPOINT_FUNCTION.search(frame.function):
            return "is saving or loading a checkpoint"
    return None


def _evaluation(rank: RankState) -> str | None:
    """An evaluation that reads no DataLoader, or spends long on a batch, shows no progress."""
    if rank.life != "running" or rank.phase == "dataloader" or rank.gpu_fault:
        return None
    evaluates = any(_EVALUATION_FUNCTION.match(frame.function) for frame in rank.stack)
    return "is evaluating" if evaluates else None
