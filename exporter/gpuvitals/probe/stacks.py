"""Stacks as file, line and function. Source text and variables may be private, and stay out."""

from __future__ import annotations

import gc
import os
import sys
from types import FrameType, TracebackType

Frame = tuple[str, int, str]

MAX_FRAMES = 24
_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
_OUTERMOST_KEPT = 6  # Deep in a model, the job's own script is still of interest.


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


def of_thread(ident: int | None) -> list[Frame]:
    return of_frame(all_threads().get(ident or 0))


def of_frame(frame: FrameType | None) -> list[Frame]:
    places = []
    while frame is not None:
        places.append((frame, frame.f_lineno))
        frame = frame.f_back
    return _describe(places)


def of_traceback(traceback: TracebackType | None) -> list[Frame]:
    places = []
    while traceback is not None:
        places.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _describe(places[::-1])


def _describe(places: list[tuple[FrameType, int]]) -> list[Frame]:
    frames = [
        (_short(frame.f_code.co_filename, 160), line or 0, _short(frame.f_code.co_name, 64))
        for frame, line in places
        if not _is_ours(frame)
    ]
    if len(frames) > MAX_FRAMES:
        del frames[MAX_FRAMES - _OUTERMOST_KEPT : -_OUTERMOST_KEPT]
    return frames


def _is_ours(frame: FrameType) -> bool:
    """Also the wrapper that hides a hook from the compiler: it must not read as compiling."""
    code = frame.f_code
    if code.co_name == "_fn" and code.co_filename.endswith("_dynamo/eval_frame.py"):
        return True
    return code.co_filename.startswith(_OWN_FOLDER)


def _short(text: str, limit: int) -> str:
    """Bounds the length as JSON too, where an escaped character takes up to twelve bytes."""
    plain = text.isascii() and text.isprintable() and '"' not in text and "\\" not in text
    return text[-limit:] if plain else ascii(text)[1:-1][-limit // 2 :]
