import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuvitals.jobs.pages.totals import NOTHING, Totals, compress, decompress
from gpuvitals.jobs.sketch import MAX_COUNT, Sketch
from gpuvitals.jobs.window import SLICES, Window
from gpuvitals.probe.formats.layout import BUCKET_COUNT, SERIES_WORDS, WORD, Series
from gpuvitals.probe.page import Histogram

# From 100 ns to nearly three hours, with every order of magnitude as likely.
nanoseconds = st.floats(2, 13).map(lambda exponent: round(10**exponent))
samples = st.lists(nanoseconds, min_size=1, max_size=200)


def recorded(values):
    """Through the probe's own recording, so that both sides of the page are tested."""
    words = memoryview(bytearray(SERIES_WORDS * WORD)).cast("q")
    histogram = Histogram(words)
    for value in values:
        histogram.record(value)
    low, high = words[Series.LOW], words[Series.HIGH]
    return Sketch.from_words(low, words[Series.BUCKETS + low : Series.BUCKETS + high + 1].tobytes())


def by_bucket(sketch):
    low, *counts = sketch.to_json()
    return +Counter(dict(enumerate(counts, low)))


@given(samples, st.integers(0, 100))
def test_a_quantile_is_within_one_percent_of_exact(values, percent):
    place = max(math.ceil(Fraction(percent, 100) * len(values)), 1)
    exact = sorted(values)[place - 1] / 1e9
    assert recorded(values).quantile(percent / 100) == pytest.approx(exact, rel=0.01, abs=0)


@settings(max_examples=40)
@given(st.lists(samples, min_size=1, max_size=5))
def test_merging_ranks_equals_recording_everything_in_one(ranks):
    everything = [value for values in ranks for value in values]
    merged = Sketch.merge(map(recorded, ranks))
    assert by_bucket(merged) == by_bucket(recorded(everything))
    assert merged.count == len(everything)


@settings(max_examples=40)
@given(samples, samples)
def test_a_difference_holds_what_came_later_and_only_goes_one_way(before, since):
    earlier, later = recorded(before), recorded(before + since)
    assert by_bucket(later - earlier) == by_bucket(recorded(since))
    with pytest.raises(ValueError, match="fell"):
        earlier - later


def test_a_fall_in_one_bucket_is_not_hidden_by_a_rise_in_a_higher_one():
    with pytest.raises(ValueError, match="fell"):
        Sketch.from_json([5, 1, 9]) - Sketch.from_json([5, 2, 0])


@settings(max_examples=40)
@given(samples, nanoseconds)
def test_counts_up_to_a_bound_err_by_at_most_a_bucket(values, bound):
    count = recorded(values).count_up_to(bound / 1e9)
    assert sum(v < bound / 1.02 for v in values) <= count <= sum(v < bound * 1.02 for v in values)


def test_an_empty_sketch_has_no_quantiles():
    assert (Sketch().quantile(0.5), Sketch().quantiles([0.5]), Sketch().count) == (None, [], 0)


@given(
    st.lists(
        st.integers(-1, BUCKET_COUNT + 1) | st.integers() | st.booleans() | st.text(), max_size=5
    )
    | st.none()
    | st.dictionaries(st.text(), st.integers(), max_size=1)
)
def test_json_is_refused_or_comes_back(value):
    try:
        sketch = Sketch.from_json(value)
    except ValueError:
        return
    assert sketch.count == sum(value[1:])
    assert Sketch.from_json(sketch.to_json()) == sketch


@pytest.mark.parametrize("value", [[BUCKET_COUNT, 1], [0, MAX_COUNT + 1], [0] * 10**6, [-1, 1], []])
def test_impossible_buckets_are_refused(value):
    with pytest.raises(ValueError, match="bucket"):
        Sketch.from_json(value)


@given(st.lists(st.floats(0.01, 5), min_size=40, max_size=100))
def test_the_window_never_reaches_back_too_far_nor_too_little(gaps):
    window, now = Window(60, 0.0, 0.0), 0.0
    for gap in gaps:
        now += gap
        span = now - window.advance(now, now)
        assert min(now, 60 - 60 / SLICES - 5) <= span <= 60


def test_a_window_of_compressed_totals_gives_the_same_totals_back():
    def pack(totals):
        data = compress(totals)
        return lambda: decompress(data)

    plain, packed = Window(60, 0.0, []), Window(60, 0.0, [], pack)
    for now in range(200):
        totals = [NOTHING, Totals(now, 2**62, 1, 2, 3, Sketch.from_json([7, now, 0, MAX_COUNT]))]
        assert packed.advance(now, totals) == (start := plain.advance(now, totals))
    assert start[1].count == 140


def test_samples_further_apart_than_the_window_still_show_what_came_between():
    window = Window(1, 0.0, "start")
    assert [window.advance(at, at) for at in (0.5, 10, 20, 30)] == ["start", 0.5, 10, 20]
