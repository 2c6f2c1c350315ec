"""One sick node, as the exporter, `doctor` and a replayed capture show it."""

import json
import os
import subprocess

import jsonschema
import pytest
from hypothesis import given, settings

from gpuvitals.collectors import NodeCollector, PcieCollector, RdmaCollector
from gpuvitals.devices.capture.host import ReplayedHost, parse_host
from gpuvitals.devices.model import AVAILABLE, Driver
from gpuvitals.doctor.gpus import check_gpus
from gpuvitals.json_api.node import node_record
from gpuvitals.json_api.records import encode
from gpuvitals.json_api.schema import SNAPSHOT_SCHEMA
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from tests.support.exporter import GPUVITALS, Exporter, isolated_env
from tests.support.mutations import mutations
from tests.support.standin import StandIn
from tests.support.sysfs import Machine
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

QUICK = ("--sample.interval=100ms", "--cuda.memory=off")
REASONS = {"gpu_missing", "nvswitch_fatal", "rdma_port_down", "pcie_narrow"}


@pytest.fixture(scope="module")
def sick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sick")
    standin, machine = StandIn(folder / "driver", gpus=3), Machine(folder)
    gpus, ports = machine.like_hgx([gpu.pci_bus_id for gpu in standin.gpus])
    standin.remove(2)
    standin.set(1, pcie_width=4)
    machine.log(
        f"NVRM: GPU {gpus[2].address}: RmInitAdapter failed! (0x26:0x65:1227)",
        "nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
    )
    ports[1].count(link_downed=255)
    ports[0].count(link_downed=1)
    ports[0].down()
    machine.variables = {**isolated_env(folder), **standin.env, **machine.env}
    return machine


@pytest.fixture(scope="module")
def capture(sick):
    env = {**os.environ, **sick.variables}
    return subprocess.run([*GPUVITALS, "capture"], env=env, capture_output=True, check=True).stdout


def with_every_reason(exporter):
    def node():
        snapshot = exporter.json()
        assert {reason["code"] for reason in snapshot["node"]["health"]["reasons"]} == REASONS
        return snapshot

    return eventually(node)


def test_a_replayed_capture_shows_the_node_as_its_exporter_does(sick, capture, tmp_path):
    (tmp_path / "capture.json").write_bytes(capture)
    with (
        Exporter(*QUICK, env=sick.variables) as live,
        Exporter(*QUICK, f"--replay={tmp_path}/capture.json", command="demo") as replay,
    ):
        snapshot, replayed = with_every_reason(live), with_every_reason(replay)
        metrics = live.metrics()

    jsonschema.validate(snapshot, SNAPSHOT_SCHEMA)
    for key in ("pci_devices", "found_gpus", "expected_gpus"):
        assert replayed["node"][key] == snapshot["node"][key]
    assert replayed["node"]["health"]["reasons"][:3] == snapshot["node"]["health"]["reasons"][:3]
    assert [port["up"] for port in replayed["node"]["rdma_ports"]] == [False, True, True]
    assert metrics.value("gpuvitals_node_health_state", state="failed") == 1
    assert metrics.value("gpuvitals_health_reason_info", gpu=1, reason="pcie_narrow") == 1


def test_any_value_of_a_captured_host_may_be_wrong(capture):
    @settings(max_examples=200)
    @given(mutations(json.loads(capture)["host"]))
    def check(value):
        try:
            host = ReplayedHost(parse_host(value))
        except ValueError as error:
            refusal = str(error)
        else:
            refusal = "host"
            node, _ = NodeMonitor(Settings(), host, host.log).assess(Driver(AVAILABLE), ())
            snapshot = Snapshot(0, True, Driver(AVAILABLE), node=node)
            for collector in (NodeCollector, PcieCollector, RdmaCollector):
                collector(lambda: snapshot).collect()
            assert b"\\u001b" not in encode(node_record(node))
        assert refusal.startswith("host")

    check()


def test_doctor_tells_each_fault_once_with_its_remedy(sick, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", sick.variables["LD_LIBRARY_PATH"])
    paths = {name: str(getattr(sick, name)) for name in ("sysfs", "procfs", "kmsg", "state_dir")}

    findings = list(check_gpus(Settings(cuda_memory="off", **paths)))

    problems = [finding for finding in findings if finding.level.value in ("FAIL", "warn")]
    words = ("4 of 16 lanes", "2 of 3 GPUs", "SXid 20034", "mlx5_0 port 1 is down", "link_downed")
    assert [sum(word in problem.text for problem in problems) for word in words] == [1] * 5
    assert all(problem.remedy for problem in problems)
    assert "infiniband, active at 400 Gb/s, beside GPU 1" in [each.text for each in findings]
