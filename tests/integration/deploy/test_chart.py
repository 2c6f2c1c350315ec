"""What the chart renders. tests/integration/cluster runs it."""

import argparse
import base64
import json
import re
import subprocess
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path

import pytest
import yaml

import gpuvitals
from deploy import generate
from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.collectors import collector_classes
from tests.integration.cluster.node import find_tool
from tests.integration.cluster.release import CHART
from tests.support.tools import ROOT

EVERY_OPTION = Path(__file__).with_name("every-option.yaml")
STALE = "out of date: run deploy/generate.py"


def pod_of(objects):
    return objects["DaemonSet"][0]["spec"]["template"]["spec"]


def variables_of(container):
    return {entry["name"]: entry.get("value", "") for entry in container["env"]}


def settings_of(objects, etc="/etc/gpuvitals"):
    [container] = json.loads(
        json.dumps(pod_of(objects)["containers"]).replace("/etc/gpuvitals", str(etc))
    )
    command, *flags = container["args"]
    assert command == "serve"
    add_flags(parser := argparse.ArgumentParser())
    variables = variables_of(container)
    sysfs = variables.pop("GPUVITALS_PATH_SYSFS", "/sys")  # That folder exists only in the pod.
    return replace(settings_from(parser.parse_args(flags), variables), sysfs=sysfs)


def is_placed_on(objects, labels):
    def holds(key, operator, values=()):
        return {"Exists": key in labels, "NotIn": labels.get(key) not in values}[operator]

    affinity = pod_of(objects)["affinity"]["nodeAffinity"]
    terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return any(all(holds(**rule) for rule in term["matchExpressions"]) for term in terms)


@pytest.fixture(scope="module")
def default(render):
    return render()


@pytest.fixture(scope="module")
def everything(render):
    return render("-f", EVERY_OPTION)


def test_the_charts_copies_of_rules_and_dashboards_are_current():
    copies = {path: path.read_text() for path in CHART.glob("files/*/*")}
    is_current = copies == generate.chart_copies()
    assert is_current, STALE


def test_the_plain_manifests_are_current():
    for path, text in generate.plain_manifests(find_tool("helm")).items():
        assert path.read_text() == text, STALE


def test_the_chart_and_the_example_name_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == gpuvitals.__version__
    example = (ROOT / "deploy/examples/kubernetes-job.yaml").read_text()
    assert f"/gpuvitals:{gpuvitals.__version__}\n" in example


