"""Jobs whose probe is in trouble. Each must give the same result as `unprobed`."""

import errno
import os
import socket
import sys
import threading
import warnings

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gpuvitals.probe import session, steps, watch
from gpuvitals.probe.collectives import call, flight_recorder, sampling, timer, tracker
from gpuvitals.probe.page import PageWriter
from tests.support.scenario_runner import folder, join_group, main, own_page, scenario, until


def job(distributed=True):
    warnings.simplefilter("error", RuntimeWarning)
    if distributed:
        join_group()
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(torch.rand(5, 2)):
        if distributed:
            dist.all_reduce(batch)
        model(batch).sum().backward()
        optimizer.step()
    return model.weight.sum().item().hex()


def probed_job():
    watch()
    return job()


def bug(*_):
    raise ZeroDivisionError("a bug")


def broken(owner, name):
    def run():
        setattr(owner, name, bug)
        return probed_job()

    run.__name__ = f"bug_in_{name.strip('_')}"
    scenario(run)


@scenario
def unprobed():
    return job()


broken(PageWriter, "count_step")
broken(PageWriter, "record_step")
broken(PageWriter, "_write_header")
broken(steps.Steps, "loader_entered")
broken(steps.Steps, "loader_left")
broken(tracker.Collectives, "begin")
broken(tracker.Collectives, "open_step")
broken(tracker.Collectives, "issued")
broken(timer.Timer, "open_wait")
broken(timer.Timer, "close_wait")
broken(call.HostCall, "end")
broken(flight_recorder.FlightRecorderReader, "poll")
broken(session.Session, "_join_rendezvous")


@scenario
def failed_kernels_leave():
    tracker.Collectives.begin = bug
    probed_job()
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


@scenario
def no_optimizer_hooks():
    del sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
    return probed_job()


@scenario
def no_redispatch():
    del torch._ops.OpOverload.redispatch
    return probed_job()


@scenario
def no_sequence_numbers():
    del dist.ProcessGroup._get_sequence_number_for_group
    return probed_job()


@scenario
def no_flight_recorder():
    vars(torch._C._distributed_c10d).pop("_dump_fr_trace", None)
    return probed_job()


@scenario
def no_flight_recorder_and_untimed_steps():
    vars(torch._C._distributed_c10d).pop("_dump_fr_trace", None)
    sampling.BUDGET = sampling.OPENING_STEPS = sampling.BURST_STEPS = 0
    sampling.REVIEW_EVERY = 2
    return probed_job()


@scenario
def folder_is_a_file():
    (folder() / "pages").touch()
    return probed_job()


@scenario
def folder_is_read_only():
    os.environ["GPUVITALS_PAGE_DIR"] = "/proc/self/fdinfo"  # Even for root.
    return probed_job()


@scenario
def folder_is_full():
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.posix_fallocate = full
    return probed_job()


@scenario
def folder_never_answers():
    session.PAGE_TIMEOUT_SECONDS = 0.1
    os.posix_fallocate = lambda *_: threading.Event().wait()
    return probed_job()


@scenario
def folder_vanishes():
    watch()
    list(DataLoader([1], generator=torch.Generator()))
    for page in (folder() / "pages").iterdir():
        page.unlink()
    (folder() / "pages").rmdir()
    return job()


@scenario
def store_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = str(mute.getsockname()[1])
        os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        watch()
        result = job(distributed=False)
        until(lambda: own_page().header["heartbeat_at"] > own_page().header["progress_at"])
        return result


if __name__ == "__main__":
    main()
