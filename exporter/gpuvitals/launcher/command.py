"""Runs a command as if nothing stood between it and the caller.

The command stays in our process group, so the terminal, job control and pipelines work as they
would without us. A signal sent to us alone is passed on. One sent to the whole group or cgroup
is not, since a job often takes a second SIGINT or SIGTERM as an order to skip its checkpoint.

A shell watches only us, so after a stop signal we stop too, once the command has stopped.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import signal
import time
from collections.abc import Mapping, Sequence

FORWARDED = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_THE_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_STOPPING}
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80
_BROADCAST_SECONDS = 0.05  # Slurm and systemd signal a cgroup's processes one after another.


class Command:
    """Starts the command, or raises OSError. Threads inherit its signal mask, so make it first."""

    def __init__(self, words: Sequence[str], environ: Mapping[str, str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, the exit status is lost.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        try:
            self.pid = self._spawn(words, environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # It is a script with no #! line, which a shell would run.
            self.pid = self._spawn(["/bin/sh", "-c", 'exec "$0" "$@"', *words], environ)
        self._broadcasts = _BroadcastDetector()
        self.was_told_to_end = False

    def wait(self) -> int:
        """The exit status, or minus the signal that killed it."""
        stop_signal = None
        while (status := self._reap()) is None:
            received = signal.sigwaitinfo(FORWARDED)
            number = received.si_signo
            self.was_told_to_end |= number in _ENDING
            if _is_for_the_command(received):
                self._forward(received)
            if number in _STOPPING:
                stop_signal = number
            elif number == signal.SIGCONT:
                stop_signal = None
            # We stop only if signalled too: whoever stopped the command alone won't resume us.
            if stop_signal and self._is_stopped() and signal.SIGCONT not in signal.sigpending():
                self._stop_too(stop_signal)
                stop_signal = None
        self._broadcasts.close()
        return status

    def _forward(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        # A stop or a CONT that has been overtaken by its opposite would undo the newer signal.
        if not self._reached_it_too(received) and not _opposites(number) & signal.sigpending():
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def _is_stopped(self) -> bool:
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:  # It has just ended.
            return False

    def _stop_too(self, number: int) -> None:
        """Returns when we are resumed. The shell sees the same signal that stopped the command."""
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)  # It stays pending, and from here on a CONT cancels it.
        if self._is_stopped():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        else:
            signal.sigtimedwait({number}, 0)

    def _spawn(self, words: Sequence[str], environ: Mapping[str, str]) -> int:
        return os.posix_spawnp(
            words[0], list(words), environ, setsigmask=self._mask, setsigdef=_IGNORED_BY_PYTHON
        )

    def _reap(self) -> int | None:
        # As a container's first process, we also inherit every orphan.
        awaited = -1 if os.getpid() == 1 else self.pid
        while True:
            pid, status = os.waitpid(awaited, os.WNOHANG)
            if pid == self.pid:
                return os.waitstatus_to_exitcode(status)
            if pid == 0:
                return None

    def _reached_it_too(self, received: signal.struct_siginfo) -> bool:
        typed = received.si_code == _SI_KERNEL and received.si_signo in _FROM_THE_TERMINAL
        is_broadcast = self._broadcasts.got(received.si_signo) or typed
        return is_broadcast and os.getpgid(self.pid) == os.getpgrp()


def _is_for_the_command(received: signal.struct_siginfo) -> bool:
    """False for the kernel's news of our children, and for the SIGPIPE of a write of our own."""
    is_child_news = received.si_signo == signal.SIGCHLD and received.si_code > 0
    return not is_child_news and received.si_pid != os.getpid()


def _opposites(number: int) -> set[signal.Signals]:
    """The pending signals that the kernel discards when this one is sent."""
    if number == signal.SIGCONT:
        return _STOPPING
    return {signal.SIGCONT} if number in _STOPPING else set()


class _BroadcastDetector:
    """An idle `cat` beside the command. Nobody signals it unless they signal everyone.

    It inherits our blocked signals, so those that reach it stay pending, where /proc shows them.
    """

    def __init__(self) -> None:
        self._input, self._input_writer = os.pipe()
        self._unclaimed: set[int] = set()
        self._pid = self._spawn()

    def got(self, number: int) -> bool:
        self._unclaimed -= _opposites(number)
        deadline = time.monotonic() + _BROADCAST_SECONDS
        while self._pid is not None:
            if _pending(self._pid):  # Only a new process can have the same signal pending anew.
                used, self._pid = self._pid, self._spawn()
                self._unclaimed |= _pending(used)
                _end(used)
            elif number in self._unclaimed or time.monotonic() > deadline:
                break
            else:
                time.sleep(0.002)
        seen = number in self._unclaimed
        self._unclaimed.discard(number)
        return seen

    def close(self) -> None:
        if self._pid is not None:
            _end(self._pid)
        os.close(self._input)
        os.close(self._input_writer)

    def _spawn(self) -> int | None:
        files = [(os.POSIX_SPAWN_DUP2, self._input, fd) for fd in (0, 1, 2)]
        try:
            return os.posix_spawnp("cat", ["cat"], {}, file_actions=files)
        except OSError:  # Then only the terminal's signals are known to be broadcast.
            return None


def _pending(pid: int) -> set[int]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"ShdPnd:"):
                mask = int(line.split()[1], 16)
                return {number for number in FORWARDED if mask >> (number - 1) & 1}
    return set()


def _end(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def interrupted_within(seconds: float) -> bool:
    """Sleeps, but stops early if the user asks us to go."""
    return signal.sigtimedwait(_ENDING, seconds) is not None


def end_like(status: int) -> int:
    """Dies of the signal that killed the command, or returns the exit status to use."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's.
    with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset.
        signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    os.kill(os.getpid(), -status)
    return 128 - status  # A container's first process cannot be killed so.
