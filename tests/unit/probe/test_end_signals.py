"""The note that a process was told to end, and that the signal acts as it would without it."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY
from tests.support.tools import require_root, unavailable
from tests.support.waiting import eventually

FREEZER = Path("/sys/fs/cgroup/freezer")
# The probe's page and thread, without torch.
PROBED = """
import ctypes, os, signal, sys, threading, time
from gpuvitals.probe.end_signals import EndSignals
from gpuvitals.probe.formats import layout
from gpuvitals.probe.page import PageWriter

def start_probe():
    page = PageWriter(sys.argv[1], {}, time.monotonic_ns())
    page.write_note(layout.RENDEZVOUS, {"job_id": "job"})
    page.end_step(time.monotonic_ns())
    signals = EndSignals()
    signals.start()
    signals.poll(page)

    def beat():
        while True:
            page.heartbeat(time.monotonic_ns())
            signals.poll(page)
            time.sleep(0.02)

    threading.Thread(target=beat, daemon=True).start()

def ready():
    print(flush=True)
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(code):
        command = [sys.executable, "-c", PROBED + textwrap.dedent(code), tmp_path]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, start_new_session=True, text=True, **pipes))
        assert processes[-1].stdout.readline() == "\n", processes[-1].stderr.read()
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        assert process.communicate()[1] == ""


@pytest.fixture
def job(tmp_path):
    monitor = JobMonitor(Settings(page_dir=str(tmp_path)), lambda _: NOBODY)
    yield lambda: monitor.sample(()).jobs[0]
    monitor.close()


def noted(job):
    return job().ranks[0].state.end_signal


def test_sigterm_still_kills_a_rank_that_holds_the_gil_and_a_later_exporter_knows(start, job):
    process = start("""
        start_probe()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        ready()
        ctypes.PyDLL(None).sleep(600)
    """)
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
    verdict = job().view.verdict
    assert (verdict.state, verdict.ended_by) == ("cancelled", "SIGTERM")


def test_sigterm_still_kills_a_rank_whose_main_thread_waits_in_the_kernel(start):
    """Waiting for a vfork is, like waiting for NFS, a sleep that only a fatal signal ends."""
    process = start("""
        start_probe()
        libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 20)
        ready()
        top = ctypes.c_void_p(ctypes.addressof(stack) + len(stack) & ~15)
        libc.clone(libc.sleep, top, 0x4000 | signal.SIGCHLD, 600)
    """)
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_DISK_SLEEP)
    process.terminate()
    assert process.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize("order", ["handle(); start_probe()", "start_probe(); handle()"])
def test_a_jobs_own_handler_runs_and_the_signal_is_noted(start, job, order):
    process = start(f"""
        def handle():
            signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"saving\\n"))
        {order}
        ready()
        time.sleep(600)
    """)
    assert noted(job) == ""
    process.terminate()
    assert process.stdout.readline() == "saving\n"
    eventually(lambda: noted(job) == "SIGTERM")
    process.kill()
    eventually(lambda: job().view.verdict.state == "cancelled")


def test_an_ignored_signal_stays_ignored_and_an_event_loop_keeps_its_wakeups(start, job):
    process = start("""
        import asyncio
        async def main():
            asked = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, asked.set)
            start_probe()
            ready()
            await asked.wait()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        asyncio.run(main())
    """)
    process.terminate()
    process.send_signal(signal.SIGUSR1)
    assert (process.wait(60), noted(job)) == (0, "")


def test_signals_to_forked_children_are_not_the_ranks(start, job):
    start("""
        start_probe()
        for status in (-signal.SIGTERM, 7):
            if status > 0:
                signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
            if not os.fork():
                signal.raise_signal(signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == status
        time.sleep(0.1)
        ready()
        time.sleep(600)
    """)
    assert noted(job) == ""


def test_nothing_is_written_to_a_file_that_took_the_pages_descriptor(start, tmp_path):
    process = start("""
        start_probe()
        os.closerange(3, 65536)
        files = [open(f"{sys.argv[1]}/own-{n}", "w") for n in range(8)]
        time.sleep(0.5)
        ready()
        time.sleep(600)
    """)
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
    assert {path.read_text() for path in tmp_path.glob("own-*")} == {""}


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def frozen(process):
    """As by Slurm or `docker pause`, under cgroup v1."""
    require_root()
    if not FREEZER.is_dir():
        unavailable("this test needs cgroup v1")
    group = FREEZER / f"gpuvitals-test-{process.pid}"
    group.mkdir()
    try:
        (group / "cgroup.procs").write_text(str(process.pid))
        (group / "freezer.state").write_text("FROZEN")
        yield
    finally:
        (group / "freezer.state").write_text("THAWED")
        (FREEZER / "cgroup.procs").write_text(str(process.pid))
        group.rmdir()


@pytest.mark.parametrize("suspension", [stopped, frozen])
def test_a_suspension_leaves_no_trace_in_the_ranks_waits(start, job, suspension):
    process = start("start_probe(); ready(); time.sleep(600)")
    with suspension(process):
        eventually(lambda: job().view.verdict.state == "suspended", timeout=20)
        eventually(lambda: job().ranks[0].state.stopped_seconds > 1)
    after = eventually(lambda: (now := job()).view.local[0].life == "running" and now)
    rank, age = after.view.local[0], time.time() - after.ranks[0].started_at
    assert rank.idle_seconds < age - 1
    assert rank.longest_pause_seconds == 0
