"""Reads sysfs attributes that ask a device's firmware, and so can fail or never return."""

import os
import queue
import re
import threading
from collections import Counter

from gpuvitals.util.files import read_file

UNREADABLE, TIMEOUT = "unreadable", "timeout"

_MAX_BYTES = 4096
_SECONDS_TO_ANSWER = 0.5
# Each hanging read costs a thread. Once so many hang in one folder, its others are not tried.
_MAX_HANGING_PER_FOLDER = 4
_MAX_HANGING = 128
_COUNT = re.compile(r"[0-9]{1,20}")


class AttributeUnavailableError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def cached_attribute(path: str) -> str:
    """An attribute that the kernel answers from memory. It is empty if it cannot be read."""
    try:
        return _text(read_file(path, _MAX_BYTES))
    except OSError:
        return ""


def parse_count(text: str) -> int | None:
    return int(text) if _COUNT.fullmatch(text) and int(text) < 2**64 else None


class _ReadingThread:
    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="gpuvitals-sysfs", daemon=True).start()

    def _run(self) -> None:
        while (path := self.requests.get()) is not None:
            try:
                with open(path, "rb", buffering=0) as file:
                    answer = _text(file.read(_MAX_BYTES))
            except OSError:
                answer = None
            self.answers.put(answer)


class AttributeReader:
    """Reads on another thread, and leaves that thread behind if the read hangs.

    An attribute that hangs is not asked again until its read has returned.
    """

    def __init__(self) -> None:
        self._thread: _ReadingThread | None = None
        self._hanging: dict[str, _ReadingThread] = {}

    def read(self, path: str) -> str:
        """Raises AttributeUnavailableError, whose reason is UNREADABLE or TIMEOUT."""
        if self._hanging and self._would_hang(path):
            raise AttributeUnavailableError(TIMEOUT)
        thread = self._thread = self._thread or _ReadingThread()
        thread.requests.put(path)
        try:
            answer = thread.answers.get(timeout=_SECONDS_TO_ANSWER)
        except queue.Empty:
            self._hanging[path] = thread
            self.close()
            raise AttributeUnavailableError(TIMEOUT) from None
        if answer is None:
            raise AttributeUnavailableError(UNREADABLE)
        return answer

    def text(self, path: str) -> str:
        """The attribute, or nothing if it is unavailable."""
        try:
            return self.read(path)
        except AttributeUnavailableError:
            return ""

    def close(self) -> None:
        if self._thread:
            self._thread.requests.put(None)
            self._thread = None

    def _would_hang(self, path: str) -> bool:
        self._hanging = {p: thread for p, thread in self._hanging.items() if thread.answers.empty()}
        in_folder = Counter(map(os.path.dirname, self._hanging))[os.path.dirname(path)]
        full = in_folder >= _MAX_HANGING_PER_FOLDER or len(self._hanging) >= _MAX_HANGING
        return full or path in self._hanging


def _text(data: bytes) -> str:
    return data.decode(errors="replace").strip()
