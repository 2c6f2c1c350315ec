"""Counts of durations in the page's log-spaced buckets: mergeable, and exact to 1%."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import ceil

from msgspec import Struct

from gpuvitals.probe.formats.layout import BUCKET_COUNT, WORD, bucket_of, bucket_seconds

_LANE_BITS = 8 * WORD
_LANE = (1 << _LANE_BITS) - 1
MAX_COUNT = (1 << 40) - 1  # Per bucket, so that millions of sketches add up without a carry.
_EXCESS = int.from_bytes((_LANE - MAX_COUNT).to_bytes(WORD, "little") * BUCKET_COUNT, "little")
_seconds = lru_cache(maxsize=BUCKET_COUNT)(bucket_seconds)


@lru_cache(maxsize=64)
def _place(share: float, count: int) -> int:
    # The rounding keeps 0.07 * 100 from asking for the eighth sample.
    return max(1, ceil(round(share * count, 6)))


@lru_cache(maxsize=64)
def _buckets_up_to(seconds: float) -> int:
    last = bucket_of(seconds * 1e9)
    return last + (bucket_seconds(last) <= seconds)


class Sketch(Struct, frozen=True, gc=False):
    """The counts of the buckets from `low` upward, as the 64-bit lanes of one integer.

    Adding two integers adds every lane at once, which gives vector speed without numpy.
    """

    low: int = 0
    lanes: int = 0

    @classmethod
    def from_words(cls, low: int, words: bytes) -> Sketch:
        """Raises ValueError for buckets that do not exist or counts that cannot be."""
        lanes = int.from_bytes(words, "little")
        if not 0 <= low <= BUCKET_COUNT - len(words) // WORD or lanes & _EXCESS:
            raise ValueError("impossible bucket counts")
        return cls(low, lanes)

    @classmethod
    def from_json(cls, value: object) -> Sketch:
        """The inverse of `to_json`. Raises ValueError for anything else."""
        if not isinstance(value, list) or not 1 <= len(value) <= BUCKET_COUNT + 1:
            raise ValueError("not a list of bucket counts")
        if not all(type(number) is int and 0 <= number <= MAX_COUNT for number in value):
            raise ValueError("impossible bucket counts")
        return cls.from_words(value[0], struct.pack(f"<{len(value) - 1}q", *value[1:]))

    @classmethod
    def merge(cls, sketches: Iterable[Sketch]) -> Sketch:
        return sum(sketches, cls())

    def to_json(self) -> list[int]:
        """The first bucket's index, then the counts."""
        return [self.low, *self._counts()]

    def __bool__(self) -> bool:
        return self.lanes != 0

    def __add__(self, other: Sketch) -> Sketch:
        if not (self.lanes and other.lanes):
            return self if self.lanes else other
        low = min(self.low, other.low)
        return Sketch(low, self._lanes_from(low) + other._lanes_from(low))

    def __sub__(self, earlier: Sketch) -> Sketch:
        """What was counted since `earlier`. Raises ValueError if a count has fallen."""
        if not earlier.lanes:
            return self
        low = min(self.low, earlier.low)
        lanes = self._lanes_from(low) - earlier._lanes_from(low)
        if lanes < 0 or lanes & _EXCESS:
            raise ValueError("a bucket's count fell")
        return Sketch(low, lanes)

    @property
    def count(self) -> int:
        # 2**64 is 1 modulo 2**64 - 1, so the remainder is the sum of the buckets.
        return self.lanes % _LANE

    def quantile(self, share: float) -> float | None:
        """Seconds, or None with no samples."""
        return self.quantiles([share])[0] if self else None

    def quantiles(self, shares: Sequence[float]) -> list[float]:
        """For each share, the least duration that so many are at or below. Empty if no samples."""
        running = list(accumulate(self._counts()))
        if not running:
            return []
        low, count = self.low, running[-1]
        return [_seconds(low + bisect_left(running, _place(share, count))) for share in shares]

    def count_up_to(self, seconds: float) -> int:
        """How many durations were at most `seconds`, to within a bucket."""
        buckets = _buckets_up_to(seconds) - self.low
        return (self.lanes & ((1 << _LANE_BITS * max(buckets, 0)) - 1)) % _LANE

    def _lanes_from(self, low: int) -> int:
        return self.lanes if low == self.low else self.lanes << _LANE_BITS * (self.low - low)

    def _counts(self) -> tuple[int, ...]:
        buckets = -(-self.lanes.bit_length() // _LANE_BITS)
        return struct.unpack(f"<{buckets}Q", self.lanes.to_bytes(buckets * WORD, "little"))
