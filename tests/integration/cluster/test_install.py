"""The chart and the plain manifests, on a real API server and kubelet."""

import json
import shutil

import pytest
import yaml

from tests.integration.cluster import images
from tests.integration.cluster.discovery import discovering_prometheus, scrape_job_of
from tests.integration.cluster.node import ADDRESS, NAME, until
from tests.integration.cluster.release import CHART, PLATFORMS
from tests.support.exporter import fetch
from tests.support.standin import MIB
from tests.support.tools import ROOT

EVERY_OPTION = ROOT / "tests/integration/deploy/every-option.yaml"


def values_of(rows):
    return [value for _, value in rows]


def dry_run(node, namespace, *options):
    """Unlike Helm's dry run, this one fails on an unknown field or a Pod Security warning."""
    options = ["-n", namespace, "--set=image.repository=gpuvitals", *options]
    options += ["--kube-version", json.loads(node.kubectl("get", "--raw=/version"))["gitVersion"]]
    rendered = yaml.safe_load_all(node.helm("template", "gpuvitals", CHART, *options))
    built_in = [item for item in rendered if item and "coreos" not in item["apiVersion"]]
    strict = ["--dry-run=server", "--warnings-as-errors", "-f", "-"]
    return node.try_kubectl("apply", *strict, input=yaml.safe_dump_all(built_in))


@pytest.fixture(scope="module")
def restricted(node):
    node.create_namespace("restricted", "restricted")
    return "restricted"


@pytest.fixture(scope="module")
def permissive(node):
    node.kubectl("label", "namespace", "variants", "resource.kubernetes.io/admin-access=true")
    return "variants"


def test_prometheus_discovers_the_pod_and_returns_the_scripted_values(release, driver, query):
    driver.set(2, utilization=73, power_mw=312_000, memory_used=4096 * MIB)
    gpu = f'{{job="gpuvitals", instance="{NAME}", uuid="{driver.gpus[2].uuid}"}}'

    until(lambda: values_of(query(f"gpuvitals_utilization_ratio{gpu}")) == [0.73])
    until(lambda: values_of(query(f"gpuvitals_power_watts{gpu}")) == [312])
    until(lambda: values_of(query(f"gpuvitals_memory_used_bytes{gpu}")) == [4096 * MIB])
    until(lambda: values_of(query("count(gpuvitals_gpu_info)")) == [4])
    until(lambda: values_of(query("min(gpuvitals_collector_success)")) == [1])


def test_a_rolling_update_completes_and_the_series_continue(release, driver, query):
    until(lambda: query("gpuvitals_temperature_celsius"))
    before = release.pod["metadata"]["uid"]

    release.install(podAnnotations={"revision": "2"}).wait()
    driver.set(3, temperature=77)

    assert release.pod["metadata"]["uid"] != before
    history = 'max_over_time(gpuvitals_temperature_celsius{gpu="3"}[1h])'
    until(lambda: values_of(query(history)) == [77])


def test_the_pod_makes_way_for_a_driver_upgrade_and_returns(node, release):
    label = "nvidia.com/gpu.deploy.device-plugin"
    node.kubectl("label", "node", NAME, f"{label}=paused-for-driver-upgrade")
    try:
        until(lambda: not node.get("-n", release.namespace, "pods")["items"])
    finally:
        node.kubectl("label", "node", NAME, "--overwrite", f"{label}=true")
        release.wait()
    until(lambda: release.metrics().value("gpuvitals_driver_up") == 1)


def test_the_host_port_serves_on_the_node_address(node, release):
    with node.sandbox.network():
        until(lambda: b"gpuvitals_build_info" in fetch(f"http://{ADDRESS}:9477/metrics"))


