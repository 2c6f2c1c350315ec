"""Reads the batches of stack samples in a page. A bad one is left out, and costs nothing else."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, MsgspecError, Struct, json

from gpuvitals.jobs.verdicts.profiles import Batch, Site
from gpuvitals.jobs.verdicts.state import Count, Frame
from gpuvitals.probe.formats import layout, profile
from gpuvitals.probe.formats.profile import Activity
from gpuvitals.util.text import printable

_Small = Annotated[int, Meta(ge=0, lt=2**31)]
_Frames = Annotated[list[tuple[_Small, _Small, _Small]], Meta(max_length=profile.MAX_FRAMES)]
_MAX_STACKS = 32  # A batch has about eight samples.


class _Note(Struct):
    at: Count
    samples: _Small
    names: list[str]
    stacks: Annotated[list[tuple[_Small, Activity, _Frames]], Meta(max_length=_MAX_STACKS)]
    steps: Count = 0


class BatchReader:
    def __init__(self) -> None:
        self._heads: dict[layout.Note, bytes] = {}

    def new_batches(self, region: bytes) -> list[Batch]:
        """Those in the page's profile that no earlier call gave, oldest first."""
        return sorted(self._new(region))

    def _new(self, region: bytes) -> Iterator[Batch]:
        for slot in (*profile.THREAD_SLOTS, *profile.WORKER_SLOTS):
            start = (slot.offset - layout.PROFILE.offset) * layout.WORD
            body = start + layout.NOTE_HEAD.size
            head = region[start:body]
            length, checksum = layout.NOTE_HEAD.unpack(head)
            if length and head != self._heads.get(slot):
                text = region[body : min(body + length, start + slot.words * layout.WORD)]
                if zlib.crc32(text) == checksum:  # Otherwise it is being written.
                    self._heads[slot] = head
                    if batch := _parse(text, slot in profile.WORKER_SLOTS):
                        yield batch


def _parse(text: bytes, of_worker: bool) -> Batch | None:
    try:
        note = json.decode(text, type=_Note)
        names = note.names
        sites = tuple(
            _site(activity, *((names[file], line, names[name]) for file, line, name in frames))
            for _, activity, frames in note.stacks
        )
    except (MsgspecError, IndexError, RecursionError, UnicodeError):
        return None
    counts = tuple(count for count, _, _ in note.stacks)
    if not 0 < note.samples >= sum(counts):
        return None
    return Batch(note.at / 1e9, of_worker, note.steps, note.samples, *_shared(sites, counts))


@functools.lru_cache(maxsize=128)
def _shared(
    sites: tuple[Site, ...], counts: tuple[int, ...]
) -> tuple[tuple[Site, ...], tuple[int, ...]]:
    """The equal tuples of an earlier batch, if any, since batches are kept for minutes."""
    return sites, counts


@functools.lru_cache(maxsize=1024)
def _site(activity: Activity, *frames: tuple[str, int, str]) -> Site:
    """Ranks run the same code again and again, so the cache lets their batches share records."""
    return Site(
        activity,
        tuple(Frame(printable(file), line, printable(name, 128)) for file, line, name in frames),
    )
