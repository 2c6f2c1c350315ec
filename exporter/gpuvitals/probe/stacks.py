"""Stacks as file, line and function. Source text and variables may be private, and stay out."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType, TracebackType
from typing import Any

Frame = tuple[str, int, str]
Position = tuple[CodeType, int, "int | None"]  # The code, its last instruction and its line.

MAX_FRAMES = 24
_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
_OUTERMOST_KEPT = 6  # Deep in a model, the job's own script is still of interest.
_POSITION = attrgetter("f_code", "f_lasti", "f_lineno")
_ONCE: list[tuple[()]] = [()]


def all_threads() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    Before Python 3.12 this call can start a garbage collection while it holds the lock on the list
    of threads. A finalizer that then lets another thread start or end deadlocks the process.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def positions(thread: int | None) -> list[Position]:
    """Another thread's stack, innermost first, read in one call during which nothing else runs.

    A frame keeps its variables alive. If the training thread took the GIL back while we held one,
    its tensors would outlive their function, and be freed by our thread. Python hands the GIL over
    only between bytecodes, so the whole walk is put together from functions that are written in C.

    The garbage collector is off meanwhile. Before Python 3.12 any allocation can start it, and the
    finalizers that it runs are bytecode too. The job cannot see that, since it does not run.
    """
    was_enabled: list[bool] = []
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, _ONCE))
    outwards: Any = chain(innermost, repeat("f_back"))
    steps: Any = chain(
        map(was_enabled.append, starmap(gc.isenabled, _ONCE)),
        starmap(gc.disable, _ONCE),
        map(_POSITION, takewhile(bool, accumulate(outwards, getattr))),
        starmap(gc.enable, compress(_ONCE, was_enabled)),
    )
    try:
        return list(filter(None, steps))
    except BaseException:  # An audit hook may refuse.
        if any(was_enabled):
            gc.enable()
        raise


def of_thread(ident: int | None) -> list[Frame]:
    return _describe([(code, line) for code, _, line in positions(ident)])


def of_frame(frame: FrameType | None) -> list[Frame]:
    places = []
    while frame is not None:
        places.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return _describe(places)


def of_traceback(traceback: TracebackType | None) -> list[Frame]:
    places = []
    while traceback is not None:
        places.append((traceback.tb_frame.f_code, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _describe(places[::-1])


def _describe(places: Sequence[tuple[CodeType, int | None]]) -> list[Frame]:
    frames = [frame_at(code, line) for code, line in places if not _is_ours(code)]
    if len(frames) > MAX_FRAMES:
        del frames[MAX_FRAMES - _OUTERMOST_KEPT : -_OUTERMOST_KEPT]
    return frames


def frame_at(code: CodeType, line: int | None) -> Frame:
    return _short(code.co_filename, 160), line or 0, _short(code.co_name, 64)


def _is_ours(code: CodeType) -> bool:
    """Also the wrapper that hides a hook from the compiler: it must not read as compiling."""
    if code.co_name == "_fn" and code.co_filename.endswith("_dynamo/eval_frame.py"):
        return True
    return code.co_filename.startswith(_OWN_FOLDER)


def _short(text: str, limit: int) -> str:
    """Bounds the length as JSON too, where an escaped character takes up to twelve bytes."""
    plain = text.isascii() and text.isprintable() and '"' not in text and "\\" not in text
    return text[-limit:] if plain else ascii(text)[1:-1][-limit // 2 :]
