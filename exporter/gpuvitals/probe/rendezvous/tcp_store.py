"""A client for the few requests of PyTorch's TCPStore that a rendezvous needs.

PyTorch's own client ignores its timeout when the server is frozen, and a borrowed one queues
behind the job's waits. This one also never registers as a worker.
"""

from __future__ import annotations

import socket
import struct
import time

from .target import TcpTarget

_MAGIC = 0x3C85F7CE
_VALIDATE, _SET, _COMPARE_SET, _GET, _CHECK, _APPEND = 0, 1, 2, 3, 5, 9
_MAX_VALUE = 8 << 20


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


class TcpStore:
    """One short connection: thousands of open ones would use up the job's descriptors."""

    def __init__(self, target: TcpTarget, scope: str, timeout: float) -> None:
        self._prefix = f"/gpuvitals/v1/{scope}/"
        self._deadline = time.monotonic() + timeout
        self._socket = socket.create_connection(target, timeout)
        self._unsent = struct.pack("=BI", _VALIDATE, _MAGIC)

    def close(self) -> None:
        self._socket.close()

    def local_host(self) -> str:
        return str(self._socket.getsockname()[0]).removeprefix("::ffff:").partition("%")[0]

    def get(self, key: str) -> bytes | None:
        if not self._exists(key):  # Getting a missing key is an error in the server.
            return None
        self._queue(_GET, key)
        return self._value()

    def set(self, key: str, value: bytes) -> None:
        self._queue(_SET, key, value)
        self._exists(key)  # A write has no reply of its own.

    def claim(self, key: str, value: bytes) -> bytes:
        """Sets the key unless it is set, and returns what it then holds."""
        self._queue(_COMPARE_SET, key, b"", value)
        return self._value()

    def enrol(self, attempt: int | str, rank: int, owner: bytes, entry: bytes) -> bool:
        """Adds the rank's entry, unless another process holds the rank in this attempt."""
        if self.claim(f"{attempt}/ranks/{rank}", owner) != owner:
            return False
        self._queue(_APPEND, f"{attempt}/entries", b"\n" + entry + b"\n")
        return self._exists(f"{attempt}/entries")

    def entries(self, attempt: int | str) -> list[bytes]:
        lines = (self.get(f"{attempt}/entries") or b"").split(b"\n")
        return list(dict.fromkeys(line for line in lines if line))  # A retry appends twice.

    def forget(self, attempt: int) -> None:
        """Nothing to do: the keys end with the server."""

    def _exists(self, key: str) -> bool:
        self._unsent += struct.pack("=BQ", _CHECK, 1) + _sized((self._prefix + key).encode())
        answer = self._receive(1)
        if answer not in (b"\0", b"\1"):
            raise ValueError("the server is not a PyTorch store")
        return answer == b"\0"

    def _queue(self, request: int, key: str, *values: bytes) -> None:
        fields = ((self._prefix + key).encode(), *values)
        self._unsent += bytes([request]) + b"".join(map(_sized, fields))

    def _value(self) -> bytes:
        (size,) = struct.unpack("=Q", self._receive(8))
        if size > _MAX_VALUE:
            raise ValueError("the store sent an oversized value")
        return self._receive(size)

    def _receive(self, size: int) -> bytes:
        if self._unsent:
            self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)
            self._unsent = b""
        data = bytearray()
        while len(data) < size:
            left = self._deadline - time.monotonic()
            if left <= 0:
                raise socket.timeout("timed out")
            self._socket.settimeout(left)
            chunk = self._socket.recv(min(size - len(data), 1 << 16))
            if not chunk:
                raise ConnectionError("the store closed the connection")
            data += chunk
        return bytes(data)
