"""A child process that calls the driver, so that a hang or a crash there stays there."""

import marshal
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from gpuvitals.devices import reasons
from gpuvitals.devices.channel import HEADER_BYTES, MAIN_SLOT, SLOT_BYTES, SLOTS, Message, frame
from gpuvitals.devices.model import SourceState
from gpuvitals.util.syscalls import memfd_create

# Starting Python is not a driver call, and on a busy node it can outlast --sample.timeout.
_START_LIMIT = 30.0
# The most that a child's first request may take. It includes starting the driver.
_LONGEST_FIRST_REQUEST = 120.0
_LONGEST_BACKOFF = 30.0
# A child that is blocked in the kernel survives SIGKILL. Past this many, no more are started.
_MAX_UNREAPED = 2

_BOOT = (
    "import sys; _, module, channel, slots, *sys.path[:] = sys.argv; "
    "from gpuvitals.devices.channel import run_child; run_child(module, int(channel), int(slots))"
)


class Child:
    """A process that runs `module.serve`, with at most one request outstanding.

    Its first request may take `grace` seconds, where that is more than the usual timeout.
    """

    def __init__(self, module: str, env: Mapping[str, str] | None, grace: float) -> None:
        self._socket, theirs = socket.socketpair()
        self._call_slots = os.fdopen(memfd_create("gpuvitals-calls"), "r+b", buffering=0)
        self._call_slots.truncate(SLOTS * SLOT_BYTES)
        fds = (theirs.fileno(), self._call_slots.fileno())
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        arguments = (module, *map(str, fds), *sys.path, package_root)
        with theirs:
            self.process = subprocess.Popen(
                # -S saves start-up time and memory, and keeps a job's sitecustomize out.
                # -X saves the memory of the columns that only a traceback would show.
                [sys.executable, "-S", "-X", "no_debug_ranges", "-c", _BOOT, *arguments],
                env={**os.environ, **(env or {})},
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._socket.setblocking(False)
        self._buffer = bytearray()
        self._started = False
        self._waiting_since = time.monotonic()
        self._error: str | None = None
        self._grace = grace
        self._first_took: float | None = None
        self.awaited = False
        self.ended = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def ask(self, *request: object) -> None:
        self.awaited = True
        self._waiting_since = time.monotonic()
        with suppress(OSError):  # It has died, which `receive` will notice.
            self._socket.sendall(frame(request), socket.MSG_NOSIGNAL)

    def receive(self) -> list[Message]:
        """Returns what has arrived, without waiting. An "answer" ends the outstanding request."""
        self._fill()
        messages = []
        while len(self._buffer) >= HEADER_BYTES:
            end = HEADER_BYTES + int.from_bytes(self._buffer[:HEADER_BYTES], "little")
            if len(self._buffer) < end:
                break
            message = marshal.loads(self._buffer[HEADER_BYTES:end])
            del self._buffer[:end]
            if message[0] == "started":
                self._started, self._waiting_since = True, time.monotonic()
            elif message[0] == "failed":
                self._error = message[1]
            else:
                if message[0] == "answer":
                    self._first_took = self.first_request_seconds
                    self.awaited = False
                messages.append(message)
        return messages

    @property
    def waited(self) -> float:
        """For how long the driver has kept the outstanding request waiting."""
        return time.monotonic() - self._waiting_since if self.awaited and self._started else 0.0

    @property
    def first_request_seconds(self) -> float:
        return self.waited if self._first_took is None else self._first_took

    def _fill(self) -> None:
        try:
            while data := self._socket.recv(1 << 16):
                self._buffer += data
        except BlockingIOError:
            return
        except OSError:
            pass
        self.ended = True

    def calls(self) -> dict[int, str]:
        """Returns the driver calls in progress, by slot. They remain after a crash."""
        slots = os.pread(self._call_slots.fileno(), SLOTS * SLOT_BYTES, 0)
        return {
            slot: slots[slot * SLOT_BYTES :].partition(b"\0")[0].decode(errors="replace")
            for slot, first in enumerate(slots[::SLOT_BYTES])
            if first
        }

    def failure(self, timeout: float) -> SourceState | None:
        """Returns the fault if this child has failed, died or timed out, and otherwise None."""
        if self._error:
            return reasons.worker_failed(self._error)
        if self.ended:
            return reasons.crashed(self.calls().get(MAIN_SLOT))
        limit = timeout if self._started else max(timeout, _START_LIMIT)
        if self._first_took is None:
            limit = max(limit, self._grace)
        if self.awaited and time.monotonic() - self._waiting_since > limit:
            return reasons.hung(self.calls().get(MAIN_SLOT))
        return None

    def kill(self) -> None:
        self.process.kill()
        self._socket.close()
        self._call_slots.close()


def wait_for_any(children: Iterable[Child], deadline: float) -> bool:
    """Sleeps until one of them has sent something. Returns False if the deadline came first."""
    poller = select.poll()
    for child in children:
        poller.register(child, select.POLLIN)
    remaining = deadline - time.monotonic()
    return remaining > 0 and bool(poller.poll(remaining * 1000))


class ChildSupervisor:
    """Keeps one child going: backs off after failures, and lets no dead ones pile up.

    A sound driver can take longer than any timeout to start, as on a large node without
    persistence mode. So a child's first request may take twice as long as its predecessor's did.
    """

    def __init__(self, module: str, interval: float, env: Mapping[str, str] | None = None) -> None:
        self._module, self._env = module, env
        # A whole interval, counted from a failure in mid-sample, would miss the next sample too.
        self._first_backoff = self._backoff = min(interval, _LONGEST_BACKOFF) / 2
        self._longest_backoff = min(16 * interval, _LONGEST_BACKOFF)
        self._grace = 0.0
        self._not_before = 0.0
        self._unreaped: list[subprocess.Popen[bytes]] = []
        self.child: Child | None = None
        self.starts = 0

    def ensure(self) -> Child | None:
        """Returns the child, started if need be, or None while none may start. Raises OSError."""
        if self.child is None and self.may_start():
            self.child = Child(self._module, self._env, self._grace)
            self.starts += 1
        return self.child

    def may_start(self) -> bool:
        return self.reap() < _MAX_UNREAPED and time.monotonic() >= self._not_before

    def reap(self) -> int:
        """Reaps the killed children that have exited, and returns how many have not."""
        self._unreaped = [process for process in self._unreaped if process.poll() is None]
        return len(self._unreaped)

    def stop(self) -> None:
        if self.child:
            self._grace = min(2 * self.child.first_request_seconds, _LONGEST_FIRST_REQUEST)
            self.child.kill()
            self._unreaped.append(self.child.process)
            self.child = None

    def back_off(self) -> None:
        """Stops the child, and delays the next one for longer each time."""
        self.stop()
        self._not_before = time.monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, self._longest_backoff)

    def succeeded(self) -> None:
        self._backoff = self._first_backoff

    def close(self) -> None:
        self.stop()
        for process in self._unreaped:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
