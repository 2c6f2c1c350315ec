import re
import subprocess

import pytest
import yaml

from tests.integration.monitoring.shipped import (
    ALERTS,
    RULE_FILES,
    RULE_TEST_FILES,
    RULES,
    metric_names,
)
from tests.support.tools import ROOT, require_tool

CASES = {path.stem: yaml.safe_load(path.read_text())["tests"] for path in RULE_TEST_FILES}
ALL_CASES = [case for cases in CASES.values() for case in cases]


def promtool(*args):
    command = [require_tool("promtool"), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_rules():
    promtool("check", "rules", "--lint-fatal", *RULE_FILES)


@pytest.mark.parametrize("path", RULE_TEST_FILES, ids=lambda path: path.stem)
def test_rules_behave_as_their_test_file_says(path):
    promtool("test", "rules", path)


@pytest.mark.parametrize("alert", ALERTS)
def test_a_rule_test_sees_the_alert_quiet_then_firing_then_cleared(alert):
    stories = [
        "".join(
            "F" if check["exp_alerts"] else "-"
            for check in case.get("alert_rule_test", [])
            if check["alertname"] == alert
        )
        for case in ALL_CASES
    ]
    assert any("-F-" in story for story in stories)


def test_every_recording_rule_has_a_rule_test():
    tested = " ".join(c["expr"] for case in ALL_CASES for c in case.get("promql_expr_test", []))
    assert [rule["record"] for rule in RULES if rule.get("record", "") not in tested] == []


def test_the_healthy_data_has_every_metric_that_an_alert_reads():
    """Otherwise an alert would be quiet there only for lack of data."""
    only_during_a_fault = {
        "gpuvitals_driver_unavailable_info",
        "gpuvitals_job_cause_info",
        "gpuvitals_probe_pages_omitted",
        "gpuvitals_sample_stage_failed_info",
    }
    given = metric_names(" ".join(row["series"] for row in CASES["healthy"][0]["input_series"]))
    read = metric_names(" ".join(alert["expr"] for alert in ALERTS.values()))
    assert read - given == only_during_a_fault


def test_the_runbook_has_an_entry_for_each_alert_and_no_other():
    runbook = (ROOT / "docs/alerts.md").read_text()
    entries = dict(re.findall(r"^### (GpuVitals\w+)\n\n\*\*(\w+)", runbook, re.MULTILINE))
    severities = {name: alert["labels"]["severity"] for name, alert in ALERTS.items()}
    assert {name: severity.lower() for name, severity in entries.items()} == severities
    for name, alert in ALERTS.items():
        assert alert["annotations"]["runbook"] == f"docs/alerts.md#{name.lower()}"
        assert alert["annotations"]["runbook_url"] == alert["annotations"]["runbook"]
