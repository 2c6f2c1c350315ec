import gzip
import json
from dataclasses import replace

import pytest
from msgspec import structs

from gpuvitals.collectors import DeviceCollector, SourceCollector
from gpuvitals.collectors.base import Family, SnapshotCollector
from gpuvitals.collectors.encoder import OPENMETRICS, TEXT
from gpuvitals.collectors.scrape import Scraper
from gpuvitals.demo.node import SimulatedNode
from gpuvitals.http.server.messages import JSON
from gpuvitals.http.server.negotiation import accepts_gzip, metrics_format
from gpuvitals.http.server.rendering import Renderings
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from tests.support.exporter import Metrics

PROMETHEUS_3 = (
    "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.6,"
    "application/openmetrics-text;version=0.0.1;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
)


@pytest.fixture
def snapshot():
    return Snapshot(1.0, True, *SimulatedNode(Settings()).sample())


class HalfBroken(SnapshotCollector):
    name = "half_broken"
    declared = (Family("first_half", "gauge", "Comes before the error."),)

    def families(self, snapshot):
        yield self.declared[0].single(1)
        raise RuntimeError("a bug")


def test_a_collector_that_raises_costs_only_its_own_families(snapshot, caplog):
    scraper = Scraper(Settings(), [DeviceCollector, HalfBroken, SourceCollector])

    scraper.render(snapshot, openmetrics=False)
    metrics = Metrics(scraper.render(snapshot, openmetrics=False).decode())

    success = {
        s.labels["collector"]: s.value for s in metrics.select("gpuvitals_collector_success")
    }
    assert success == {"device": 1, "half_broken": 0, "source": 1}
    assert metrics.value("first_half") is None
    assert len(metrics.select("gpuvitals_power_watts")) == 8
    assert metrics.value("gpuvitals_driver_up") == 1
    assert metrics.value("gpuvitals_collector_duration_seconds", collector="device") > 0
    assert caplog.text.count("RuntimeError: a bug") == 1


def test_a_snapshot_is_rendered_once_per_format_and_only_when_asked_for(snapshot, monkeypatch):
    rendered, latest = [], [snapshot]
    monkeypatch.setattr(DeviceCollector, "families", lambda _, seen: rendered.append(seen) or ())
    renderings = Renderings(Settings(), lambda: latest[-1])
    assert rendered == []

    assert gzip.decompress(renderings.body(TEXT, gzip=True)) == renderings.body(TEXT)
    renderings.body(OPENMETRICS)
    renderings.body(OPENMETRICS)
    latest += [replace(snapshot, taken_at=2.0), replace(snapshot, taken_at=3.0)]
    renderings.body(TEXT)

    assert [seen.taken_at for seen in rendered] == [1.0, 1.0, 3.0]


def test_a_path_that_is_not_utf_8_does_not_cost_the_json(snapshot):
    driver = structs.replace(
        snapshot.driver, state=replace(snapshot.driver.state, detail="/\udcff")
    )
    body = Renderings(Settings(), lambda: replace(snapshot, driver=driver)).body(JSON)

    assert json.loads(body)["driver"]["reason"] == "/?"  # Strict parsers refuse a lone surrogate.


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("", TEXT),
        ("*/*", TEXT),
        (PROMETHEUS_3, OPENMETRICS),
        ("Application/OpenMetrics-Text", OPENMETRICS),
        ("text/plain;q=0.9, application/openmetrics-text;q=0.1", TEXT),
        ("application/openmetrics-text;q=0", TEXT),
        ("application/openmetrics-text;q=high,;;=", TEXT),
    ],
)
def test_the_format_follows_accept(accept, expected):
    assert metrics_format(accept) == expected


def test_gzip_follows_accept_encoding():
    headers = ["gzip", "br, GZIP;q=0.5", "*", "", "identity", "gzip;q=0", "*, gzip;q=0"]

    assert [accepts_gzip(header) for header in headers] == [True] * 3 + [False] * 4
