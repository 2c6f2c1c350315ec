"""A pool of threads that reads the GPUs, although any read may block for ever."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

# Each task gets this long before another thread starts on the next. A healthy node is thus read by
# one thread, which is cheapest, and a crash leaves a single call in the call slots.
_HEAD_START = 0.02


class _Round:
    def __init__(self, tasks: Sequence[Callable[[], None]]) -> None:
        self.waiting = deque(tasks)
        # Each task takes one ticket as it ends. Whoever gets the last ends the round.
        self._tickets = list(range(len(tasks)))
        self.ended = threading.Lock()
        self.ended.acquire()

    def work(self) -> bool:
        """Runs tasks until none is waiting. Returns True if this thread ended the last one."""
        last = False
        with suppress(IndexError):
            while True:
                self.waiting.popleft()()
                last = self._tickets.pop() == 0
        return last


class GpuThreadPool:
    def __init__(self) -> None:
        self._rounds: SimpleQueue[_Round] = SimpleQueue()
        self._idle: list[None] = []  # One entry for each idle thread. A list needs no lock.

    def run(self, tasks: Sequence[Callable[[], None]], max_wait: float) -> None:
        """Returns when all have ended, or after `max_wait` seconds. Tasks must not raise."""
        if not tasks:
            return
        deadline = time.monotonic() + max_wait
        head_start = min(_HEAD_START, max_wait / 2 / len(tasks))
        this_round = _Round(tasks)
        for should_be_waiting in reversed(range(len(tasks))):
            if len(this_round.waiting) > should_be_waiting:
                self._add_thread_to(this_round)
            if this_round.ended.acquire(timeout=head_start):
                return
        for _ in range(len(this_round.waiting)):  # No task may wait behind a stuck one.
            self._add_thread_to(this_round)
        this_round.ended.acquire(timeout=max(deadline - time.monotonic(), 0))

    def _add_thread_to(self, this_round: _Round) -> None:
        self._rounds.put(this_round)
        if self._idle:
            self._idle.pop()
        else:
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            this_round = self._rounds.get()
            last = this_round.work()
            self._idle.append(None)
            if last:
                this_round.ended.release()
