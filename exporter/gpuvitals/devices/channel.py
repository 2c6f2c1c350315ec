"""The child's end of its channel to the exporter, and the formats that both ends share.

Messages are marshalled tuples: both ends run the same interpreter and the same code.
"""

import ctypes
import marshal
import mmap
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

Message = tuple[Any, ...]

HEADER_BYTES = 4
# Each thread names its current driver call in one slot of shared memory, which the exporter can
# still read when the child is stuck or dead.
SLOT_BYTES = 64
SLOTS = 256
MAIN_SLOT = 0

_PR_SET_PDEATHSIG = 1
_SIGKILL = 9


def frame(message: Message) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(HEADER_BYTES, "little") + body


@cache
def _slot_bytes(call: str) -> bytes:
    return call.encode()[: SLOT_BYTES - 1].ljust(SLOT_BYTES, b"\0")


class CurrentCallSlot:
    """The slot of shared memory in which one thread names its current driver call."""

    def __init__(self, memory: mmap.mmap, slot: int) -> None:
        self._memory = memory
        self._start = slot * SLOT_BYTES
        self._whole = slice(self._start, self._start + SLOT_BYTES)

    def enter(self, call: str) -> None:
        self._memory[self._whole] = _slot_bytes(call)

    def leave(self) -> None:
        self._memory[self._start] = 0


class ParentChannel:
    def __init__(self, socket_fd: int, slots_fd: int) -> None:
        self._reader = os.fdopen(socket_fd, "rb")
        self._writer = os.fdopen(socket_fd, "wb", closefd=False)
        self._sending = threading.Lock()
        self._call_slots = mmap.mmap(slots_fd, SLOTS * SLOT_BYTES)

    def call_slot(self, slot: int) -> CurrentCallSlot:
        return CurrentCallSlot(self._call_slots, slot)

    def send(self, *message: object) -> None:
        with self._sending:
            self._writer.write(frame(message))
            self._writer.flush()

    def requests(self) -> Iterator[Message]:
        while header := self._reader.read(HEADER_BYTES):
            yield marshal.loads(self._reader.read(int.from_bytes(header, "little")))


def run_child(module: str, socket_fd: int, slots_fd: int) -> None:
    """Serves requests with `module.serve` until the exporter closes the channel."""
    # A child that is stuck in the driver would not notice that the exporter has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    # A library that crashes on every retry must not fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = ParentChannel(socket_fd, slots_fd)
    try:
        __import__(module)
        serve: Callable[[ParentChannel], None] = sys.modules[module].serve
        channel.send("started")
        serve(channel)
    except Exception as error:
        channel.send("failed", f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)  # Threads may be stuck, and so may the library's own exit handlers.
