"""One GPU fails: the others stay fresh, and it reads as down until it is back."""

import os
import signal
from contextlib import closing, suppress
from itertools import pairwise

import psutil
import pytest

from gpuvitals.devices.node import LocalNode
from gpuvitals.devices.nvml.client import WorkerSpec
from gpuvitals.settings import Settings
from tests.support.devices import device, next_snapshots, wait_for
from tests.support.standin import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

POWER = "nvmlDeviceGetPowerUsage"
FAULTS = {
    "lost": ("*", {"error": 15}, "lost"),
    "reset required": (POWER, {"error": 16}, "reset_required"),
    "every call fails": ("*", {"error": 999}, "driver_error"),
    "hang that ends": (POWER, {"hang": True}, "hung"),
    "hang that never ends": (POWER, {"hang": "forever"}, "hung"),
    "hang in the handle": ("nvmlDeviceGetHandleByIndex", {"hang": "forever"}, "hung"),
    "crash": (POWER, {"crash": True}, "crashed"),
}


def assert_others_stay_fresh(exporter, standin, others):
    for gpu in others:
        standin.set(gpu, temperature=70 + gpu)
    for gpu in others:
        wait_for(exporter, gpu, temperature_celsius=70 + gpu)
    for snapshot in next_snapshots(exporter, 5):
        assert {snapshot["devices"][gpu]["nvml_status"] for gpu in others} == {"Available"}


