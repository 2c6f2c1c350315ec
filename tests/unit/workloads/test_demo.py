import re
from pathlib import Path

import pytest

from tests.support.exporter import Exporter
from tests.support.prometheus import Prometheus
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[3] / "docs/ownership.md"


@pytest.fixture(scope="module")
def demo():
    with Exporter("--dcgm.compat=classic", command="demo") as exporter:
        yield exporter


def test_the_demo_has_an_idle_and_a_partitioned_owner_in_both_name_sets(demo):
    metrics = demo.metrics()
    (idle,) = metrics.select("gpuvitals_workload_info", workload_pod="notebook-0")
    assert metrics.value("gpuvitals_utilization_ratio", gpu=idle.labels["gpu"]) == 0
    assert metrics.value("DCGM_FI_DEV_GPU_UTIL", pod="notebook-0") == 0
    assert metrics.select("gpuvitals_mig_workload_info", workload_namespace="serving")


def test_the_manuals_queries_join_rank_gpu_pod_and_health(demo, tmp_path):
    block = re.search(r"```promql\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    load, memory, health = block.split("\n\n")

    def values_of(query, label):
        return {row[label] for row, _ in prometheus.query(query)}

    with Prometheus(tmp_path, [demo.address]) as prometheus:
        (rank, _), *_ = eventually(lambda: prometheus.query(health))
        assert {"rank", "uuid", "state"} <= rank.keys()
        assert rank["workload_pod"] == "llm-pretrain-0"
        assert values_of(load, "workload_pod") == {"llm-pretrain-0", "notebook-0"}
        assert values_of(memory, "workload_namespace") == {"research", "serving"}
