"""What one of a page's histograms has counted."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple, replace

from gpuvitals.jobs.sketch import Sketch


class Totals(Struct, frozen=True, gc=False):
    count: int = 0
    nanoseconds: int = 0
    timed_bytes: int = 0  # The payload of the collectives in `count`.
    calls: int = 0  # Collectives seen, including any that could not be timed.
    bytes: int = 0  # Their payload.
    sketch: Sketch = Sketch()

    @property
    def seconds(self) -> float:
        return self.nanoseconds / 1e9

    def __add__(self, other: Totals) -> Totals:
        if self is NOTHING:
            return other
        return Totals(
            self.count + other.count,
            self.nanoseconds + other.nanoseconds,
            self.timed_bytes + other.timed_bytes,
            self.calls + other.calls,
            self.bytes + other.bytes,
            self.sketch + other.sketch,
        )

    def __sub__(self, earlier: Totals) -> Totals:
        """What was counted since `earlier`. Raises ValueError if anything has fallen."""
        if self is earlier:
            return NOTHING
        changes = (
            self.count - earlier.count,
            self.nanoseconds - earlier.nanoseconds,
            self.timed_bytes - earlier.timed_bytes,
            self.calls - earlier.calls,
            self.bytes - earlier.bytes,
        )
        if min(changes) < 0:
            raise ValueError("a counter fell")
        return Totals(*changes, self.sketch - earlier.sketch)


NOTHING = Totals()


def compress(totals: Iterable[Totals]) -> bytes:
    """Most of a sketch's bytes are zero, so this takes about a tenth of the memory."""
    rows = [(astuple(each)[:-1], astuple(each.sketch)) for each in totals]
    return zlib.compress(marshal.dumps(rows), 1)


def decompress(data: bytes) -> list[Totals]:
    rows = marshal.loads(zlib.decompress(data))
    return [replace(Totals(*numbers), sketch=Sketch(*sketch)) for numbers, sketch in rows]