def workers(exporter):
    alive = []
    for child in psutil.Process(exporter.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            alive += [child] if child.status() != psutil.STATUS_ZOMBIE else []
    return alive


@pytest.mark.parametrize(("call", "fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_failed_gpu_reads_as_down_and_comes_back(standin, serve, call, fault, reason):
    standin.set_processes(2, {4242: 2**30})
    exporter = serve(standin)
    labels = {"gpu": 2, "uuid": standin.gpus[2].uuid}

    standin.fault(call, 2, **fault)
    down = wait_for(exporter, 2, nvml_status="Unavailable", nvml_reason_code=reason)

    assert down["uuid"] == labels["uuid"]
    assert down["nvml_used_bytes"] is down["gpu_utilization_pct"] is down["processes"] is None
    metrics = exporter.metrics()
    assert metrics.value("gpuvitals_source_up", source="nvml", **labels) == 0
    assert metrics.value("gpuvitals_gpu_info", name=standin.gpus[2].name, **labels) == 1
    assert metrics.value("gpuvitals_source_unavailable_info", reason=reason, **labels) == 1
    for name in ("power_watts", "memory_used_bytes", "utilization_ratio", "process_memory_bytes"):
        assert metrics.value(f"gpuvitals_{name}", **labels) is None
    assert metrics.value("gpuvitals_driver_up") == 1
    assert_others_stay_fresh(exporter, standin, [0, 1, 3])

    standin.set(2, utilization=30)
    standin.clear_faults()
    wait_for(exporter, 2, nvml_status="Available", gpu_utilization_pct=30)
    eventually(lambda: len(workers(exporter)) == 1 and not standin.hung_calls())
    assert_others_stay_fresh(exporter, standin, range(4))


@pytest.mark.parametrize("fault", [{"hang": "forever"}, {"crash": True}], ids=["hang", "crash"])
def test_a_gpu_that_fails_in_its_first_pass_still_has_its_name(standin, serve, fault):
    standin.fault(POWER, 1, **fault)
    exporter = serve(standin)

    down = wait_for(exporter, 1, nvml_fault=True, uuid=standin.gpus[1].uuid)
    eventually(lambda: POWER in device(exporter, 1)["nvml_reason"])
    assert down["name"] == standin.gpus[1].name
    assert_others_stay_fresh(exporter, standin, [0, 2, 3])


def test_several_faults_at_once_each_get_their_own_reason(standin, serve):
    exporter = serve(standin)

    standin.fault(POWER, 0, hang="forever")
    eventually(standin.hung_calls)
    standin.fault(POWER, 1, crash=True)
    standin.fault(POWER, 2, crash=True)

    for gpu, reason in enumerate(["hung", "crashed", "crashed"]):
        wait_for(exporter, gpu, nvml_reason_code=reason, uuid=standin.gpus[gpu].uuid)
    assert_others_stay_fresh(exporter, standin, [3])
    standin.clear_faults()
    eventually(lambda: len(workers(exporter)) == 1 and not standin.hung_calls())
    assert_others_stay_fresh(exporter, standin, range(4))


@pytest.mark.parametrize("name", ["lost", "hang that never ends", "crash"])
def test_the_only_gpu_fails_and_comes_back(tmp_path, serve, name):
    call, fault, reason = FAULTS[name]
    standin = StandIn(tmp_path / "driver", gpus=1)
    exporter = serve(standin)

    standin.fault(call, 0, **fault)
    wait_for(exporter, 0, nvml_reason_code=reason, uuid=standin.gpus[0].uuid)
    assert exporter.metrics().value("gpuvitals_driver_up") == 1

    standin.clear_faults()
    wait_for(exporter, 0, nvml_status="Available")


def test_no_gpu_shows_twice_when_only_a_fresh_nvml_renumbers(tmp_path):
    old, fresh = StandIn(tmp_path / "old", gpus=3), StandIn(tmp_path / "fresh", gpus=3)
    fresh.remove(1)
    env = dict(old.env)
    with closing(LocalNode(Settings(sample_timeout=60), WorkerSpec(env=env))) as node:
        eventually(lambda: [each.nvml.available for each in node.sample()[1]] == [True] * 3)
        env.update(fresh.env)
        old.fault("*", 1, error=15)
        seen = []

        def renumbered():
            seen.append([(each.index, each.uuid) for each in node.sample()[1] if each.readings])
            return seen[-1] == [(0, old.gpus[0].uuid), (1, old.gpus[2].uuid)]

        eventually(renumbered)
    assert {len(each) for each in seen} == {2}


def test_a_gpu_lost_before_the_start_is_named_by_the_kernels_list(standin, serve, tmp_path):
    for gpu in standin.gpus:
        (tmp_path / "proc/driver/nvidia/gpus" / gpu.pci_bus_id[4:].lower()).mkdir(parents=True)
    standin.fault("*", 2, error=15)
    exporter = serve(standin, f"--path.procfs={tmp_path}/proc")

    wait_for(exporter, 2, nvml_reason_code="lost", uuid=None, pci_bus_id=standin.gpus[2].pci_bus_id)
    assert exporter.metrics().value("gpuvitals_source_up", gpu=2, source="nvml") == 0
    assert_others_stay_fresh(exporter, standin, [0, 1, 3])

    standin.clear_faults()
    wait_for(exporter, 2, nvml_status="Available", uuid=standin.gpus[2].uuid)
    assert len(exporter.json()["devices"]) == 4


def test_when_the_count_shrinks_readings_follow_the_uuid(standin, serve):
    for gpu in range(4):
        standin.set(gpu, temperature=50 + gpu)
    exporter = serve(standin)

    def by_uuid():
        found = {each["uuid"]: each for each in exporter.json()["devices"]}
        return [
            (found[g.uuid]["index"], found[g.uuid]["temperature_celsius"]) for g in standin.gpus
        ]

    standin.remove(1)
    eventually(lambda: by_uuid() == [(0, 50), (1, None), (1, 52), (2, 53)])
    lost = {"uuid": standin.gpus[1].uuid, "source": "nvml"}
    assert exporter.metrics().value("gpuvitals_source_up", **lost) == 0

    standin.restore(1)
    eventually(lambda: by_uuid() == [(0, 50), (1, 51), (2, 52), (3, 53)])
    eventually(lambda: len(exporter.json()["devices"]) == 4)


def test_a_gpu_that_falls_off_after_an_earlier_fault_takes_no_other_along(standin, serve):
    exporter = serve(standin)
    standin.fault(POWER, 3, crash=True)
    wait_for(exporter, 3, nvml_reason_code="crashed")
    standin.clear_faults()
    wait_for(exporter, 3, nvml_status="Available")
    eventually(lambda: len(psutil.Process(exporter.process.pid).children()) == 1)
    next_snapshots(exporter, 20)

    standin.fault("nvmlInit*", delay=0.3)  # No new worker answers within a sample.
    standin.remove(3)

    wait_for(exporter, 3, nvml_status="Unavailable")
    assert_others_stay_fresh(exporter, standin, [0, 1, 2])


def test_no_snapshot_holds_a_reading_older_than_the_timeout_and_two_intervals(standin, serve):
    exporter = serve(standin)
    standin.fault(POWER, 0, hang="forever")
    standin.fault("nvmlDeviceGet*", 1, delay=0.3)  # Each call is in time, but not the pass.

    snapshots = next_snapshots(exporter, 25)

    # Counted to the snapshot before, so that a stall of this machine cannot add to an age.
    ages = [
        before["last_update_ms"] - each["sampled_at_unix_ms"]
        for before, snapshot in pairwise(snapshots)
        for each in snapshot["devices"]
        if each["nvml_status"] == "Available"
    ]
    assert 0 < max(ages) <= 1500 + 100 + 1
    assert [each["nvml_fault"] for each in snapshots[-1]["devices"]] == [True, True, False, False]


def test_calls_do_not_pile_up_on_a_hung_gpu(standin, serve):
    exporter = serve(standin, "--sample.timeout=500ms")
    standin.fault(POWER, 3, hang="forever")

    most = 0
    while len(standin.events("hang")) < 4:
        most = max(most, len(standin.hung_calls()), len(workers(exporter)))
        next_snapshots(exporter, 1)
    assert most in (2, 3)  # One that was killed can take a moment to go.


def test_a_gpu_that_a_cgroup_hides_is_left_out(standin, serve):
    standin.fault("nvmlDeviceGetHandleByIndex", 1, error=4)
    exporter = serve(standin)

    assert [each["index"] for each in next_snapshots(exporter, 3)[-1]["devices"]] == [0, 2, 3]
    assert len(workers(exporter)) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_worker_is_replaced(standin, serve, how):
    exporter = serve(standin)
    (worker,) = workers(exporter)

    os.kill(worker.pid, how)

    assert_others_stay_fresh(exporter, standin, range(4))
    assert exporter.metrics().value("gpuvitals_driver_worker_restarts_total") >= 1
    eventually(lambda: not worker.is_running())


def test_a_lost_gpu_that_is_renumbered_takes_no_healthy_gpus_name(standin, serve):
    exporter = serve(standin)

    standin.fault("*", 2, error=15)
    standin.remove(0)

    def down_by_uuid():
        return sorted((each["uuid"], each["nvml_fault"]) for each in exporter.json()["devices"])

    uuids = [gpu.uuid for gpu in standin.gpus]
    eventually(lambda: down_by_uuid() == sorted(zip(uuids, [True, False] * 2, strict=True)))
    standin.clear_faults()
    eventually(lambda: down_by_uuid() == sorted((uuid, uuid == uuids[0]) for uuid in uuids))
