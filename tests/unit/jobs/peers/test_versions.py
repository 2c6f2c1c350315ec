"""Exporters of different versions share a job during a rolling upgrade."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import inspect
from msgspec.structs import replace

from gpuvitals.jobs.peers import report
from gpuvitals.jobs.peers.model import JobView
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.state import Frame
from gpuvitals.probe.formats.layout import MAX_GROUPS, MAX_SIGNALS
from tests.support.peer_nodes import CURRENT, Nodes
from tests.support.rank_states import stepping
from tests.support.released import released_source

# The released exporter's encoder wrote this, for two of three ranks of a hung job.
RELEASED_REPORT = Path(__file__).with_name("released_report.json")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return released_source(tmp_path_factory.mktemp("released"))


@pytest.fixture
def sent():
    return json.loads(RELEASED_REPORT.read_text())


def read(value):
    return report.decode(value, "job", 0, [0, 1])


def written(verdict, *ranks):
    return json.loads(json.dumps(report.encode("job", JobView(verdict, local=ranks), 0.0, [])))


def test_a_released_report_is_read_whole(sent):
    found = read(sent)
    assert (found.verdict.ranks, found.verdict.cause) == ((1,), "dataloader")
    released = replace(judge(found.ranks, 3).verdict, location=None, advice="", stacks=())
    assert released == found.verdict
    view = JobView(found.verdict, local=found.ranks, lateness=dict(found.lateness))
    again = json.loads(json.dumps(report.encode("job", view, found.age, [2])))
    assert only_keys_of(sent, again) == sent | {"missing": []}
    assert [gap.ranks for gap in found.missing] == [(2,)]


def only_keys_of(model, value):
    if isinstance(model, dict):
        return {key: only_keys_of(item, value[key]) for key, item in model.items()}
    if isinstance(model, list):
        return list(map(only_keys_of, model, value))
    return value


def test_unknown_fields_are_ignored(sent):
    before, rank = read(sent), sent["ranks"][0]
    for record in (sent, sent["verdict"], rank, rank["pace"], *rank["groups"], *sent["missing"]):
        record["novelty"] = {"of": ["any", 1]}
    assert read(sent) == before


def test_missing_fields_take_their_defaults(sent):
    del sent["lateness"], sent["verdict"]["stack"], sent["ranks"][0]["batches"]
    found = read(sent)
    assert (found.lateness, found.verdict.stack, found.ranks[0].batches) == ((), (), 0)


@pytest.mark.parametrize("key", ["state", "cause"])
def test_an_unknown_name_reads_as_unknown_and_the_rest_is_used(sent, key):
    before = read(sent)
    sent["verdict"][key] = "novel"
    assert read(sent) == replace(before, verdict=replace(before.verdict, **{key: "unknown"}))


def test_a_rank_with_an_unknown_life_stays_out_of_sight(sent):
    sent["ranks"][0]["life"] = "migrating"
    assert [rank.rank for rank in read(sent).ranks] == [1]


def test_signals_travel_even_if_the_reader_does_not_know_them():
    rank = stepping(1, {}, signals={"probe_dropped": 3, "novel\x1b": -0.5})
    assert read(written(Verdict(), rank)).ranks[0].signals == {
        "probe_dropped": 3,
        "novel\N{REPLACEMENT CHARACTER}": -0.5,
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"signals": {str(n): 0 for n in range(MAX_SIGNALS + 1)}},
        {"signals": {"a": float("nan")}},
        {"signals": {"a": float("inf")}},
        {"idle_seconds": float("nan")},
        {"steps": 2**63},
    ],
)
def test_a_report_outside_the_bounds_is_refused(sent, fields):
    sent["ranks"][0] |= fields
    with pytest.raises(ValueError, match="malformed"):
        read(sent)


def test_text_is_cut_and_cleaned(sent):
    sent["ranks"][1] |= {"node": "n" * 999, "stack": [["\x1b[2J", 1, "f"]]}
    sent["verdict"]["evidence"] = ["e" * 9999]
    found = read(sent)
    assert (len(found.ranks[1].node), len(found.verdict.evidence[0])) == (256, 1000)
    assert found.ranks[1].stack[0].file.isprintable()


def unbounded(kind, path):
    """Yields the paths of the numbers and collections that a peer may make as large as it likes."""
    if isinstance(kind, (inspect.IntType, inspect.FloatType)) and None in (kind.ge, kind.le):
        yield path
    if isinstance(kind, (inspect.CollectionType, inspect.DictType)) and kind.max_length is None:
        yield path
    for field in getattr(kind, "fields", ()):
        yield from unbounded(field.type, f"{path}.{field.name}")
    single = [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    for part in (*single, *getattr(kind, "types", ()), *getattr(kind, "item_types", ())):
        yield from unbounded(part, path)


def test_every_field_of_a_report_is_bounded():
    assert list(unbounded(inspect.type_info(report.Report), "report")) == []


READ_AS_RELEASED = """
import json, sys
from gpuvitals.jobs.peers import report
found = report.decode(json.load(sys.stdin), "job", 0, [1])
print(found.verdict.cause, len(found.ranks[0].groups), len(found.ranks[0].pace.groups))
"""


def test_the_released_exporter_reads_a_report_beyond_its_limits(released):
    waits = {(1, 2 + n): 0.001 for n in range(MAX_GROUPS)}
    rank = stepping(1, waits, signals={"a": 1}, stack=(Frame("a.py", -1, "f"),) * 99)
    value = written(Verdict("hung", "", (1,), "novel", ("",) * 99, None, rank.stack), rank)
    said = subprocess.check_output(
        [sys.executable, "-c", READ_AS_RELEASED],
        input=json.dumps(value),
        env={**os.environ, "PYTHONPATH": str(released)},
        text=True,
    )
    assert said.split() == ["unknown", "32", "32"]


def test_this_version_reads_what_the_released_one_cannot(monkeypatch):
    monkeypatch.setitem(report._FIRST_RELEASE_NAMES, "cause", ())
    rank = stepping(1, {(1, 2 + n): 0.001 for n in range(MAX_GROUPS)})
    value = written(Verdict("hung", cause="gpu"), rank)
    assert value["verdict"]["cause"] == "unknown"
    assert read(value) == report.Report((rank,), Verdict("hung", cause="gpu"))


@pytest.mark.parametrize("gatherer", ["released", "current"])
def test_a_job_that_spans_both_versions_gets_its_verdict(released, gatherer):
    sources = (released, CURRENT) if gatherer == "released" else (CURRENT, released)
    with closing(Nodes(sources[0], 1)) as first, closing(Nodes(sources[1], 1)) as second:
        for node in (first, second):
            node.join(first.ports + second.ports, ranks_per_node=2, late=3)
        for _ in range(4):
            views = first.sample() + second.sample()
    assert [view["gatherer"] for view in views] == [True, False]
    for view in views:
        assert (view["verdict"], view["missing"]) == (["straggler", [3], "compute"], [])
