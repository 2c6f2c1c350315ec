"""How the waits of a step add up."""

from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.probe.collectives.timeline import covered, overlap

INTERVALS = st.lists(st.tuples(st.integers(-20, 20), st.integers(-20, 20)))


def moments(intervals):
    return {moment for start, end in intervals for moment in range(start, end)}


@given(INTERVALS)
def test_each_moment_counts_once(intervals):
    assert covered(intervals) == len(moments(intervals))


@given(INTERVALS, INTERVALS)
def test_the_overlap_is_the_moments_that_both_cover(first, second):
    assert moments(overlap(first, second)) == moments(first) & moments(second)
