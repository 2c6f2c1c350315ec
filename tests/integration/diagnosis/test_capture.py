"""`capture` over the stand-in driver, and its replay through the real reading code."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gpuvitals.demo.replay import ReplayedNode
from gpuvitals.devices.node import LocalNode
from gpuvitals.devices.nvml.client import WorkerSpec
from gpuvitals.settings import Settings
from tests.support.exporter import Exporter
from tests.support.prometheus import promtool_complaints
from tests.support.standin import BOARDS, MIB, StandIn
from tests.support.tools import ROOT
from tests.support.waiting import eventually

FOLDER = Path(__file__).parent / "captures"
EXAMPLE = FOLDER / "standin-h200-mig.capture.json"


def settled(node, ready=lambda devices: True):
    """The node's devices once nothing is pending."""

    def sample():
        driver, devices = node.sample()
        states = [driver.state, *(device.nvml for device in devices)]
        waiting = {state.reason for state in states}.union(*(d.absent.values() for d in devices))
        # On a busy machine, the PCIe measurement can be too late once.
        unsettled = waiting & {"pending", "timeout"}
        return None if unsettled or not ready(devices) else (driver, devices)

    with closing(node):
        return eventually(sample, timeout=60)


def replayed(path, timeout=30.0, **options):
    settings = Settings(sample_interval=0.2, sample_timeout=timeout)
    return settled(ReplayedNode(str(path), settings), **options)


def facts(device):
    """All that masking leaves alone."""
    return {
        "identity": [device.index, device.name, device.pci_bus_id, device.minor, device.vbios],
        "fault": device.nvml.reason,
        "readings": dict(sorted(device.readings.items())),
        "absent": dict(sorted(device.absent.items())),
        "health": device.health and sorted(reason.code for reason in device.health.reasons),
        "xids": [[xid.code, xid.count] for xid in device.xids],
        "nvlinks": [[each.link, each.up, each.errors] for each in device.nvlinks],
        "processes": sorted(
            ([p.memory_bytes, p.gpu_instance] for p in device.processes or ()), key=repr
        ),
        "instances": [
            [each.gpu_instance, each.profile, len(each.uuids)] for each in device.instances
        ],
    }


@pytest.fixture
def capture(gpuvitals, tmp_path):
    def run(driver, *args):
        result = gpuvitals(driver, "capture", *args)
        assert result.returncode == 0, result.stderr
        path = tmp_path / "node.json"
        path.write_text(result.stdout)
        return path

    return run


@pytest.mark.slow
@pytest.mark.parametrize("board", BOARDS)
def test_a_replay_reads_the_same_as_the_board_it_was_captured_from(capture, tmp_path, board):
    driver = StandIn(tmp_path / "driver", gpus=2, board=board)
    driver.set(1, temperature=77)
    settings = Settings(sample_interval=0.2, sample_timeout=30.0, kmsg=str(tmp_path / "none"))

    def with_mig_activity(devices):
        """An instance does not say that its rates are pending."""
        return all("sm_active_pct" in each.readings for d in devices for each in d.instances)

    live_driver, live = settled(LocalNode(settings, WorkerSpec(env=driver.env)), with_mig_activity)
    path = capture(driver, "--sample.timeout=30s")
    replay_driver, replay = replayed(path, ready=with_mig_activity)
    assert replay_driver == live_driver
    assert [facts(device) for device in replay] == [facts(device) for device in live]
    assert [each.readings for each in replay[0].instances] == [
        each.readings for each in live[0].instances
    ]
    assert replay[1].readings["temperature_celsius"] == 77


def test_no_identifier_is_left_in_a_capture(capture, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=2, board="h200-mig")
    driver.set(0, serial="1654123987456")
    driver.set_processes(0, {3141592: 5 * MIB})
    driver.set_processes(1, {3141592: 7 * MIB, 2718281: 9 * MIB})
    text = capture(driver).read_text()
    for secret in ("1654123987456", "3141592", "2718281", str(tmp_path), "cliqueId", "clusterUuid"):
        assert secret not in text
    calls = json.loads(text)["calls"]
    uuids = [
        each["nvmlDeviceGetUUID()"]["answer"]
        for each in calls.values()
        if "nvmlDeviceGetUUID()" in each
    ]
    assert len(set(uuids)) == len(uuids) > 2
    assert all(uuid[3:].startswith("-00000000-0000-4000-8000-0000000000") for uuid in uuids)
    first, second = (
        [p["pid"] for p in calls[gpu]["nvmlDeviceGetComputeRunningProcesses_v3()"]["answer"]]
        for gpu in ("gpu0", "gpu1")
    )
    assert first[0] == second[0] != second[1], "one process on two GPUs stays one process"
    assert not driver.events("cuda_init")


