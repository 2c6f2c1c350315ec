"""The shipped HealthCheckProgram, on a real Slurm whose nodes have stand-in drivers."""

import sys
from pathlib import Path

import pytest

from tests.support.exporter import isolated_env
from tests.support.slurm import Slurm
from tests.support.standin import StandIn
from tests.support.sysfs import Machine
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

GPU_IS_LOST = 15
SCRIPT = ROOT / "deploy/slurm/health-check"
# Each run leaves a line when it ends. Only node-a is checked, which halves the test's load.
PROGRAM = """#!/bin/sh
[ "$SLURMD_NODENAME" = node-a ] || exit 0
flock -n /run/check.lock sh -c '{script} 2>>{folder}/errors; echo >>{folder}/runs'
"""


def test_a_gpu_off_the_bus_drains_its_node_until_the_repair(tmp_path):
    standin, machine = StandIn(tmp_path / "driver", gpus=2), Machine(tmp_path)
    gpus, _ = machine.like_hgx([gpu.pci_bus_id for gpu in standin.gpus])
    program, runs = tmp_path / "program", tmp_path / "runs"
    program.write_text(PROGRAM.format(script=SCRIPT, folder=tmp_path))
    program.chmod(0o755)
    runs.touch()
    env = {**isolated_env(tmp_path), **standin.env, **machine.env}
    env["GPUVITALS"] = Path(sys.executable).with_name("gpuvitals")

    def prepare(slurm):
        defaults = "".join(f"{name}={value}\n" for name, value in env.items())
        script = "mount -t tmpfs tmpfs /etc/default && cat >/etc/default/gpuvitals"
        slurm.nodes[0].run("sh", "-c", script, input=defaults)

    def after_a_check():
        done = runs.stat().st_size  # The run under way may have looked before the change.
        eventually(lambda: runs.stat().st_size >= done + 2, 120)
        node = slurm.node("node-a")
        return "DRAIN" in node["State"], node["Reason"].rpartition(" [")[0]

    settings = f"HealthCheckProgram={program}", "HealthCheckInterval=1"
    with Slurm(*settings, readable=[tmp_path], prepare=prepare) as slurm:
        machine.log(f"NVRM: Xid (PCI:{gpus[0].address[:-2]}): 31, pid=7, MMU Fault")
        assert after_a_check() == (False, "")

        standin.fault("*", 1, error=GPU_IS_LOST)
        machine.log(f"NVRM: Xid (PCI:{gpus[1].address[:-2]}): 79, GPU has fallen off the bus.")
        eventually(lambda: slurm.node("node-a")["Reason"], 120)
        reason = slurm.node("node-a")["Reason"]
        assert reason.startswith(f"gpuvitals: GPU 1 ({standin.gpus[1].pci_bus_id}): ")
        assert "fallen off the bus" in reason

        # A reboot does not mend it, and leaves no sign that the GPU was ever there.
        standin.remove(1)
        standin.clear_faults()
        machine.unplug(gpus[1])
        machine.boot()
        assert after_a_check() == (True, reason.rpartition(" [")[0])

        standin.restore(1)
        eventually(lambda: "DRAIN" not in slurm.node("node-a")["State"], 120)
        assert slurm.node("node-a")["Reason"] == ""

        slurm.scontrol("update", "NodeName=node-a", "State=DRAIN", "Reason=new fans")
        slurm.nodes[0].run(SCRIPT)  # Slurm skips a resumed node until it has answered a ping.
        assert slurm.node("node-a")["Reason"].startswith("new fans")
