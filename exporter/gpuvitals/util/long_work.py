"""Keeps the reading of pages and a large rendering from running at once.

A thread that computes makes another wait for the interpreter after each of its system calls. The
reading of pages makes thousands, so beside a rendering it takes many times as long.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 1.0  # After this many seconds the work goes ahead anyway, since the other may be stuck.
_turn = threading.Lock()


@contextmanager
def long_work() -> Iterator[None]:
    has_turn = _turn.acquire(timeout=_PATIENCE)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()
