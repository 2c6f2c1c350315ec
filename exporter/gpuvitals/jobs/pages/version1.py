"""Reads what is different in the pages of version 1, which an installed probe may still write.

Its ring has an entry for every step, in the slot of the step's number, and the collective times
are filled in later. It counts the time with any collective in flight, hidden or not.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpuvitals.probe.formats.layout import Regions, TimedStep

VERSION = 1
_NUMBER, _DURATION, _LOADER_WAIT, _TIMING, _COLLECTIVE_TIME, _GROUPS = 0, 2, 3, 5, 6, 8
_PENDING, _TIMED = 1, 2
_CELL_WORDS = 3  # A group's sequence number, collective time and bytes.
_MAX_GROUPS = 16

REGIONS = Regions(_MAX_GROUPS, 8, 0, _GROUPS + _CELL_WORDS * _MAX_GROUPS, 2048, 40)
GROUP_FIELDS = 7  # The row's last word is spare.


def is_pending(entry: Sequence[int]) -> bool:
    return entry[_TIMING] == _PENDING


def timed_step(entry: Sequence[int], number: int, groups: int) -> TimedStep | None:
    if entry[_TIMING] != _TIMED or entry[_NUMBER] != number:
        return None
    cells = range(_GROUPS, _GROUPS + groups * _CELL_WORDS, _CELL_WORDS)
    by_group = {slot: (entry[at + 1], entry[at + 2]) for slot, at in enumerate(cells)}
    return TimedStep(
        number, entry[_DURATION], entry[_LOADER_WAIT], entry[_COLLECTIVE_TIME], by_group
    )
