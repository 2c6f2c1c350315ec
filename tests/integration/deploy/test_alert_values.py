"""The chart's values that choose, label and link the alerts."""

import subprocess

import pytest
import yaml

from tests.integration.monitoring.shipped import ALERTS
from tests.support.tools import require_tool

RUNBOOK = "https://wiki.example.org/gpu/alerts"
DISABLED = {"GpuVitalsJobSlow", "GpuVitalsUnwatchedWorkloadLooksHung"}  # One is a whole group.


def test_alerts_can_be_disabled_labelled_and_linked(render, tmp_path):
    values = {
        "enabled": True,
        "runbookUrl": RUNBOOK,
        "teamLabel": "example.org/cost-centre",
        "alertLabels": {"route": "gpu-ops"},
        "alerts": {
            **{name: {"enabled": False} for name in DISABLED},
            "GpuVitalsJobHung": {"labels": {"severity": "warning", "route": "owner"}},
        },
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump({"prometheusRule": values}))
    [rendered] = render(f"--values={tmp_path}/values.yaml")["PrometheusRule"]
    groups = rendered["spec"]["groups"]
    assert all(group["rules"] for group in groups)
    rules = {rule.get("alert") or rule["record"]: rule for g in groups for rule in g["rules"]}

    assert ALERTS.keys() - rules.keys() == DISABLED
    assert rules["GpuVitalsJobHung"]["labels"] == {"severity": "warning", "route": "owner"}
    for name in ALERTS.keys() - DISABLED - {"GpuVitalsJobHung"}:
        assert rules[name]["labels"] == {**ALERTS[name]["labels"], "route": "gpu-ops"}
        link = {"runbook_url": f"{RUNBOOK}#{name.lower()}"}
        assert rules[name]["annotations"] == ALERTS[name]["annotations"] | link
    team = rules["pod:gpuvitals_team:info"]
    assert 'label="example.org/cost-centre"' in team["expr"]
    assert "labels" not in team

    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rendered["spec"]))
    check = [require_tool("promtool"), "check", "rules", tmp_path / "rules.yml"]
    subprocess.run(check, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("alerts.GpuVitalsJobHang.enabled=false", "no alert named GpuVitalsJobHang"),
        ("alerts.GpuVitalsJobHung.disabled=true", "disabled"),
        ("alertLabels.on-call=ops", "on-call"),
        ("runbookUrl=wiki/alerts", "runbookUrl"),
    ],
)
def test_a_mistake_is_refused_by_name(helm_template, setting, named):
    result = helm_template("--set=prometheusRule.enabled=true", f"--set=prometheusRule.{setting}")
    assert result.returncode != 0
    assert named in result.stderr