@pytest.mark.slow
def test_faults_are_captured_and_happen_again_in_the_replay(capture, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=5)
    driver.set(0, name=b"\xf8H100", temperature=82505)
    driver.fault("nvmlDeviceGetPowerUsage", gpu=1, hang="forever")
    driver.fault("nvmlDeviceGetMemoryInfo", gpu=2, error=15)
    driver.fault("nvmlDeviceGetUtilizationRates", gpu=3, crash=True)
    kmsg = tmp_path / "kmsg"
    kmsg.write_text(f"NVRM: Xid (PCI:{driver.gpus[4].pci_bus_id[4:-2]}): 119, name=secret\n")
    with kmsg.open("a") as log:
        log.write("NVRM: Xid (PCI:0000:ff:00): 79, a GPU that went long ago\n")
        for code, text in (
            (145, "RLW_RXPIPE Nonfatal XC0 i0 Link 02 (0x4)"),
            (149, "NETIR Fatal XC0 i0 Link 03 (0x0)"),
            (154, "GPU recovery action changed from 0x3 (Drain P2P) to 0x0 (None)"),
        ):
            log.write(f"NVRM: Xid (PCI:{driver.gpus[4].pci_bus_id[4:-2]}): {code}, {text}\n")
    path = capture(driver, f"--path.kmsg={kmsg}")
    assert "secret" not in path.read_text()
    calls = json.loads(path.read_text())["calls"]
    assert calls["gpu1"]["nvmlDeviceGetPowerUsage()"] == {"fault": "hang"}
    assert calls["gpu3"]["nvmlDeviceGetUtilizationRates()"] == {"fault": "crash"}

    def as_captured(devices):
        reasons = [device.nvml.reason for device in devices]
        return reasons == [None, "hung", "lost", "crashed", None] and devices[4].xids

    replay, devices = replayed(path, timeout=2.0, ready=as_captured)
    assert replay.stray_xids["00000000:FF:00.0"][0].code == 79
    assert devices[0].name == "\N{REPLACEMENT CHARACTER}H100"
    assert devices[0].absent["temperature_celsius"] == "out_of_range"
    severities = {xid.code: xid.severity for xid in devices[4].xids}
    assert severities == {119: "", 145: "application", 149: "critical", 154: "application"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"), [({"error": 18}, "version_mismatch"), ({"hang": "forever"}, "hung")]
)
def test_a_driver_that_does_not_start_is_captured_too(capture, tmp_path, fault, reason):
    driver = StandIn(tmp_path / "driver", gpus=1)
    driver.fault("nvmlInitWithFlags", **fault)
    path = capture(driver, "--sample.timeout=2s")
    assert replayed(path, timeout=2.0 if "hang" in fault else 30.0)[0].state.reason == reason


@pytest.mark.slow
def test_a_call_that_hangs_beside_the_sampling_is_captured_as_hung(capture, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=1, board="a100")
    driver.fault("nvmlDeviceGetPcieThroughput", gpu=0, hang="forever")
    calls = json.loads(capture(driver).read_text())["calls"]
    assert calls["gpu0"]["nvmlDeviceGetPcieThroughput(0)"] == {"fault": "hang"}


def test_a_pause_file_keeps_capture_off_the_driver(gpuvitals, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=1)
    (tmp_path / "pause").touch()
    result = gpuvitals(driver, "capture", f"--pause-file={tmp_path}/pause")
    assert (result.returncode, result.stdout, driver.events()) == (1, "", [])
    assert "pause file" in result.stderr


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.capture.json")), ids=lambda path: path.name)
def test_each_committed_capture_still_reads_as_it_did(path, request):
    """Readings that were added since may appear; none may go or change."""
    golden = path.with_name(path.name.replace(".capture.", ".expected."))
    found = [facts(device) for device in replayed(path)[1]]
    if request.config.getoption("--update-golden"):
        golden.write_text(json.dumps(found, indent=1) + "\n")
    for device, expected in zip(found, json.loads(golden.read_text()), strict=True):
        for part in ("readings", "absent"):
            device[part] = {key: device[part].get(key) for key in expected[part]}
        assert {key: device[key] for key in expected} == expected


@pytest.mark.slow
def test_the_demo_serves_a_replay_as_simulated_and_loads_no_driver(tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=8)
    with Exporter(f"--replay={EXAMPLE}", command="demo", env=driver.env) as demo:
        snapshot, metrics = demo.json(), demo.metrics()
    assert (snapshot["simulated"], len(snapshot["devices"]), snapshot["jobs"]) == (True, 2, [])
    assert metrics.value("gpuvitals_simulated") == 1
    assert metrics.value("gpuvitals_power_watts", gpu=0) == 295.01
    assert driver.events() == []
    assert promtool_complaints(metrics.text) == ""


@pytest.mark.slow
def test_the_example_in_the_docs_replays(tmp_path):
    page = (ROOT / "docs/troubleshooting.md").read_text()
    (tmp_path / "example.json").write_text(page.split("```json")[1].split("```")[0])

    def as_written(devices):
        return [device.nvml.reason for device in devices] == [None, "hung"] and devices[0].xids

    _, devices = replayed(tmp_path / "example.json", timeout=1.0, ready=as_written)
    assert devices[0].readings["power_watts"] == 295.01


@pytest.mark.slow
def test_an_answer_of_the_wrong_shape_costs_only_its_gpu(tmp_path):
    document = json.loads(EXAMPLE.read_text())
    document["calls"]["gpu0"]["nvmlDeviceGetPowerUsage()"] = {"answer": [1, 2]}
    (tmp_path / "edited.json").write_text(json.dumps(document))
    _, devices = replayed(tmp_path / "edited.json", ready=lambda ds: ds and ds[1].nvml.available)
    assert devices[0].nvml.reason == "worker_failed"


@pytest.mark.slow
def test_the_bindings_stay_out_of_the_commands_own_process():
    modules = "gpuvitals.cli.capture, gpuvitals.cli.doctor, gpuvitals.demo.replay"
    script = (
        f"import sys, {modules}; sys.exit(bool({{'pynvml', 'cuda', 'torch'}} & {{*sys.modules}}))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
