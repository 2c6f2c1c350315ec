"""`gpuvitals check`, by itself and through an exporter, over the stand-in driver."""

import json
import socket
from pathlib import Path

import pytest

from gpuvitals.cli.main import main
from tests.support.exporter import Exporter, isolated_env
from tests.support.network import Network
from tests.support.standin import StandIn
from tests.support.sysfs import Machine
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NPD_CONFIG = Path(__file__).parents[3] / "deploy/node-problem-detector/gpuvitals.json"
QUICK = ("--sample.interval=100ms", "--cuda.memory=off")


@pytest.fixture
def standin(tmp_path):
    return StandIn(tmp_path / "driver", gpus=2)


@pytest.fixture
def machine(tmp_path, standin):
    machine = Machine(tmp_path)
    machine.gpus, machine.ports = machine.like_hgx([gpu.pci_bus_id for gpu in standin.gpus])
    return machine


@pytest.fixture
def check(tmp_path, standin, machine, monkeypatch, capsys):
    """Returns the exit status and the output. No exporter listens at the default address."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = {"GPUVITALS_WEB_LISTEN_ADDRESS": f"127.0.0.1:{unused.getsockname()[1]}"}
        for name, value in {
            **isolated_env(tmp_path),
            **standin.env,
            **machine.env,
            **address,
        }.items():
            monkeypatch.setenv(name, value)

        def run(*args):
            capsys.readouterr()
            return main(["check", *args]), capsys.readouterr().out

        yield run


def test_a_sound_node_is_fit_and_the_check_leaves_no_trace(check, standin, machine):
    assert check() == (0, "ok: 2 GPUs, 2 RDMA ports\n")
    assert standin.call_count("cu*") == 0
    assert not machine.state_dir.exists()
    eventually(standin.try_reset)


def test_a_gpu_that_is_dead_at_boot_is_named_on_the_first_line(check, standin, machine):
    standin.remove(1)
    machine.log(f"NVRM: GPU {machine.gpus[1].address}: RmInitAdapter failed! (0x26:0x65:1227)")
    machine.ports[0].count(link_downed=1)
    machine.ports[0].down()

    status, output = check()

    first, second = output.splitlines()
    assert status == 1
    assert first.startswith(f"failed: 1 of 2 GPUs found: {standin.gpus[1].pci_bus_id} failed to")
    assert second.startswith("failed: mlx5_0 port 1 is down")


@pytest.mark.parametrize(("call", "gpu"), [("nvmlInit", None), ("nvmlDeviceGetPowerUsage", 1)])
def test_a_driver_that_hangs_for_ever_fails_the_node(check, standin, call, gpu):
    standin.fault(call, gpu, hang="forever")
    status, output = check("--sample.timeout=1s")
    assert status == 1
    assert output.startswith("failed: ")
    assert "has not returned" in output


def test_a_busy_gpu_on_a_slow_link_is_found_without_an_exporter(check, standin):
    standin.set(0, utilization=0, pcie_generation=1)
    standin.set(1, utilization=97, pcie_generation=2)
    status, output = check("--strict", "--format=json")
    reasons = [(reason["code"], reason["component"]) for reason in json.loads(output)["reasons"]]
    assert (status, reasons) == (1, [("pcie_slow", "GPU 1")])


def test_each_format_has_its_own_exit_codes(check, standin, machine, tmp_path):
    npd = json.loads(NPD_CONFIG.read_text())["rules"][0]["args"][1:]
    pause = tmp_path / "pause"
    with Exporter(*QUICK, f"--pause-file={pause}", env={**standin.env, **machine.env}) as exporter:

        def answers(*args):
            formats = ([], ["--format=json"], ["--format=nagios"], npd)
            return [check(f"--url={exporter.url}", *args, *each) for each in formats]

        def statuses(*args):
            return [status for status, _ in answers(*args)]

        assert statuses() == [0, 0, 0, 0]
        assert statuses("--expect-gpus=3") == [1, 1, 2, 1]

        machine.ports[1].count(symbol_error=500)  # Only an exporter has seen it rise.
        eventually(lambda: statuses() == [0, 0, 1, 0])
        assert statuses("--strict") == [1, 1, 2, 1]
        text, as_json, nagios, for_npd = (output for _, output in answers())
        assert text == f"degraded: {for_npd}"
        assert for_npd.startswith("mlx5_1 port 1 counted 500 symbol_error")
        assert nagios == f"GPUVITALS WARNING - {for_npd.strip()} | gpus=2\n"
        assert json.loads(as_json)["source"] == exporter.url

        pause.touch()
        eventually(lambda: exporter.json()["driver"]["reason_code"] == "paused")
        sessions = len(standin.events("init"))
        assert statuses() == [1, 1, 3, 2]
        assert len(standin.events("init")) == sessions


def test_a_fault_that_only_an_ended_exporter_saw_holds_until_the_reset(check, standin, machine):
    with Exporter(*QUICK, env={**standin.env, **machine.env}) as exporter:
        standin.emit_xid(0, 31)
        standin.emit_xid(1, 95)
        eventually(lambda: exporter.json()["devices"][1]["xids"])
    status, output = check()
    assert (status, output.count("\n")) == (1, 1)
    assert output.startswith(f"failed: GPU 1 ({standin.gpus[1].pci_bus_id}): XID 95")
    standin.reset(1)
    assert check("--strict")[0] == 0


def test_a_demo_does_not_pass_for_this_node(check, standin, monkeypatch):
    standin.remove(1)
    with Exporter(command="demo") as demo:
        monkeypatch.setenv("GPUVITALS_WEB_LISTEN_ADDRESS", demo.address)
        assert check()[1].startswith("failed: 1 of 2 GPUs found")
        assert "(simulated)" in check(f"--url={demo.url}")[1].splitlines()[0]


def test_another_node_that_does_not_answer_is_not_judged_by_this_one(check):
    with Network(1) as network, network.outside.entered():
        status, output = check(f"--url=http://{network.nodes[0].ip}:9477")
    assert (status, output.partition(":")[0]) == (1, "unknown")


def test_a_wrong_setting_is_named_and_is_not_critical_to_nagios(check):
    assert check("--expect-gpus=many") == (2, "")
    status, output = check("--expect-gpus=-1", "--format=nagios")
    assert status == 3
    assert "--expect-gpus: '-1' is not" in output
    assert check("--expect-gpu=8", "--format", "nagios")[0] == 3
    assert check("--format=nagios", "--url")[0] == 3
