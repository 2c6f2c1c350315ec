"""Our encoder against prometheus_client's own."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Metric, exposition
from prometheus_client.openmetrics import exposition as openmetrics_exposition

from gpuvitals.collectors.base import counter, gauge, summary
from gpuvitals.collectors.encoder import Encoder

SUFFIXES = {
    "gauge": [""],
    "unknown": [""],
    "counter": ["_total"],
    "summary": ["", "_sum", "_count"],
    "histogram": ["_bucket", "_sum", "_count"],
}
texts = st.text(st.sampled_from('ab \\"\n{},=é%') | st.characters(codec="utf-8"), max_size=6)
label_sets = st.dictionaries(st.sampled_from(["gpu", "uuid", "UUID", "a_b", "rank"]), texts)
numbers = st.floats() | st.integers(-(2**64), 2**64) | st.floats(999_990, 1_000_010) | st.booleans()


@st.composite
def scrapes(draw):
    families = []
    for number, kind in enumerate(draw(st.lists(st.sampled_from(list(SUFFIXES)), max_size=4))):
        family = Metric(f"family{number}", draw(texts), kind)
        for labels in draw(
            st.lists(label_sets, max_size=3, unique_by=lambda d: frozenset(d.items()))
        ):
            for suffix in SUFFIXES[kind]:
                bound = {"le": "0.5"} if suffix == "_bucket" else {}
                family.add_sample(family.name + suffix, labels | bound, draw(numbers))
        families.append(family)
    return families


@st.composite
def declared_scrapes(draw):
    """Few label values, so that one scrape often has the series of the last, and often not."""
    labels = st.tuples(st.sampled_from(["0", "1"]), st.sampled_from(["%s", '{0}"\\\n']))
    rows = st.dictionaries(labels, numbers | st.none(), max_size=2)
    quantiles = st.sampled_from([{}, {0.5: 1.5, 0.99: 2e7}])
    return [
        gauge("level", "A level.", ("uuid", "gpu")).of(draw(rows).items()),
        counter("level_total", "A count.", ("uuid", "gpu")).of(draw(rows).items()),
        gauge("alone", "No labels.").single(draw(numbers)),
        summary("wait", "A wait.", ("rank", "op")).of(
            (each, draw(quantiles), 3, draw(numbers)) for each in draw(rows)
        ),
    ]


def encode(encoder, families, openmetrics):
    encoder.begin()
    return encoder.encode(families, openmetrics) + encoder.end(openmetrics)


@pytest.mark.parametrize("library", [exposition, openmetrics_exposition])
@given(st.lists(scrapes() | declared_scrapes(), min_size=1, max_size=2))
def test_it_writes_the_same_bytes_as_the_library(library, series_of_scrapes):
    encoder = Encoder()
    for families in series_of_scrapes * 2:
        expected = library.generate_latest(SimpleNamespace(collect=families.__iter__))
        assert encode(encoder, families, library is openmetrics_exposition) == expected


def test_a_colliding_series_costs_only_itself():
    family = Metric("twins", "", "gauge")
    family.add_sample("twins", {"a": "1", "b": "2"}, 1)
    family.add_sample("twins", {"b": "2", "a": "1"}, 2)
    family.add_sample("twins", {"a": "3", "b": "2"}, 3)
    encoder = Encoder()

    lines = encode(encoder, [family], openmetrics=False).splitlines()

    assert lines[2:] == [b'twins{a="1",b="2"} 1.0', b'twins{a="3",b="2"} 3.0']
    assert encoder.duplicates == 1


def test_a_family_that_keeps_its_series_shows_each_new_value():
    family, encoder = gauge("level", ""), Encoder()

    bodies = [encode(encoder, [family.single(each)], False) for each in (0.0, -0.0, 2, 2, 0.0)]

    assert [body.split()[-1] for body in bodies] == [b"0.0", b"-0.0", b"2.0", b"2.0", b"0.0"]


def test_a_family_that_comes_twice_is_written_once():
    family, encoder = gauge("twins", "", ("a",)), Encoder()

    body = encode(encoder, [family.single(1, "x"), family.single(2, "x")], openmetrics=False)

    assert body.splitlines()[2:] == [b'twins{a="x"} 1.0']
    assert encoder.duplicates == 1


def test_wrong_labels_fail_in_the_collector_and_not_in_the_encoder():
    with pytest.raises(ValueError, match="takes the labels"):
        gauge("level", "", ("gpu",)).single(1, "0", "extra")


@pytest.mark.parametrize(("openmetrics", "kind"), [(False, b"counter"), (True, b"unknown")])
def test_a_counter_named_without_total_keeps_its_name(openmetrics, kind):
    family = Metric("REPLAYS", "Replays.", "counter")
    family.add_sample("REPLAYS", {}, 3)

    lines = encode(Encoder(), [family], openmetrics).splitlines()

    assert lines[1:3] == [b"# TYPE REPLAYS " + kind, b"REPLAYS 3.0"]
