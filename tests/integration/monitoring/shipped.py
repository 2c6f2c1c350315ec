"""The committed dashboards and rules, and their queries as Grafana would send them."""

import json
import re

import yaml

from tests.support.tools import ROOT

RULE_FILES = sorted((ROOT / "deploy/prometheus/rules").glob("*.yml"))
RULE_TEST_FILES = sorted((ROOT / "deploy/prometheus/tests").glob("*.yml"))
RULES = [
    rule
    for path in RULE_FILES
    for group in yaml.safe_load(path.read_text())["groups"]
    for rule in group["rules"]
]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
DASHBOARDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted((ROOT / "grafana/dashboards").glob("*.json"))
}


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def panel_titled(dashboard_name, title):
    (found,) = (panel for panel in panels(DASHBOARDS[dashboard_name]) if panel["title"] == title)
    return found


def expressions(dashboard):
    return [target["expr"] for panel in panels(dashboard) for target in panel["targets"]]


def metric_names(expression):
    """The exporter's metrics in an expression; a recorded series has a colon before its name."""
    return set(re.findall(r"(?<![\w:])gpuvitals_\w+", expression))


class Viewer:
    """Opens a dashboard as Grafana does: fills in its variables, then runs a panel's queries."""

    def __init__(self, prometheus, dashboard, end, *, span, step, rate_interval, **chosen):
        self._prometheus = prometheus
        self._range = {"start": end - span, "end": end, "step": step}
        self.values = {
            "__range": f"{span}s",
            "__interval": f"{step}s",
            "__interval_ms": str(1000 * step),
            "__rate_interval": f"{rate_interval}s",
        }
        self.options = {}
        for variable in dashboard["templating"]["list"]:
            if variable["type"] != "datasource":
                name = variable["name"]
                self.options[name] = self._options(variable)
                default = variable.get("allValue") or self.options[name][0]
                self.values[name] = chosen.get(name, default)

    def _options(self, variable):
        if variable["type"] == "custom":
            return variable["query"].split(",")
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        return self._prometheus.api(f"label/{label}/values", **{"match[]": self._filled(series)})

    def _filled(self, expression):
        return re.sub(r"\$([a-z_]+)", lambda match: self.values[match[1]], expression)

    def run(self, target):
        """The series that a query draws, as (labels, values). NaN draws nothing."""
        query = self._filled(target["expr"])
        if target.get("instant"):
            rows = self._prometheus.api("query", query=query, time=self._range["end"])["result"]
            series = [(row["metric"], [row["value"]]) for row in rows]
        else:
            rows = self._prometheus.api("query_range", query=query, **self._range)["result"]
            series = [(row["metric"], row["values"]) for row in rows]
        drawn = [(labels, [float(v) for _, v in points if v != "NaN"]) for labels, points in series]
        return [(labels, values) for labels, values in drawn if values]
