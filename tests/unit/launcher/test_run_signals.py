"""`gpuvitals run` passes signals on, and takes part in job control."""

import os
import pty
import signal
import sys

import psutil
import pytest

from tests.support.exporter import GPUVITALS
from tests.support.waiting import eventually

RUN = (*GPUVITALS, "run", "--no-serve", "--quiet", "--")
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Prints the number of each signal that arrives, and 0 once none has for a long while.
LISTENER = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while received := signal.sigtimedwait(signal.valid_signals(), 20):
    print(received.si_signo, flush=True)
print(0)
"""
READER = ("sh", "-c", "echo $$; read status; exit $status")


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@pytest.mark.slow
@pytest.mark.parametrize("senders", [(os.kill,), (os.killpg, os.kill)], ids=["alone", "group"])
def test_every_signal_that_can_be_caught_arrives_once(spawn, senders):
    process = spawn(*RUN, sys.executable, "-c", LISTENER)
    assert process.stdout.readline() == "ready\n"
    # `run` takes lower numbers first, so the highest shows that it has dealt with the others.
    *numbers, last = CATCHABLE
    eventually(lambda: len(psutil.Process(process.pid).children()) == 2)
    for number in numbers:
        for send in senders:
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
            os.kill(process.pid, last)
            assert int(process.stdout.readline()) == last


@pytest.fixture
def job(spawn):
    """The pids of `run` and its command, as a shell's foreground job, and that shell."""
    shell = f"""
import os, signal, subprocess, sys
signal.signal(signal.SIGHUP, lambda *_: os.killpg(job.pid, signal.SIGKILL))
os.close(os.open(os.ttyname(2), os.O_RDWR))  # Makes it the controlling terminal.
job = subprocess.Popen({[*RUN, *READER]}, preexec_fn=os.setpgrp)
os.tcsetpgrp(2, job.pid)
while os.WIFSTOPPED(status := os.waitpid(job.pid, os.WUNTRACED)[1]):
    print(signal.Signals(os.WSTOPSIG(status)).name, flush=True)
print("exit", os.waitstatus_to_exitcode(status), flush=True)
"""
    keyboard, terminal = pty.openpty()
    process = spawn(sys.executable, "-c", shell, stderr=terminal)
    process.command = int(process.stdout.readline())
    process.run, process.keyboard = psutil.Process(process.command).ppid(), keyboard
    eventually(lambda: len(psutil.Process(process.run).children()) == 2)
    yield process
    process.send_signal(signal.SIGHUP)
    process.wait(60)
    os.close(keyboard)
    os.close(terminal)


def finish(job):
    print(7, file=job.stdin, flush=True)
    return job.stdout.readline()


@pytest.mark.parametrize("name", ["SIGTSTP", "SIGTTIN", "SIGTTOU"])
def test_a_stop_sent_to_run_stops_both_and_cont_resumes_both(job, name):
    for _ in range(2):
        os.kill(job.run, getattr(signal, name))
        assert job.stdout.readline() == f"{name}\n"
        assert is_stopped(job.command)
        os.kill(job.run, signal.SIGCONT)
        eventually(lambda: not is_stopped(job.command))
    assert finish(job) == "exit 7\n"


def test_ctrl_z_gives_the_shell_its_prompt_and_fg_resumes_the_job(job):
    for _ in range(2):
        os.write(job.keyboard, b"\x1a")
        assert job.stdout.readline() == "SIGTSTP\n"
        eventually(lambda: is_stopped(job.command))
        os.killpg(job.run, signal.SIGCONT)
    assert finish(job) == "exit 7\n"


def test_a_command_that_is_stopped_and_resumed_alone_does_not_leave_run_stopped(job):
    os.kill(job.command, signal.SIGTSTP)
    eventually(lambda: is_stopped(job.command))
    os.kill(job.command, signal.SIGCONT)
    assert finish(job) == "exit 7\n"
