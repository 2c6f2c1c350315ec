"""The dashboards and rules on a real Prometheus that scrapes the demo."""

import time

import pytest

from tests.integration.monitoring.shipped import (
    DASHBOARDS,
    RULE_FILES,
    RULES,
    Viewer,
    panel_titled,
    panels,
)
from tests.support.exporter import Exporter
from tests.support.prometheus import Prometheus
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# What Kubernetes discovery commonly puts on a target: the exporter's own pod.
EXPORTER_POD = {"namespace": "monitoring", "pod": "gpuvitals-old", "container": "exporter"}


def scrape_job(demo, node, honor_labels, pods):
    targets = [
        {"targets": [demo.address], "labels": {**EXPORTER_POD, "pod": pod, "instance": node}}
        for pod in pods
    ]
    return {"job_name": node, "honor_labels": honor_labels, "static_configs": targets}


@pytest.fixture(scope="module")
def demo():
    with Exporter(command="demo") as exporter:
        yield exporter


@pytest.fixture(scope="module")
def prometheus(demo, tmp_path_factory):
    """Two nodes. On node-a a rolling update is under way, so each series is there twice."""
    jobs = [
        scrape_job(demo, "node-a", False, ["gpuvitals-old", "gpuvitals-new"]),
        scrape_job(demo, "node-b", True, ["gpuvitals-other"]),
    ]
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "scrape_configs": jobs,
    }
    folder = tmp_path_factory.mktemp("prometheus")
    with Prometheus(folder, config=config, rule_files=RULE_FILES) as server:
        scraped = "count_over_time(gpuvitals_rank_step_seconds_count{rank='0'}[1m]) >= 3"
        eventually(lambda: len(server.query(scraped)) == 3, timeout=90)
        yield server


def viewer(prometheus, name, **chosen):
    window = {"span": 120, "step": 2, "rate_interval": 20}
    return Viewer(prometheus, DASHBOARDS[name], time.time(), **window, **chosen)


def shown(prometheus, name, title, **chosen):
    return viewer(prometheus, name, **chosen).run(panel_titled(name, title)["targets"][0])


def wait_until_none_is_left(items, is_done):
    """Some things take the demo a while: a verdict, or the GPU that throttles now and then."""
    deadline = time.monotonic() + 90
    while (items := [item for item in items if not is_done(item)]) and time.monotonic() < deadline:
        time.sleep(1)
    return items


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_of_every_panel_and_variable_returns_data(prometheus, name):
    queries = [(p["title"], target) for p in panels(DASHBOARDS[name]) for target in p["targets"]]
    empty = wait_until_none_is_left(queries, lambda query: viewer(prometheus, name).run(query[1]))
    assert [(title, target["expr"]) for title, target in empty] == []
    # These targets have no cluster label, and every panel works all the same.
    options = viewer(prometheus, name).options
    assert [variable for variable in options if not options[variable]] == ["cluster"]


@pytest.mark.parametrize("name", DASHBOARDS)
def test_legends_and_table_columns_name_labels_that_the_query_returns(prometheus, name):
    view = viewer(prometheus, name)
    for panel in panels(DASHBOARDS[name]):
        for target in panel["targets"]:
            for labels, _ in view.run(target):
                if panel["type"] == "table":
                    named = panel["transformations"][1]["options"]["renameByName"]
                    assert labels.keys() <= named.keys(), panel["title"]
                else:
                    legend = target["legendFormat"]
                    assert legend.count("{{") == sum(f"{{{{{x}}}}}" in legend for x in labels)


def test_every_rule_evaluates_and_every_recording_rule_has_data(prometheus):
    recorded = [rule["record"] for rule in RULES if "record" in rule]
    assert wait_until_none_is_left(recorded, prometheus.query) == []
    loaded = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert len(loaded) == len(RULES)
    assert [(rule["name"], rule["lastError"]) for rule in loaded if rule.get("lastError")] == []


def test_the_recorded_lateness_names_the_same_rank_as_the_verdict(prometheus):
    agreement = "topk(1, rank:gpuvitals_lateness_seconds:mean5m) and on (rank) {}"
    eventually(lambda: prometheus.query(agreement.format("gpuvitals_job_culprit_info")), timeout=90)


def test_job_alerts_and_waste_have_the_demos_owners(prometheus):
    ((labels, _),) = eventually(lambda: prometheus.query("job_id:gpuvitals_owner_and_culprit:info"))
    assert (labels["name"], labels["workload_namespace"]) == ("llm-pretrain", "research")
    # The notebook's GPU is on both nodes, and counts once on the one that is scraped twice.
    idle = 'sum(team_user:gpuvitals_idle_gpus:sum{team="growth"})'
    eventually(lambda: prometheus.query(idle) == [({}, 2)])


@pytest.mark.parametrize("node", ["node-a", "node-b"], ids=["relabelled", "honor_labels"])
def test_owners_are_the_workloads_and_not_the_exporters_pod(prometheus, demo, node):
    pods = {s.labels["workload_pod"] for s in demo.metrics().select("gpuvitals_workload_info")}
    rows = shown(prometheus, "node", "Owners", node=node)
    assert {labels.get("workload_pod", "") for labels, _ in rows} == pods
    ((idle, count),) = shown(prometheus, "fleet", "Idle GPUs by owner", nodes=node)
    assert (idle["workload_pod"], count) == ("notebook-0", [1])


def test_the_fleet_counts_each_gpu_once_and_says_that_it_is_simulated(prometheus):
    assert shown(prometheus, "fleet", "GPUs") == [({}, [16])]
    assert shown(prometheus, "fleet", "GPUs down") == [({}, [0])]
    assert shown(prometheus, "fleet", "Exporters down") == [({}, [0])]
    for name in DASHBOARDS:
        assert shown(prometheus, name, "Data") == [({}, [1])]


def test_the_job_dashboard_names_the_demos_straggler(prometheus, demo):
    def agrees():
        culprit = demo.metrics().select("gpuvitals_job_culprit_info")[0].labels
        named = [labels["text"] for labels, _ in shown(prometheus, "job", "Culprit")]
        assert named == [f"rank {culprit['rank']}: {culprit['cause']}"]
        assert shown(prometheus, "job", "Verdict") == [({"state": "straggler"}, [1])]
        return shown(prometheus, "job", "Lateness by rank")[0][0] == {"rank": culprit["rank"]}

    eventually(agrees, timeout=90)