def test_helm_lint_finds_nothing():
    command = [find_tool("helm"), "lint", "--strict", CHART, "-f", EVERY_OPTION]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_default_claims_no_gpu_and_is_not_privileged(default):
    [container] = pod_of(default)["containers"]
    assert "nvidia" not in json.dumps(container["resources"])
    assert "privileged" not in container["securityContext"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_PTRACE"]}
    writable = [mount["mountPath"] for mount in container["volumeMounts"] if not mount["readOnly"]]
    assert writable == [settings_of(default).state_dir]
    assert set(default) == {"DaemonSet", "Service", "ServiceAccount"}


def test_the_default_mounts_what_the_exporter_reads(default):
    settings = settings_of(default)
    mounts = {mount["mountPath"] for mount in pod_of(default)["containers"][0]["volumeMounts"]}
    folders = (Path(settings.pod_resources).parent, Path(settings.pause_file).parent)
    sysfs = (f"{settings.sysfs}/{name}" for name in ("bus", "class", "devices"))
    assert mounts == {settings.pod_logs, settings.state_dir, *sysfs, *map(str, folders)}


def test_values_become_the_exporters_settings(everything, tmp_path):
    files = [f"config/{name}" for name in everything["Secret"][0]["data"]]
    for file in (*files, "client/client.yml"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    expected = {
        "listen_addresses": (("", 9400),),
        "sample_interval": 0.5,
        "sample_timeout": 10,
        "recent_window": 30,
        "job_retention": 600,
        "allowed_origins": ("https://gpus.example.com",),
        "gpm": False,
        "expect_gpus": 8,
        "rdma_exclude": ("mlx5_bond_*", "mlx5_3:1"),
        "collector_set": "lean",
        "kubernetes_api": True,
        "pod_labels": ("team", "kueue.x-k8s.io/queue-name"),
        "exit_for_restart": True,
        "dcgm_hpc_job_mapping_dir": "/var/lib/job-mapping",
        "latency_window": 120,
        "job_hang_after": 90,
        "cuda_memory": "hold",
        "log_level": "debug",
        "log_format": "json",
        "enable_sd": True,
        "collectors": {"process": False, "device": True},
        "dcgm_compat": "4.9",
        "dcgm_counters": f"{tmp_path}/config/counters.csv",
        "web_config_file": f"{tmp_path}/config/web.yml",
        "client_config_file": f"{tmp_path}/client/client.yml",
        "peers_allow": (ip_network("192.0.2.0/24"), ip_network("2001:db8::/32")),
    }
    settings = settings_of(everything, tmp_path)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_commands_in_the_pod_get_the_pause_file_and_the_client_settings(everything):
    [container] = pod_of(everything)["containers"]
    assert {"GPUVITALS_PAUSE_FILE", "GPUVITALS_CLIENT_CONFIG_FILE"} <= set(variables_of(container))


def test_the_schema_lists_every_collector():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["properties"]["collectors"]["propertyNames"]["enum"] == list(collector_classes())


@pytest.mark.parametrize("options", [[], ["--set-json=gpuNodeLabels=[]"]])
def test_the_pod_leaves_a_node_that_the_gpu_operator_has_paused(render, options):
    objects = render(*options)
    node = {
        "nvidia.com/gpu.present": "true",
        "feature.node.kubernetes.io/pci-10de.present": "true",
        "nvidia.com/gpu.deploy.dcgm-exporter": "false",
    }
    assert is_placed_on(objects, node)
    for operand in ("device-plugin", "client", "dra-validator", "dcgm-exporter-dra"):
        label = f"nvidia.com/gpu.deploy.{operand}"
        assert is_placed_on(objects, node | {label: "true"})
        assert not is_placed_on(objects, node | {label: "paused-for-driver-upgrade"})
        assert not is_placed_on(objects, node | {label: "paused-for-mig-change"})


def test_a_date_as_the_image_tag_keeps_its_digits(render, tmp_path):
    (tmp_path / "values.yaml").write_text("image: {tag: 20261225}\n")
    [container] = pod_of(render("-f", tmp_path / "values.yaml"))["containers"]
    assert container["image"] == "image:20261225"


def test_the_device_only_profile_opens_no_cuda_context(render):
    assert settings_of(render("--set=profile=device-only")).cuda_memory == "off"


def test_a_bare_off_in_yaml_switches_cuda_off(render, tmp_path):
    (tmp_path / "values.yaml").write_text("cudaMemory: off\ndcgm: {compat: off}\n")
    settings = settings_of(render("-f", tmp_path / "values.yaml"))
    assert (settings.cuda_memory, settings.dcgm_compat) == ("off", "off")


def test_mig_monitoring_adds_what_the_nvidia_runtime_requires(render):
    [container] = pod_of(render("--set=migMonitoring=true"))["containers"]
    assert "SYS_ADMIN" in container["securityContext"]["capabilities"]["add"]
    assert {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"} in container["env"]


def test_mig_monitoring_under_cdi_is_privileged(render):
    [container] = pod_of(render("--set=migMonitoring=privileged"))["containers"]
    assert container["securityContext"]["privileged"]


def test_security_contexts_replace_ours_key_by_key(render, tmp_path):
    (tmp_path / "values.yaml").write_text(
        "profile: device-only\n"
        "podSecurityContext: {runAsUser: 0, runAsNonRoot: false, fsGroup: null}\n"
        "securityContext: {readOnlyRootFilesystem: false}\n"
    )
    pod = pod_of(render("-f", tmp_path / "values.yaml"))
    assert pod["securityContext"] == {
        "runAsUser": 0,
        "runAsNonRoot": False,
        "runAsGroup": 65532,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert pod["containers"][0]["securityContext"] == {
        "readOnlyRootFilesystem": False,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }


def test_a_digest_pins_the_exporter_and_the_policys_image_alike(everything):
    image = pod_of(everything)["containers"][0]["image"]
    assert image == f"image:7@sha256:{'0123456789abcdef' * 4}"
    assert image in json.dumps(everything["MutatingAdmissionPolicy"][0]["spec"]["mutations"])


def test_only_the_api_server_value_brings_a_token_and_only_to_get_pods(default, everything):
    assert pod_of(default)["automountServiceAccountToken"] is False
    assert pod_of(everything)["automountServiceAccountToken"] is True
    [role] = everything["ClusterRole"]
    assert role["rules"] == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]


def test_the_policy_is_the_stable_one_where_the_cluster_has_it(render):
    objects = render(
        "--kube-version=1.36.0", "--set=injection.enabled=true,injection.namespaces={*}"
    )
    [policy], [binding] = (objects[f"MutatingAdmissionPolicy{end}"] for end in ("", "Binding"))
    assert policy["apiVersion"] == binding["apiVersion"] == "admissionregistration.k8s.io/v1"
    assert "matchResources" not in binding["spec"]


def test_the_pod_monitor_scrapes_as_the_service_monitor_does(render):
    [by_pod] = (objects := render("--set=podMonitor.enabled=true"))["PodMonitor"]
    [by_service] = render("--set=serviceMonitor.enabled=true")["ServiceMonitor"]
    assert by_pod["spec"]["podMetricsEndpoints"] == by_service["spec"]["endpoints"]
    assert by_pod["spec"]["selector"] == objects["DaemonSet"][0]["spec"]["selector"]


def test_older_clusters_get_apparmor_as_an_annotation(render):
    text = json.dumps(render("--kube-version=1.29.0"))
    assert "container.apparmor.security.beta.kubernetes.io/exporter" in text
    assert "appArmorProfile" not in text


def test_passwords_alone_give_a_web_config_without_tls(render):
    users = yaml.safe_load(EVERY_OPTION.read_text())["basicAuthUsers"]
    objects = render(f"--set-json=basicAuthUsers={json.dumps(users)}")
    web_config = base64.b64decode(objects["Secret"][0]["data"]["web.yml"])
    assert yaml.safe_load(web_config) == {"basic_auth_users": users}
    assert pod_of(objects)["containers"][0]["livenessProbe"]["httpGet"]["scheme"] == "HTTP"


def test_the_prometheus_rule_holds_every_group(everything):
    files = sorted(ROOT.glob("deploy/prometheus/rules/*.yml"))
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    assert everything["PrometheusRule"][0]["spec"]["groups"] == groups


def test_each_dashboard_is_a_config_map_for_the_sidecar(everything):
    shipped = {}
    for config_map in everything["ConfigMap"]:
        assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
        shipped |= {name: json.loads(text) for name, text in config_map["data"].items()}
        # `kubectl apply` copies the object into an annotation, which may be this long.
        assert len(json.dumps(config_map)) < 256 * 1024
    sources = ROOT.glob("grafana/dashboards/*.json")
    assert shipped == {f"gpuvitals-{file.name}": json.loads(file.read_text()) for file in sources}


def test_the_service_monitor_selects_the_service_and_keeps_our_relabelings(everything):
    [service], [monitor] = everything["Service"], everything["ServiceMonitor"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    [endpoint] = monitor["spec"]["endpoints"]
    assert (endpoint["port"], endpoint["scheme"]) == (service["spec"]["ports"][0]["name"], "https")
    assert endpoint["tlsConfig"] == {"serverName": "gpuvitals"}
    targets = [rule.get("targetLabel") for rule in endpoint["relabelings"]]
    assert targets == ["job", "instance", None, "cluster"]
    copies = {rule["targetLabel"]: rule for rule in endpoint["metricRelabelings"]}
    for label in ("pod", "namespace", "container"):
        rule = copies[f"exported_{label}"]
        assert rule["sourceLabels"] == ["__name__", label]
        assert re.fullmatch(rule["regex"], "DCGM_FI_DEV_GPU_UTIL;train-0")[1] == "train-0"
        assert not re.fullmatch(rule["regex"], "gpuvitals_process_memory_bytes;train-0")


def test_the_network_policy_admits_other_exporters_and_their_nodes(everything):
    policy = everything["NetworkPolicy"][0]["spec"]
    [rule] = policy["ingress"]
    assert rule["ports"] == [{"port": 9400, "protocol": "TCP"}]
    assert {"podSelector": policy["podSelector"]} in rule["from"]
    assert {"ipBlock": {"cidr": "192.0.2.0/24"}} in rule["from"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("image.repository=", "set image.repository"),
        ("image.repository=gpuvitals:1", "repository"),
        ("tls.secretname=tls", "secretname"),
        ("profile=device", "profile"),
        ("profile=null", "profile"),
        ("sampleInterval=5", "sampleInterval"),
        ("basicAuthUsers.prometheus=plain-text", "basicAuthUsers"),
        ("tls.requireClientCertificate=true", "needs tls.secretName"),
        ("profile=device-only,kernelLog=true", "needs profile=full"),
        ("collectors.proces=false", "proces"),
        ("updateStrategy.rollingUpdate.maxSurge=10%", "needs hostPort=false"),
        ("hostPort=false,hostNetwork=true,updateStrategy.rollingUpdate.maxSurge=1", "hostNetwork"),
        ("image.digest=4f0c", "digest"),
        ("injection.namespaces={research}", "needs injection.enabled"),
        ("profile=device-only,injection.enabled=true", "needs profile=full"),
        ("apiServer.podLabels={team}", "needs apiServer.enabled"),
        ("serviceMonitor.enabled=true,podMonitor.enabled=true", "twice"),
        ("dcgm.counters=text", "needs dcgm.compat"),
        ("peers.clientConfigSecretName=client", "needs peers.allow"),
    ],
)
def test_a_wrong_value_is_refused_by_name(helm_template, values, complaint):
    result = helm_template(f"--set={values}")
    assert result.returncode == 1
    assert complaint in result.stderr
