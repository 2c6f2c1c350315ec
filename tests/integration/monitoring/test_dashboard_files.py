"""What can be checked in the committed JSON with no server."""

import json
import re
from itertools import product

import pytest

from tests.integration.monitoring.shipped import DASHBOARDS, expressions, metric_names, panels
from tests.support.tools import ROOT

each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)

PANEL_TYPES = {"stat", "timeseries", "table", "bargauge", "state-timeline"}
BUILT_IN_VARIABLES = {
    "__range",
    "__interval",
    "__interval_ms",
    "__rate_interval",
    "__value",
    "__url_time_range",
}
# Each of Grafana's units, and the end of the name of a metric that can be shown in it.
UNIT_SOURCES = {
    "bps": "_bytes_per_second$",
    "bytes": r"_bytes$",
    "Bps": r"_bytes_total$|_bytes_per_second$",
    "celsius": r"_celsius$",
    "dateTimeFromNow": r"_timestamp_seconds$",
    "hertz": r"_hertz$",
    "percentunit": r"_ratio$|_total_bytes$|_seconds_total$",
    "s": r"_seconds(_total|_bucket)?$",
    "watt": r"_watts$",
    "watth": r"_joules_total$",
    "none": r"(?<!_bytes)(?<!_celsius)(?<!_hertz)(?<!_seconds)(?<!_watts)$",
}


def units_and_queries(panel):
    if panel["type"] != "table":
        return [(panel["fieldConfig"]["defaults"]["unit"], t["expr"]) for t in panel["targets"]]
    column_units = [
        setting["value"]
        for override in panel["fieldConfig"]["overrides"]
        for setting in override["properties"]
        if setting["id"] == "unit"
    ]
    return zip(column_units, (target["expr"] for target in panel["targets"]), strict=True)


# Only the older dashboard format is read by every current Grafana.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_json_is_what_the_generator_writes():
    pytest.importorskip("grafana_foundation_sdk", reason="the SDK needs Python 3.11")
    from grafana.generator.catalog import rendered

    committed = {path.name: path.read_text() for path in (ROOT / "grafana/dashboards").iterdir()}
    assert committed == rendered(), "run: python -m grafana.generator"


@each_dashboard
def test_it_needs_no_import_step_to_find_its_data_source(dashboard):
    """Provisioning never fills in an import's placeholders."""
    text = json.dumps(dashboard)
    assert "__inputs" not in text
    assert "DS_" not in text
    assert dashboard.get("id") is None
    source, *variables = dashboard["templating"]["list"]
    assert (source["name"], source["type"], source["query"]) == (
        "datasource",
        "datasource",
        "prometheus",
    )
    users = [variable for variable in variables if variable["type"] == "query"]
    users += [part for panel in panels(dashboard) for part in (panel, *panel["targets"])]
    assert {user["datasource"]["uid"] for user in users} == {"${datasource}"}


@each_dashboard
def test_it_defines_exactly_the_variables_that_it_uses(dashboard):
    used = set(re.findall(r"\$\{?([a-z_]+)", json.dumps(dashboard["panels"])))
    defined = {variable["name"] for variable in dashboard["templating"]["list"]}
    assert used - BUILT_IN_VARIABLES == defined


@each_dashboard
def test_every_panel_has_a_known_type_a_description_and_its_own_id(dashboard):
    ids = [panel["id"] for panel in dashboard["panels"]]
    assert len(set(ids)) == len(ids)
    for panel in panels(dashboard):
        assert panel["type"] in PANEL_TYPES
        assert panel["title"]
        assert panel["description"].endswith("."), panel["title"]
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0


@each_dashboard
def test_current_values_use_instant_queries_and_histories_use_ranges(dashboard):
    for panel in panels(dashboard):
        history = panel["type"] in {"timeseries", "state-timeline"}
        for target in panel["targets"]:
            assert (target["range"], target["instant"]) == (history, not history), panel["title"]


@each_dashboard
def test_units_fit_the_metrics_shown(dashboard):
    for panel in panels(dashboard):
        for unit, query in units_and_queries(panel):
            names = metric_names(query)
            if unit == "none" and "bool" in query:
                continue  # Counts GPUs that pass a test.
            if unit == "dateTimeFromNow" and "timestamp(" in query:
                continue  # The time is that of a sample.
            assert any(re.search(UNIT_SOURCES[unit], name) for name in names) or not names, query


@each_dashboard
def test_panels_fill_the_grid_with_no_gap_or_overlap(dashboard):
    cells = [
        cell
        for box in (panel["gridPos"] for panel in dashboard["panels"])
        for cell in product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    assert sorted(cells) == list(product(range(24), range(len(cells) // 24)))
    assert min(panel["gridPos"]["w"] for panel in panels(dashboard)) >= 4


@each_dashboard
def test_its_first_line_says_whether_the_data_is_simulated(dashboard):
    first_line = [panel for panel in panels(dashboard) if panel["gridPos"]["y"] == 1]
    (panel,) = (p for p in first_line if "gpuvitals_simulated" in p["targets"][0]["expr"])
    assert panel["fieldConfig"]["defaults"]["mappings"][0]["options"]["1"]["text"] == "SIMULATED"


@each_dashboard
def test_no_query_uses_the_labels_of_the_exporters_own_pod(dashboard):
    for expression in expressions(dashboard):
        assert not re.search(r"\b(exported_\w+|pod|namespace|container)\b", expression)


@each_dashboard
def test_every_selector_keeps_to_the_chosen_clusters(dashboard):
    variables = [v["query"] for v in dashboard["templating"]["list"][2:] if v["type"] == "query"]
    for query in expressions(dashboard) + variables:
        for name, rest in re.findall(r"(gpuvitals_[\w:]+|\bup(?=[{ )]))(.{0,20})", query):
            assert rest.startswith('{cluster=~"$cluster"'), name


def test_links_lead_to_a_dashboard_and_one_of_its_variables():
    variables = {
        dashboard["uid"]: {variable["name"] for variable in dashboard["templating"]["list"]}
        for dashboard in DASHBOARDS.values()
    }
    links = set(re.findall(r"/d/([\w-]+)\?var-(\w+)=", json.dumps(DASHBOARDS)))
    assert {uid for uid, _ in links} == {"gpuvitals-node", "gpuvitals-job"}
    assert all(name in variables[uid] for uid, name in links)
    for dashboard in DASHBOARDS.values():
        assert dashboard["links"][0]["tags"] == dashboard["tags"] == ["gpuvitals"]


def test_the_job_dashboard_leads_with_the_verdict_and_lateness():
    titles = [panel["title"] for panel in panels(DASHBOARDS["job"])]
    assert titles[:2] == ["Verdict", "Culprit"]
    assert "Lateness by rank" in titles[:8]


@each_dashboard
def test_the_links_to_the_others_are_in_sight_and_keep_the_data_source(dashboard):
    (link,) = dashboard["links"]
    assert "placement" not in link
    assert link["includeVars"]
