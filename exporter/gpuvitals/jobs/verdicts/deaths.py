"""How one rank ended: the cause, the words for it, and what to do."""

from __future__ import annotations

from collections.abc import Iterator

from gpuvitals.jobs.verdicts.hangs import CHECK_THE_GPU
from gpuvitals.jobs.verdicts.model import Cause
from gpuvitals.jobs.verdicts.state import RankState, Stack
from gpuvitals.jobs.verdicts.wording import location, own_frame, place

_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")
_MEMORY = {"host": "the host's memory", "gpu": "GPU memory"}


def how_it_ended(rank: RankState) -> str:
    if rank.life == "finished":
        return f"finished after {rank.steps} steps, while its peers expect more collectives"
    if rank.dead_worker:  # torch raises this from a signal handler, at whatever line runs.
        pid = f" (pid {rank.dead_worker_pid})" if rank.dead_worker_pid else ""
        return f"lost a DataLoader worker{pid}, which {rank.dead_worker}"
    if rank.life == "crashed":
        what = f"raised {rank.error}" if rank.error else "exited with an error"
        return what + _origin(rank.stack)
    if rank.error.startswith("SIG"):
        return f"was killed by {rank.error}"
    return f"ended with {rank.error}" if rank.error else "was killed"


def explain(rank: RankState) -> tuple[Cause, str, str]:
    """Returns the cause, the reason and the advice for the first rank to end."""
    reason = how_it_ended(rank)
    if rank.gpu_fault:
        return "gpu", f"{reason}, and its GPU reports {rank.gpu_fault}", CHECK_THE_GPU
    if memory := _MEMORY.get(rank.out_of_memory):
        return "oom", f"ran out of {memory}: it {reason}", _memory_advice(rank)
    return "exited", reason, _advice(rank)


def evidence(rank: RankState) -> Iterator[str]:
    yield f"it ended after {rank.steps} steps"
    if rank.memory_evidence:
        yield rank.memory_evidence


def _origin(stack: Stack) -> str:
    """The job's own line is often just the call of a trainer, so the innermost frame leads."""
    own = own_frame(stack)
    if own is None or own == stack[0]:
        return location(stack)
    if _was_passed_on(stack):
        return f" in a DataLoader worker, for the loader{location(stack)}"
    return f" in {place(stack[0])}, called from {place(own)}"


def _was_passed_on(stack: Stack) -> bool:
    """Whether a loader has raised its worker's exception again, without the worker's frames."""
    files = [frame.file for frame in stack[:2]]
    return files[0].endswith("torch/_utils.py") and files[-1].endswith("data/dataloader.py")


def _memory_advice(rank: RankState) -> str:
    if rank.out_of_memory == "gpu":
        return (
            "Use a smaller batch, activation checkpointing or sharding, and check that no other "
            "process holds memory on that GPU."
        )
    return "Ask for more memory, or use fewer DataLoader workers and a smaller prefetch_factor."


def _advice(rank: RankState) -> str:
    if rank.life == "finished":
        return "Give every rank the same number of batches, or use DistributedDataParallel.join."
    if "SIGBUS" in rank.dead_worker:
        return "Give the job a larger /dev/shm, since a worker gets SIGBUS when that is full."
    if rank.gpu_xids:
        return "Look its GPU's XID up with `gpuvitals check` on that node before you restart."
    if rank.error == "SIGKILL" or "SIGKILL" in rank.dead_worker:
        return "Find out what sent SIGKILL, in the scheduler's log and in that node's `dmesg`."
    if rank.dead_worker:
        return "Rerun with num_workers=0, so that the dataset's fault shows in the rank itself."
    if rank.error in _CRASHES:
        return "Rerun with PYTHONFAULTHANDLER=1 to see where native code crashes."
    if rank.life == "crashed":
        return f"Read the error in the log of rank {rank.rank}; other ranks' errors follow from it."
    return f"Read the end of the log of rank {rank.rank}, and the scheduler's for that node."
