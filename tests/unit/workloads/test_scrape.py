"""A whole exporter, between the stand-in driver and a real gRPC server."""

import pytest

from tests.support.exporter import Exporter
from tests.support.host import Host
from tests.support.kubelet import claim, pod
from tests.support.prometheus import Prometheus, promtool_complaints
from tests.support.standin import MIB, Mig, Process, StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SHARERS = {101: "a", 102: "b", 103: "c"}


@pytest.fixture(scope="module")
def node(tmp_path_factory, running_kubelet):
    folder = tmp_path_factory.mktemp("node")
    driver, host = StandIn(folder / "driver", gpus=3), Host(folder)
    for gpu, minor in enumerate((2, 0, 1)):
        driver.set(gpu, minor=minor, power_mw=300_000)
    for pid, name in SHARERS.items():
        host.pod_process(pid, name, cmdline="train\0--token=hunter2\0", environ="KEY=hunter2\0")
    flags = [f"--path.pod-resources={running_kubelet.socket}", *host.flags()]
    flags += ["--sample.interval=100ms", "--cuda.memory=off", "--dcgm.compat=classic"]
    with Exporter(*flags, env=driver.env) as exporter:
        yield driver, exporter


@pytest.fixture
def driver(node):
    for gpu in range(3):
        node[0].set_processes(gpu, {})
        node[0].set_mig(gpu, None)
    return node[0]


@pytest.fixture
def exporter(node):
    return node[1]


def by_pod(metrics, name, *labels):
    return {
        (sample.labels["workload_pod"], *map(sample.labels.get, labels)): sample.value
        for sample in metrics.select(name)
    }


def scrape_where(exporter, condition):
    return eventually(lambda: condition(metrics := exporter.metrics()) and metrics)


@pytest.mark.parametrize("kind", ["compute", "mps"])
def test_every_sharer_is_shown_with_its_own_memory_and_the_card_once(
    driver, exporter, kubelet, kind
):
    uuid = driver.gpus[0].uuid
    kubelet.answer(*(pod(name, f"{uuid}::{n}") for n, name in enumerate("abcd")))
    sizes = {101: 100 * MIB, 102: (200 if kind == "mps" else 300) * MIB, 103: None}
    driver.set_processes(0, {pid: Process(size, kind=kind) for pid, size in sizes.items()})
    owners = {(name, "0"): 1 for name in "abcd"}
    memory = {("a",): sizes[101], ("b",): sizes[102]}
    metrics = scrape_where(
        exporter,
        lambda metrics: (
            by_pod(metrics, "gpuvitals_workload_info", "gpu") == owners
            and by_pod(metrics, "gpuvitals_workload_memory_bytes") == memory
        ),
    )
    assert by_pod(metrics, "gpuvitals_process_memory_bytes") == memory
    assert metrics.value("gpuvitals_power_watts", gpu=0) == 300
    assert metrics.value("DCGM_FI_DEV_POWER_USAGE", gpu=0) == 300
    assert "hunter2" not in metrics.text + exporter.get("/json").decode()
    ours = (line for line in metrics.text.splitlines(keepends=True) if "DCGM_" not in line)
    assert promtool_complaints("".join(ours)) == ""


def test_mig_instances_have_owners_and_an_ambiguous_claim_is_counted(driver, exporter, kubelet):
    uuids = driver.set_mig(1, [Mig(1, "3g.40gb"), Mig(5, "2g.20gb"), Mig(9), Mig(10), Mig(11)])
    driver.set_processes(1, {101: Process(MIB, gpu_instance=11)})
    kubelet.answer(
        pod("by-uuid", uuids[0] + "::1", resource="nvidia.com/mig-3g.40gb"),
        pod("by-claim", claims=[claim("gpu-0-mig-2g20gb-14-4")]),
        pod("on-gke", "nvidia0/gi9"),
        pod("ambiguous", claims=[claim("gpu-0-mig-1g10gb-19-6")]),
        pod("whole", claims=[claim("gpu-2")]),
    )
    placed = {"by-uuid": "1", "by-claim": "5", "on-gke": "9", "a": "11"}
    wanted = {(name, "1", instance): 1 for name, instance in placed.items()}
    metrics = scrape_where(
        exporter,
        lambda metrics: (
            by_pod(metrics, "gpuvitals_mig_workload_info", "gpu", "gpu_instance") == wanted
        ),
    )
    assert metrics.value("gpuvitals_workload_info", workload_pod="whole", gpu=0) == 1
    assert metrics.select("gpuvitals_workload_info", gpu=2) == []
    assert metrics.value("gpuvitals_attribution_unresolved", kind="dra_claim") == 1
    assert len(metrics.select("gpuvitals_power_watts")) == 3


def test_a_huge_reply_is_accepted_and_an_error_costs_no_device_metric(driver, exporter, kubelet):
    kubelet.answer(pod('last"\\\n', driver.gpus[2].uuid), padding=6 << 20)
    shown = 'last"\\\N{REPLACEMENT CHARACTER}'
    scrape_where(exporter, lambda m: m.value("gpuvitals_workload_info", workload_pod=shown))
    kubelet.answer(error="rejected by rate limit")
    metrics = scrape_where(
        exporter, lambda m: m.value("gpuvitals_attribution_up", source="kubelet") == 0
    )
    assert metrics.value("gpuvitals_attribution_unavailable_info", reason="refused") == 1
    assert len(metrics.select("gpuvitals_power_watts")) == 3
    assert {one.labels["gpu"] for one in metrics.select("DCGM_FI_DEV_POWER_USAGE")} == set("012")


def test_a_query_names_the_workload_and_not_the_exporters_pod(driver, exporter, kubelet, tmp_path):
    kubelet.answer(pod("train", driver.gpus[0].uuid))
    labels = {"namespace": "monitoring", "pod": "gpuvitals-x", "container": "exporter"}
    target = [{"targets": [exporter.address], "labels": labels}]
    jobs = [
        {"job_name": str(honor), "honor_labels": honor, "static_configs": target}
        for honor in (True, False)
    ]

    def pods(query, label):
        return {(row["job"], row.get(label), value) for row, value in prometheus.query(query)}

    joined = (
        "gpuvitals_workload_info * on (job, instance, uuid) group_left () gpuvitals_power_watts"
    )
    with Prometheus(tmp_path, config={"scrape_configs": jobs}) as prometheus:
        wanted = {("True", "train", 300), ("False", "train", 300)}
        eventually(lambda: pods(joined, "workload_pod") == wanted)
        power = 'DCGM_FI_DEV_POWER_USAGE{gpu="0"}'
        assert ("True", "train", 300) in pods(power, "pod")
        assert ("False", "train", 300) in pods(power, "exported_pod")
