"""What really happened on the emulated GPU, for use inside a job. It needs only Python itself.

Everything is about this process, and no function here initialises CUDA. Times are nanoseconds on
the clock of `time.monotonic_ns()`, which the devices and all ranks share. `since` is such a time,
and leaves out what was issued before it. A stream is its `torch.cuda.Stream.cuda_stream`: 0 is
the default stream, and the others are the same in every run of a job.
"""

import ctypes
import functools
import json
import time
from typing import NamedTuple


class Record(NamedTuple):
    """One entry of the log. Fields that a kind does not use are 0, and `peer` is -1.

    kind           name                             other fields
    nccl           all_reduce, send, recv, ...      stream, bytes, ranks, peer, start, arrived, end
    wait           event, captured                  stream (which waits), source, start, end
    sync           device, stream, event, free,     stream, start, end
                   pageable_copy, queue_full,
                   module_load, nccl_finalize
    stream         non_blocking, blocking           stream
    malloc, free   device, pinned                   bytes
    context        the call that created it
    module         load
    capture_error  the call that was forbidden
    misuse         unknown_event
    """

    kind: str
    name: str
    stream: int
    source: int  # The stream on which the awaited event was recorded.
    bytes: int  # NCCL's count times the type's size: one rank's share of a gather or scatter.
    ranks: int
    peer: int  # The root, or the other end of a transfer, as a rank of the communicator.
    issued: int  # When the host made the call.
    start: int
    arrived: int  # When the last rank that the operation needed had reached it.
    end: int  # A wait or a synchronisation that has not ended has 0.
    thread: int  # The caller's `threading.get_native_id()`.

    @property
    def op(self):
        return self.name

    @property
    def duration(self):
        """How long it took or really stalled. What still blocks has lasted until now."""
        return (self.end or time.monotonic_ns()) - self.start if self.start else 0


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.emulatorCounters.restype = library.emulatorLog.restype = ctypes.c_char_p
    return library


def counters():
    """The number of calls of each CUDA function that was called, and some totals.

    Those are `contexts`, `launches`, `launch_ns` (host time inside them), `cupti_subscriptions`,
    `cupti_refusals` and `cupti_callbacks`. What never happened is absent.
    """
    return json.loads(_library().emulatorCounters())


def log(kind="", since=0):
    """The records of that kind, or of all."""
    rows = json.loads(_library().emulatorLog(kind.encode(), ctypes.c_int64(since)))
    return [Record(*row) for row in rows]


def collectives(since=0):
    """Every NCCL operation that has finished, sends and receives included."""
    now = time.monotonic_ns()
    return [record for record in log("nccl", since) if record.end <= now]


def waits(since=0):
    """Every wait of a stream for an event, whether it stalled or not."""
    return log("wait", since)


def syncs(since=0):
    """Every call in which the host waits for the device, whether that was busy or not."""
    return log("sync", since)


def fault(code):
    """Makes later CUDA calls fail with that error, as 700 does after an illegal address."""
    _library().emulatorFault(code)


def set_wire_speed(mb_s):
    """Changes this process's link. An operation runs at the speed of its slowest rank."""
    if mb_s <= 0:
        raise ValueError("the speed must be positive")
    _library().emulatorSetWireSpeed(ctypes.c_double(mb_s))
