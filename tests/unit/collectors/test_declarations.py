"""Declarations give the library's metric families, and the tables give declarations."""

import pytest
from prometheus_client import core

from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.base import SnapshotCollector, counter, gauge, histogram, summary
from gpuvitals.jobs.signals import SIGNALS

GPU = {"gpu": "0"}


def series(family):
    return [(sample.name, sample.labels, sample.value) for sample in family.samples]


def collected(family):
    """The family as a user's registry gets it."""

    class Collector(SnapshotCollector):
        def families(self, snapshot):
            return [family]

    (found,) = Collector(lambda: None).collect()
    return found


@pytest.mark.parametrize(
    ("declare", "name", "family_class"),
    [(gauge, "watts", core.GaugeMetricFamily), (counter, "joules_total", core.CounterMetricFamily)],
)
def test_gauges_and_counters_are_the_librarys_without_missing_values(declare, name, family_class):
    expected = family_class(name, "Help.", labels=["gpu"])
    expected.add_metric(["0"], 0)

    family = collected(declare(name, "Help.", ("gpu",)).of([(("0",), 0), (("1",), None)]))

    assert type(family) is family_class
    assert family == expected


def test_a_summary_has_quantiles_a_count_and_a_sum():
    family = collected(summary("step", "Help.", ("gpu",)).of([(("0",), {0.5: 2}, 3, 7)]))

    assert type(family) is core.SummaryMetricFamily
    assert series(family) == [
        ("step", GPU | {"quantile": "0.5"}, 2),
        ("step_count", GPU, 3),
        ("step_sum", GPU, 7),
    ]


def test_a_histogram_ends_with_an_infinite_bucket():
    family = collected(histogram("step", "Help.", ("gpu",), (1,)).of([(("0",), [2, 3], 7)]))

    assert type(family) is core.HistogramMetricFamily
    assert series(family) == [
        ("step_bucket", GPU | {"le": "1.0"}, 2),
        ("step_bucket", GPU | {"le": "+Inf"}, 3),
        ("step_count", GPU, 3),
        ("step_sum", GPU, 7),
    ]


@pytest.mark.parametrize("signal", SIGNALS, ids=lambda signal: signal.key)
def test_a_rank_signal_is_declared_once_by_the_collector_that_it_names(signal):
    declared = [
        (name, family.kind, family.labels)
        for name, collector in collector_classes().items()
        for family in collector.declared
        if family.name == signal.metric
    ]

    assert declared == [(signal.collector, signal.kind, ("job_id", "rank"))]
