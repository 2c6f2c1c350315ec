"""The lean set of collectors, for large fleets."""

from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.scrape import LEAN_COLLECTORS, enabled_collectors
from gpuvitals.settings import Settings
from tools import series


def test_it_keeps_every_critical_alert():
    lost = series.alerts_without_data(series.LEAN)
    assert lost
    assert [rule["alert"] for rule in lost if rule["labels"]["severity"] == "critical"] == []


def test_a_collectors_own_flag_wins():
    settings = Settings(collector_set="lean", collectors={"rank": True, "links": False})
    names = {collector.name for collector in enabled_collectors(settings)}
    assert names == {*LEAN_COLLECTORS, "rank"} - {"links", "dcgm"}
    assert set(LEAN_COLLECTORS) <= collector_classes().keys()
