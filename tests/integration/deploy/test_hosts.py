"""The systemd unit, the Compose files and the Slurm example."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.integration.cluster.sandbox import run
from tests.support.tools import ROOT, require_tool

UNIT = ROOT / "deploy/systemd/gpuvitals.service"
COMPOSE = ROOT / "deploy/compose"


def compose_services(*files):
    options = [f"--file={COMPOSE / file}" for file in files]
    config = run(require_tool("docker-compose"), *options, "config", "--format=json")
    return json.loads(config)["services"]


def mounted_at(service):
    return {volume["target"]: Path(volume["source"]) for volume in service["volumes"]}


@pytest.fixture(scope="module")
def services():
    return compose_services("compose.yaml")


def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/gpuvitals/bin/gpuvitals", sys.executable))
    command = [require_tool("systemd-analyze"), "verify", "--recursive-errors=no", unit]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert UNIT.name not in result.stderr


def test_systemd_rates_the_units_exposure_at_most_3_of_10():
    command = [require_tool("systemd-analyze"), "security", "--offline=true", "--threshold=30"]
    assert subprocess.run([*command, UNIT], capture_output=True).returncode == 0


def test_compose_runs_the_demo_and_publishes_only_on_loopback(services):
    assert services["gpuvitals"]["command"] == ["demo"]
    assert Path(services["gpuvitals"]["build"]["context"]) == ROOT
    addresses = {port["host_ip"] for service in services.values() for port in service["ports"]}
    assert addresses == {"127.0.0.1"}


def test_the_gpu_overlay_serves_every_gpu():
    exporter = compose_services("compose.yaml", "compose.gpu.yaml")["gpuvitals"]
    assert exporter["command"] == ["serve"]
    assert exporter["environment"]["NVIDIA_VISIBLE_DEVICES"] == "all"


def test_composes_prometheus_loads_every_rule_file(services, tmp_path):
    mounts = mounted_at(services["prometheus"])
    shutil.copy(mounts["/etc/prometheus/prometheus.yml"], tmp_path)
    shutil.copytree(mounts["/etc/prometheus/rules"], tmp_path / "rules")
    report = run(require_tool("promtool"), "check", "config", tmp_path / "prometheus.yml")
    assert f"{len(list(ROOT.glob('deploy/prometheus/rules/*')))} rule files found" in report


def test_composes_grafana_is_pointed_at_the_dashboards(services):
    mounts = mounted_at(services["grafana"])
    [provisioning] = mounts["/etc/grafana/provisioning/dashboards"].iterdir()
    [provider] = yaml.safe_load(provisioning.read_text())["providers"]
    assert mounts[provider["options"]["path"]] == ROOT / "grafana/dashboards"
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[str(home.parent)] / home.name).is_file()


def test_the_slurm_example_starts_torchrun_under_the_probe(tmp_path):
    # This srun keeps the embedded exporter off the machine's network.
    srun = 'program=$1 command=$2; shift 2; exec "$program" "$command" --no-serve "$@"'
    for name, script in {"srun": srun, "torchrun": 'echo "$@"; echo "$PYTHONPATH"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GPUVITALS_PAGE_DIR": str(tmp_path),
        "SLURMD_NODENAME": "node-a",
        "SLURM_JOB_ID": "123456",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_GPUS_ON_NODE": "8",
    }
    output = run(ROOT / "deploy/examples/slurm-job.sh", "train.py", "--epochs=1", env=env)
    arguments, python_path = output.splitlines()
    assert arguments == (
        "--nnodes=2 --nproc-per-node=8 --rdzv-backend=c10d --rdzv-endpoint=node-a:23456 "
        "--rdzv-id=123456 train.py --epochs=1"
    )
    assert Path(python_path.split(":")[0], "sitecustomize.py").is_file()
