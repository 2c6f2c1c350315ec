"""A GPU that NVML does not list fails the node, unless it is someone else's."""

import pytest
from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.health.model import Health, HealthReason, Xid
from gpuvitals.devices.model import Device, Driver

LAST = "00000000:DB:00.0"
DEAD_AT_PROBE = (
    "NVRM: The NVIDIA GPU 0000:db:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
)


def test_a_sound_node_is_ok(rig):
    metrics = rig.metrics()
    states = {s.labels["state"]: s.value for s in metrics.select("gpuvitals_node_health_state")}
    assert states == {"ok": 1, "degraded": 0, "failed": 0}
    assert metrics.select("gpuvitals_node_health_reason_info") == []
    assert metrics.value("gpuvitals_node_expected_gpus") == 4


@pytest.mark.parametrize("witness", ["procfs", "pci", "unbound"])
def test_a_gpu_that_only_the_kernel_lists_is_named(rig, witness):
    rig.devices.pop()
    if witness == "procfs":
        (rig.machine.sysfs / "bus/pci/devices/0000:db:00.0").unlink()
    else:
        (rig.machine.procfs / "driver/nvidia/gpus/0000:db:00.0").rmdir()
        rig.gpus[3].bind("nvidia" if witness == "pci" else None)

    metrics = rig.metrics()

    assert metrics.value("gpuvitals_node_health_state", state="failed") == 1
    assert metrics.value("gpuvitals_node_health_reason_info", reason="gpu_missing") == 1
    assert metrics.value("gpuvitals_node_fault_info", component=LAST) == 1
    assert rig.node.faults[0].detail.startswith(f"3 of 4 GPUs found: {LAST} ")


@pytest.mark.parametrize(
    ("lines", "what"),
    [
        (["\\x0a".join(DEAD_AT_PROBE)], "has fallen off the bus"),
        (DEAD_AT_PROBE, "has fallen off the bus"),
        (["NVRM: GPU 0000:db:00.0: GPU has fallen off the bus."], "has fallen off the bus"),
        (["NVRM: GPU at 0000:db:00.0 has fallen off the bus."], "has fallen off the bus"),
        (["NVRM: GPU 0000:db:00.0: RmInitAdapter failed! (0x26:0x65:1227)"], "failed to init"),
    ],
)
def test_the_kernel_log_alone_names_a_gpu_until_it_answers_again(rig, lines, what):
    device = rig.devices.pop()
    rig.machine.unplug(rig.gpus[3])
    assert rig.says() == ("ok",)

    rig.machine.log(*lines)
    assert rig.says() == ("failed", ("gpu_missing", LAST))
    assert what in rig.node.faults[0].detail

    rig.devices.append(device)
    assert rig.says() == ("ok",)


def test_a_stray_xid_79_names_the_gpu_and_a_programs_xid_does_not(rig):
    rig.driver = replace(rig.driver, stray_xids={"00000000:E0:00.0": (Xid(31, 1, 0),)})
    assert rig.says() == ("ok",)
    rig.driver = replace(rig.driver, stray_xids={"00000000:E0:00.0": (Xid(79, 1, 0),)})
    assert rig.says() == ("failed", ("gpu_missing", "00000000:E0:00.0"))


def test_a_process_name_cannot_pass_for_the_drivers_message(rig):
    rig.machine.log(
        "Killed process 7 (NVRM: GPU 0000:e0:00.0: GPU has fallen off the bus.)",
        "segfault in nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, x",
    )
    assert rig.says() == ("ok",)


def test_the_expected_number_overrides_the_kernels(rig):
    rig.restart(expect_gpus=5)
    assert rig.says() == ("failed", ("gpu_missing", ""))
    rig.devices.pop()
    rig.restart(expect_gpus=3)
    assert rig.says() == ("ok",)


def test_gpus_that_are_not_for_the_driver_are_not_missing(rig):
    rig.machine.gpu("0000:e0:00.0", driver="vfio-pci")
    rig.machine.gpu("0000:e1:00.0", driver=None, model="0x128b")  # An old card for the console.
    function = rig.machine.gpu("0000:e2:00.4", driver=None)
    (function.folder / "physfn").symlink_to(rig.gpus[0].folder)
    assert rig.says() == ("ok",)


@pytest.mark.parametrize("hidden_by", ["container", "cgroup"])
def test_a_hidden_gpu_is_missing_only_if_the_kernel_calls_it_dead(rig, hidden_by):
    del rig.devices[2:]
    if hidden_by == "cgroup":
        rig.driver = replace(rig.driver, gpu_count=4)
    else:
        rig.device_files.mkdir()
        for name in ("nvidiactl", "nvidia0", "nvidia1"):
            (rig.device_files / name).touch()
    assert rig.says() == ("ok",)
    rig.machine.log("NVRM: GPU 0000:db:00.0: GPU has fallen off the bus.")
    assert rig.says() == ("failed", ("gpu_missing", LAST))


def test_the_node_is_as_bad_as_its_worst_gpu_which_is_told_once(rig):
    lost = Health("failed", (HealthReason("gpu_lost", "failed", "Gone."),))
    hot = Health("degraded", (HealthReason("thermal_slowdown", "degraded", "Hot."),))
    rig.devices[0] = replace(rig.devices[0], health=hot)
    assert rig.says() == ("degraded", ("thermal_slowdown", "GPU 0"))
    rig.devices[3] = Device(3, "", nvml=reasons.MISSING, health=lost)
    assert rig.says() == ("failed", ("gpu_lost", "GPU 3"), ("thermal_slowdown", "GPU 0"))


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (reasons.nvml_error(9), "failed"),
        (reasons.nvml_error(18), "failed"),
        (reasons.hung("nvmlInit"), "failed"),
        (reasons.nvml_error(12), None),
        (reasons.nvml_error(4), None),
        (reasons.PAUSED, None),
        (reasons.PENDING, None),
    ],
    ids=lambda value: getattr(value, "reason", value),
)
def test_without_the_driver_the_node_is_never_ok(rig, state, expected):
    rig.driver, rig.devices = Driver(state), []
    assert bool(rig.metrics().select("gpuvitals_node_health_state")) == bool(expected)
    assert rig.node.state == expected


def test_a_machine_with_no_gpu_needs_no_driver(rig):
    for gpu in rig.gpus:
        rig.machine.unplug(gpu)
    rig.driver, rig.devices = Driver(reasons.nvml_error(9)), []
    assert rig.says() == (None,)
    rig.restart(expect_gpus=0)
    assert rig.says() == ("ok",)
