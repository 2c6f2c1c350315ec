"""The page's profile: batches of stack samples, each a note in a slot of its own.

The training thread fills its slots in turn, so a reader that looks seldom still finds the last
few batches. Loader workers share the others, and a checksum tells if two wrote at once.

A batch has these keys:

    at       when it ended
    steps    how many steps the rank had made by then; absent for a worker
    samples  how many samples it stands for, including those that are not listed
    names    file and function names, each once
    stacks   [count, activity, [[file, line, function], ...]], with indexes into `names` and the
             innermost frame first
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from . import layout

Frame = tuple[str, int, str]

MAX_FRAMES = 6
_SLOT_WORDS = 256
_SLOTS = [
    layout.Note(at, _SLOT_WORDS)
    for at in range(layout.PROFILE.offset, sum(layout.PROFILE), _SLOT_WORDS)
]
THREAD_SLOTS, WORKER_SLOTS = _SLOTS[: len(_SLOTS) // 2], _SLOTS[len(_SLOTS) // 2 :]
_LIBRARY_FOLDERS = ("site-packages/", "dist-packages/", "/lib/python", "<frozen")


class Activity(IntEnum):
    """What a sampled thread was doing."""

    WORKING = 0
    LOADING = 1  # It made a batch itself.
    WAITING_FOR_WORKERS = 2
    WAITING_FOR_GPU = 3  # It was in a call that blocks while the GPU is behind.
    WAITING_FOR_PEERS = 4


Site = tuple[Activity, tuple[Frame, ...]]


def is_library(file: str) -> bool:
    return any(folder in file for folder in _LIBRARY_FOLDERS)


def batch(counts: Mapping[Site, int], **fields: int) -> dict[str, Any]:
    """Leaves out the rarest stacks, if all would not fit a slot."""
    listed = sorted(counts, key=counts.__getitem__, reverse=True)
    while True:
        names: dict[str, int] = {}
        stacks = [
            [counts[site], int(site[0]), [_indexed(frame, names) for frame in site[1]]]
            for site in listed
        ]
        note = {**fields, "names": list(names), "stacks": stacks}
        if len(layout.pack_note(note)) <= _SLOT_WORDS * layout.WORD:
            return note
        listed.pop()


def _indexed(frame: Frame, names: dict[str, int]) -> tuple[int, int, int]:
    file, line, function = frame
    return names.setdefault(file, len(names)), line, names.setdefault(function, len(names))
