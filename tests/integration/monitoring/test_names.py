"""Rules and panels may use only what the collectors declare. A typo would just be quiet."""

import re
from itertools import chain

import pytest

from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.scrape import ALWAYS_DECLARED
from tests.integration.monitoring.shipped import DASHBOARDS, RULES, expressions, metric_names

SUFFIXES = {"summary": ("", "_sum", "_count"), "histogram": ("_bucket", "_sum", "_count")}
ADDED_LABELS = {"cluster", "instance", "job", "quantile", "le"}
DECLARED = {
    family.name + suffix: {*family.labels, *ADDED_LABELS}
    for family in chain(ALWAYS_DECLARED, *(each.declared for each in collector_classes().values()))
    for suffix in SUFFIXES.get(family.kind, ("",))
}
QUERIES = {
    "rules": [rule["expr"] for rule in RULES],
    **{name: expressions(dashboard) for name, dashboard in DASHBOARDS.items()},
}
each_source = pytest.mark.parametrize("queries", QUERIES.values(), ids=QUERIES)


@each_source
def test_every_metric_is_declared_by_a_collector(queries):
    assert metric_names(" ".join(queries)) - DECLARED.keys() == set()


@each_source
def test_every_matcher_uses_a_label_of_its_metric(queries):
    for name, matchers in re.findall(r"(gpuvitals_\w+)\{(.*?)\}", " ".join(queries)):
        assert set(re.findall(r'(\w+)(?:=|!=|=~|!~)"', matchers)) <= DECLARED[name], name


@each_source
def test_every_grouping_uses_a_label_of_one_of_its_metrics(queries):
    for query in queries:
        if re.search(r":gpuvitals_", query):
            continue  # Reads recorded series, whose labels the rule tests spell out.
        known = ADDED_LABELS.union(*(DECLARED[name] for name in metric_names(query)))
        known.update(re.findall(r'"(\w+)", "\$1"', query))  # Made by label_replace.
        grouped = " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query))
        assert set(re.findall(r"\w+", grouped)) <= known, query
