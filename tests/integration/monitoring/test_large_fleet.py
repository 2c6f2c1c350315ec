"""The dashboards over 1,000 GPUs: the demo's node, copied into a real Prometheus's past."""

import subprocess
import time

import pytest

from tests.integration.monitoring.shipped import (
    DASHBOARDS,
    Viewer,
    expressions,
    metric_names,
    panels,
)
from tests.support.exporter import Exporter
from tests.support.prometheus import Prometheus
from tests.support.tools import require_tool
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NODES = 125
MOST_LINES = 24
MOST_ROWS = 200
USED = metric_names(" ".join(e for board in DASHBOARDS.values() for e in expressions(board)))


def copies(sample, end):
    """One series for each node, all in one job. Which node is highest changes between scrapes."""
    for node in range(NODES):
        labels = {**sample.labels, "instance": f"node-{node}", "job": "gpuvitals"}
        if "rank" in labels:
            labels["rank"] = str(8 * node + int(labels["rank"]))
        spelled = ",".join(f'{name}="{value}"' for name, value in labels.items())
        varies = sample.name.endswith(("_celsius", "_seconds", "_bytes"))
        grows = sample.name.endswith(("_total", "_count", "_bucket"))
        for scrape in range(3):
            value = sample.value + varies * ((node + 40 * scrape) % NODES) + grows * scrape
            yield f"{sample.name}{{{spelled}}} {value} {end - 60 + 30 * scrape}\n"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Exporter(command="demo") as demo:
        eventually(lambda: demo.metrics().select("gpuvitals_rank_lateness_seconds"), timeout=90)
        samples = [sample for sample in demo.metrics().samples if sample.name in USED]
    end = int(time.time()) // 7200 * 7200 - 7200 + 600  # Well inside one two-hour block.
    with (folder / "history").open("w") as history:
        for sample in samples:
            history.writelines(copies(sample, end))
        history.write("# EOF\n")
    backfill = ["tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data"]
    subprocess.run([require_tool("promtool"), *backfill], check=True, capture_output=True)
    with Prometheus(folder) as prometheus:
        assert prometheus.query(f"count(gpuvitals_gpu_info @ {end})") == [({}, 1000)]
        yield prometheus, end


# The other dashboard reads recorded series, which this history lacks.
@pytest.mark.parametrize("name", ["fleet", "job", "node"])
def test_no_panel_grows_with_the_fleet(fleet, name):
    prometheus, end = fleet
    view = Viewer(prometheus, DASHBOARDS[name], end, span=3600, step=30, rate_interval=120)
    sizes = {
        panel["title"]: (panel["type"], max(len(view.run(target)) for target in panel["targets"]))
        for panel in panels(DASHBOARDS[name])
    }
    for title, (kind, size) in sizes.items():
        assert size <= (MOST_ROWS if kind == "table" else MOST_LINES), title
    full = {"fleet": ("Hottest GPUs", 10), "node": ("GPUs", 8), "job": ("Lateness over time", 16)}
    title, size = full[name]
    assert sizes[title][1] == size
