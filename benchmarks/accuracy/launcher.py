"""Starts a job for each line of its input, and ends it as torchrun would.

It runs in the Python that has the backend's torch. Ranks are forked from it, since importing
torch in each would take more CPU than the runs themselves.
"""

import gc
import json
import multiprocessing
import os
import pickle
import resource
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401 (optimizers import it, which takes seconds in each rank)

from benchmarks.accuracy import network
from benchmarks.accuracy.ledger import Ledger
from benchmarks.accuracy.losses.scenarios import LossScenario
from benchmarks.accuracy.losses.workload import LossRank
from benchmarks.accuracy.workload import Rank, run_rank

_POLL_SECONDS = 0.1  # As torchrun.
_GRACE_SECONDS = 3  # From SIGTERM to SIGKILL. torchrun gives 30.
_fork = multiprocessing.get_context("fork")


def run_job(plan, folder, log_path):
    launcher = os.getppid()
    network.isolate()
    with open(log_path, "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # NCCL's watchdog ends a rank by aborting.
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME="lo",
        GPUVITALS_PAGE_DIR=str(folder / "pages"),
        TORCH_FR_DUMP_TEMP_FILE=str(folder / "trace-"),
        # After a timeout torch sleeps for four times this, which is a minute by default.
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500",
    )
    ledger = Ledger.open(folder)
    kind = LossRank if isinstance(plan, LossScenario) else Rank
    ranks = [
        _fork.Process(target=run_rank, args=(kind, plan, rank, ledger))
        for rank in range(plan.world_size)
    ]
    for rank in ranks:
        rank.start()
    kill_at = None
    while any(rank.is_alive() for rank in ranks):
        if kill_at is None and any(rank.exitcode for rank in ranks):
            kill_at = time.monotonic() + _GRACE_SECONDS
            for rank in ranks:
                rank.terminate()
        abandoned = ledger.stop_requested or os.getppid() != launcher
        if abandoned or (kill_at and time.monotonic() > kill_at):
            for rank in ranks:
                rank.kill()
        time.sleep(_POLL_SECONDS)
    ledger.ended = True


def main():
    gc.freeze()  # A collection in a rank would otherwise copy every page of torch's objects.
    print("ready", flush=True)
    for line in sys.stdin:
        folder, log_path = json.loads(line)
        arguments = (pickle.loads(Path(folder, "plan").read_bytes()), Path(folder), log_path)
        _fork.Process(target=run_job, args=arguments).start()
    os._exit(0)  # Any job that is left sees that its parent has gone, and ends.


if __name__ == "__main__":
    main()