def test_the_service_monitor_gives_the_labels_that_the_rules_expect(node, release, tmp_path):
    options = ["--set=image.repository=gpuvitals,serviceMonitor.enabled=true"]
    options += ["--show-only=templates/servicemonitor.yaml", "--namespace=gpuvitals"]
    monitor = yaml.safe_load(node.helm("template", "gpuvitals", CHART, *options))

    with discovering_prometheus(node, tmp_path, scrape_job_of(monitor)) as query:
        [(labels, _)] = until(lambda: query("up == 1"))

    assert labels == {"__name__": "up", "job": "gpuvitals", "instance": NAME}


def test_the_pod_stays_ready_while_the_driver_hangs(release, driver):
    until(lambda: release.metrics().value("gpuvitals_source_up", gpu=0, source="nvml") == 1)
    driver.fault("*", gpu=0, hang=True)
    try:
        until(lambda: release.metrics().value("gpuvitals_source_up", gpu=0, source="nvml") == 0)
        for probe in ("/health", "/ready"):
            assert release.get(probe)  # Any status but 200 raises.
        assert release.restarts() == 0
    finally:
        driver.clear_faults()
    until(lambda: release.metrics().value("gpuvitals_source_up", gpu=0, source="nvml") == 1)


def test_a_pause_file_on_the_node_pauses_the_pod(node, release, driver):
    until(lambda: release.metrics().select("gpuvitals_power_watts"))
    pause = node.sandbox.path("/run/gpuvitals/pause")
    pause.touch()
    try:
        until(lambda: not release.metrics().select("gpuvitals_power_watts"))
    finally:
        pause.unlink()
    until(lambda: len(release.metrics().select("gpuvitals_power_watts")) == len(driver.gpus))


def test_no_pod_is_placed_on_a_node_without_a_gpu_label(node, variant):
    variant("elsewhere", gpuNodeLabels=["example.com/absent"])

    def status():
        return node.get("-n", "variants", "daemonset", "elsewhere")["status"]

    until(lambda: status()["observedGeneration"])
    assert status()["desiredNumberScheduled"] == 0


def test_the_device_only_profile_serves_gpu_readings(variant, driver):
    driver.set(0, power_mw=123_000)
    device_only = variant("device-only", profile="device-only").wait()
    until(lambda: device_only.metrics().value("gpuvitals_power_watts", gpu=0) == 123)
    assert device_only.execute("id", "-u").stdout == "65532\n"


def test_pod_security_restricted_admits_only_the_device_only_profile(node, restricted):
    admitted = dry_run(node, restricted, "--set=profile=device-only,tls.secretName=tls")
    assert admitted.returncode == 0, admitted.stderr
    refused = dry_run(node, restricted)
    assert refused.returncode == 1
    assert "hostPID=true" in refused.stderr


@pytest.mark.parametrize("kernel_log", ["true", "false"])
def test_the_api_server_accepts_every_option(node, permissive, kernel_log):
    result = dry_run(node, permissive, "-f", EVERY_OPTION, f"--set=kernelLog={kernel_log}")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("values", sorted(PLATFORMS.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_api_server_accepts_each_platforms_values(node, permissive, values):
    result = dry_run(node, permissive, "-f", values)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("profile", ["device-only", "full"])
def test_the_plain_manifests_run_with_no_driver(node, tmp_path, profile):
    shutil.copytree(ROOT / "deploy/kubernetes" / profile, tmp_path / "base")
    repository, tag = images.EXPORTER.split(":")
    free_host_port = "- {op: remove, path: /spec/template/spec/containers/0/ports/0/hostPort}"
    overlay = {
        "resources": ["base"],
        "namespace": (namespace := f"plain-{profile}"),
        "images": [
            {"name": "registry.example.com/gpuvitals", "newName": repository, "newTag": tag}
        ],
        "patches": [{"target": {"kind": "DaemonSet"}, "patch": free_host_port}]
        * (profile == "full"),
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))

    node.kubectl("apply", "--warnings-as-errors", "-k", tmp_path)
    try:
        daemons = ["-n", namespace, "daemonset", "gpuvitals"]
        until(lambda: node.get(*daemons)["status"]["numberReady"] == 1)
    finally:
        node.kubectl("delete", "--wait=false", "-k", tmp_path)
